"""Clustering accuracy under the best one-to-one matching of clusters to classes."""

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError, format_list
from osrbench.utils.arrays import Array, ArrayLike, as_label_array, check_consistent_length

MAX_MATCHING_CELLS = 400_000_000  # 20,000 classes by 20,000 clusters, which is 3.2 GB of counts.


def clustering_accuracy(
    labels: ArrayLike, clusters: ArrayLike, known_classes: ArrayLike, *, task_aware: bool = False
) -> dict[str, float]:
    """Compute clustering accuracy on all samples, on known (old) classes and on the other (new) classes.

    Args:
        labels: The true classes, as numbers or strings, shape (n_samples,).
        clusters: Each sample's cluster, shape (n_samples,).
        known_classes: The known classes. It is empty when only novel samples are clustered.
        task_aware: Whether old and new classes are matched separately, instead of by one matching.

    Returns:
        `accuracy_all`, `accuracy_new` and, if there are known classes, `accuracy_old`.

    Raises:
        DataFormatError: If no sample is new, no sample has a class in a non-empty `known_classes`, or there are too
            many classes and clusters to match.
    """
    labels = as_label_array(labels, "labels")
    clusters = as_label_array(clusters, "clusters")
    check_consistent_length(labels=labels, clusters=clusters)
    known_classes = as_label_array(known_classes, "known_classes")
    is_old = pd.Index(labels).isin(known_classes)
    if is_old.all():
        raise DataFormatError("There are no samples of new (unknown) classes, so there is nothing to discover.")
    if len(known_classes) and not is_old.any():
        raise DataFormatError(
            f"No sample has a known class ({format_list(known_classes)}); correct or empty known_classes."
        )
    is_matched = compute_hungarian_matches(labels, clusters, is_old, task_aware=task_aware)
    matches = {"accuracy_all": is_matched, "accuracy_old": is_matched[is_old], "accuracy_new": is_matched[~is_old]}
    return {name: float(values.mean()) for name, values in matches.items() if len(values)}


def compute_hungarian_matches(labels: Array, clusters: Array, is_old: Array, *, task_aware: bool) -> Array:
    """Return whether each sample's cluster is matched to its class. `is_old` marks the samples of known classes."""
    from scipy.optimize import linear_sum_assignment

    class_indices, classes = pd.factorize(labels, sort=True)
    cluster_indices, distinct_clusters = pd.factorize(clusters)
    class_count, cluster_count = len(classes), len(distinct_clusters)
    if class_count * cluster_count > MAX_MATCHING_CELLS:
        raise DataFormatError(
            f"{class_count:,} classes and {cluster_count:,} clusters are too many to match; use fewer."
        )
    contingency = np.bincount(class_indices * cluster_count + cluster_indices, minlength=class_count * cluster_count)
    contingency = contingency.reshape(class_count, cluster_count)
    is_old_class = np.bincount(class_indices, is_old) > 0
    class_groups = (
        [np.flatnonzero(is_old_class), np.flatnonzero(~is_old_class)] if task_aware else [np.arange(class_count)]
    )
    matched_clusters = np.full(class_count, -1)
    for group in class_groups:
        # Equally good matchings can divide their correct samples differently between old and new classes. Ties go to
        # the old classes, so that neither the row order nor the cluster names affect the result.
        weights = contingency[group] * (len(labels) + 1.0 + is_old_class[group, None])
        rows, columns = linear_sum_assignment(weights, maximize=True)
        matched_clusters[group[rows]] = columns
    return np.asarray(matched_clusters[class_indices] == cluster_indices)
