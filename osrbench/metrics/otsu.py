"""Otsu's threshold."""

from typing import Any

import numpy as np

from osrbench.utils.arrays import Array

OTSU_BINS = 256


def compute_otsu_threshold(values: Array) -> float:
    """Return the center of the first histogram bin after which a split maximizes the between-class variance."""
    low, high = values.min(), values.max()
    if low == high:
        return float(low)
    bin_indices = np.minimum(((values - low) / (high - low) * OTSU_BINS).astype(np.int64), OTSU_BINS - 1)
    bin_center = find_otsu_bin(np.bincount(bin_indices, minlength=OTSU_BINS), np.arange(OTSU_BINS) + 0.5)
    return float(low + bin_center * (high - low) / OTSU_BINS)


def find_otsu_bin(counts: Any, centers: Any) -> Any:
    """Return Otsu's threshold in units of bins, for a histogram given as NumPy arrays or torch tensors."""
    cumulative_counts = counts.cumsum(0)
    cumulative_sums = (counts * centers).cumsum(0)
    count_below, sum_below = cumulative_counts[:-1], cumulative_sums[:-1]
    count_above, sum_above = cumulative_counts[-1] - count_below, cumulative_sums[-1] - sum_below
    between_class_variance = count_below * count_above * (sum_below / count_below - sum_above / count_above) ** 2
    return between_class_variance.argmax() + 0.5
