"""Semi-supervised k-means, and the estimate of the number of classes (Vaze et al., 2022)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np
from tqdm import tqdm
from typing_extensions import override

from osrbench.methods.base import Columns, register
from osrbench.methods.discovery import ClusteringMethod
from osrbench.methods.frozen import FrozenMethod
from osrbench.metrics.clustering import compute_hungarian_matches
from osrbench.scores.math import rowwise_dot
from osrbench.settings import Settings, bounded, one_of
from osrbench.tasks import GCD
from osrbench.utils.arrays import Array
from osrbench.utils.progress import get_progress_options

MAX_ITERATIONS = 200
SHIFT_TOLERANCE = 1e-4  # On the square of the centroids' summed shifts.
MAX_ESTIMATED_CLASSES = 1000


@dataclass(frozen=True)
class SemiSupervisedKMeansSettings(Settings):
    """The settings of semi-supervised k-means.

    Attributes:
        restarts: The number of initializations, of which the one with the least inertia is kept.
        clusters: Whether the number of clusters is that of the classes, or is estimated from the labelled images.
    """

    restarts: int = bounded(100, 1)
    clusters: str = one_of("given", "estimated")


@register("semi-supervised-k-means")
class SemiSupervisedKMeans(FrozenMethod, ClusteringMethod):
    """No training: k-means in which each labelled image stays in its class's cluster (Vaze et al., 2022)."""

    task: ClassVar = GCD.name
    other_tasks: ClassVar = ()
    defaults: ClassVar = SemiSupervisedKMeansSettings()
    settings: SemiSupervisedKMeansSettings

    @override
    def assign_clusters(self, features: Mapping[str, Array], labels: Array) -> dict[str, Columns]:
        labelled, unlabelled = features["labelled"], features["unlabelled"]
        cluster_count = self.context.num_classes + self.context.num_novel_classes
        if self.settings.clusters == "estimated":
            cluster_count = estimate_class_count(labelled, labels, unlabelled, self.context.seed)
        rng = np.random.default_rng(self.context.seed)
        restarts = tqdm(range(self.settings.restarts), **get_progress_options("k-means", "restart"))
        fits = (fit_semi_supervised_k_means(labelled, labels, unlabelled, cluster_count, rng) for _ in restarts)
        centroids, _ = min(fits, key=lambda fit: fit[1])
        return {subset: {"cluster": _find_nearest(values, centroids)[0]} for subset, values in features.items()}


def fit_semi_supervised_k_means(
    labelled: Array, labels: Array, unlabelled: Array, cluster_count: int, rng: np.random.Generator
) -> tuple[Array, float]:
    """Run one initialization. A cluster that loses all its members keeps its centroid.

    Args:
        labelled: Shape (n_labelled, dim).
        labels: Their classes, shape (n_labelled,). The first clusters are these classes, ascending.
        unlabelled: Shape (n_unlabelled, dim).
        cluster_count: The number of clusters, which is at least that of the classes.
        rng: Draws the other clusters' initial centroids, as in k-means++.

    Returns:
        The centroids of the least inertia, shape (cluster_count, dim), and that inertia.
    """
    class_indices = np.unique(labels, return_inverse=True)[1]
    labelled_sums, labelled_counts = _sum_by_cluster(labelled, class_indices, cluster_count)
    class_count = class_indices.max() + 1
    centroids = labelled_sums / np.maximum(labelled_counts, 1)
    squared_distances = _find_nearest(unlabelled, centroids[:class_count])[1]
    for index in range(class_count, cluster_count):
        weights = squared_distances.astype(float) + 1e-12
        centroids[index] = unlabelled[rng.choice(len(unlabelled), p=weights / weights.sum())]
        squared_distances = np.minimum(squared_distances, _find_nearest(unlabelled, centroids[index, None])[1])

    labelled_squares = float(rowwise_dot(labelled, labelled).sum(dtype=float))
    best_fit = centroids, math.inf
    for _ in range(MAX_ITERATIONS):
        clusters, squared_distances = _find_nearest(unlabelled, centroids)
        labelled_inertia = labelled_squares + ((labelled_counts * centroids - 2 * labelled_sums) * centroids).sum(
            dtype=float
        )
        inertia = float(squared_distances.sum(dtype=float) + labelled_inertia)
        if inertia < best_fit[1]:
            best_fit = centroids, inertia
        sums, counts = _sum_by_cluster(unlabelled, clusters, cluster_count)
        counts += labelled_counts
        previous_centroids = centroids
        centroids = np.where(counts > 0, (sums + labelled_sums) / np.maximum(counts, 1), centroids)
        if np.linalg.norm(centroids - previous_centroids, axis=1).sum() ** 2 < SHIFT_TOLERANCE:
            break
    return best_fit


def estimate_class_count(labelled: Array, labels: Array, unlabelled: Array, seed: int) -> int:
    """Find the number of clusters at which plain k-means is most accurate on the labelled images."""
    from scipy.optimize import minimize_scalar
    from sklearn.cluster import KMeans

    features = np.concatenate([labelled, unlabelled])
    is_old = np.ones(len(labels), bool)

    @cache
    def compute_error(cluster_count: int) -> float:
        clusters = KMeans(cluster_count, random_state=seed).fit_predict(features)[: len(labels)]
        return 1 - float(compute_hungarian_matches(labels, clusters, is_old, task_aware=False).mean())

    class_count = len(np.unique(labels))
    bounds = class_count, max(class_count + 1, min(MAX_ESTIMATED_CLASSES, len(unlabelled)))
    result = minimize_scalar(
        lambda count: compute_error(int(count)), bounds=bounds, method="bounded", options={"xatol": 0.5}
    )
    return int(result.x)


def _find_nearest(features: Array, centroids: Array) -> tuple[Array, Array]:
    """Return each row's nearest centroid, and its squared distance."""
    similarities = features @ centroids.T - rowwise_dot(centroids, centroids) / 2
    nearest = similarities.argmax(axis=1)
    squared_distances = rowwise_dot(features, features) - 2 * similarities[np.arange(len(features)), nearest]
    return nearest, np.maximum(squared_distances, 0)


def _sum_by_cluster(features: Array, clusters: Array, cluster_count: int) -> tuple[Array, Array]:
    """Return the sums, shape (cluster_count, dim), and the counts, shape (cluster_count, 1)."""
    from scipy.sparse import csr_array

    membership = csr_array(
        (np.ones(len(clusters), features.dtype), (clusters, np.arange(len(clusters)))),
        shape=(cluster_count, len(clusters)),
    )
    return membership @ features, membership.sum(axis=1)[:, None]
