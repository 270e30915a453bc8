"""Accuracy of open-set predictions."""

from typing import Any

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError, format_list
from osrbench.utils.arrays import Array, ArrayLike, as_label_array, check_consistent_length


def balanced_accuracy(labels: ArrayLike, predictions: ArrayLike, known_classes: ArrayLike) -> float:
    """Compute the mean recall over the known classes and one more class that pools all other labels.

    Args:
        labels: The true classes, as numbers or strings, shape (n_samples,).
        predictions: A known class for each sample, or None (NaN in a float array) if it is rejected as unknown.
        known_classes: The known classes.

    Returns:
        The balanced accuracy, in [0, 1].

    Raises:
        DataFormatError: If a prediction is not a known class, or a known class or the unknown class has no sample.
    """
    known = pd.Index(as_label_array(known_classes, "known_classes")).unique()
    labels = as_label_array(labels, "labels")
    predictions = as_label_array(predictions, "predictions", allow_missing=True)
    check_consistent_length(labels=labels, predictions=predictions)
    true_indices = _encode_labels(labels, known)
    predicted_indices = _encode_labels(predictions, known)
    invalid_predictions = predictions[(predicted_indices < 0) & ~pd.isna(predictions)]
    if len(invalid_predictions):
        raise DataFormatError(
            f"The prediction {invalid_predictions[:1].tolist()[0]!r} is none of the known classes "
            f"({format_list(known)}); use the same names for both, and None for a rejected sample."
        )
    class_sizes = np.bincount(true_indices + 1, minlength=len(known) + 1)  # The unknown class comes first.
    if class_sizes[0] == 0:
        raise DataFormatError("There are no unknown samples, and balanced accuracy needs their recall.")
    empty_classes = known[class_sizes[1:] == 0]
    if len(empty_classes) or known.empty:
        raise DataFormatError(
            f"Balanced accuracy needs samples of every known class; none has {format_list(empty_classes)}."
        )
    return float(np.mean(np.bincount(true_indices + 1, true_indices == predicted_indices) / class_sizes))


def _encode_labels(labels: Array, known: "pd.Index[Any]") -> Array:
    """Return each label's index among the known classes, or -1."""
    codes, distinct_labels = pd.factorize(labels)
    return np.asarray(np.append(known.get_indexer(pd.Index(distinct_labels)), -1)[codes])
