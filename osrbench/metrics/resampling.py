"""A delete-one-class jackknife. The known and the unknown classes are independent samples."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.errors import ConfigError
from osrbench.metrics.confidence_intervals import Estimate, SamplingError, compute_confidence_interval
from osrbench.metrics.detection import ThresholdCounts, validate_scores
from osrbench.utils.arrays import Array, ArrayLike, as_label_array, check_consistent_length

DEFAULT_RESAMPLE_COUNT = 1000
MIN_RESAMPLE_COUNT = 100
MAX_RESAMPLE_COUNT = 100_000
MAX_EXACT_THRESHOLDS = 200
# The variance of a class's total grows as its size for independent samples, and as its square for identical ones.
VARIANCE_EXPONENT = 1.25
TAIL_INFORMATION = 0.85  # Like the exponent, it is calibrated by tools/simulate_intervals.py.
OPERATING_ERROR_RATE = 0.05  # Of the positive class, where FPR95 is read.

_GRID_QUANTILES = (1 - np.cos(np.linspace(0, np.pi, 100))) / 2  # Densest in the tails.


class ClassJackknife:
    """Leaves out each class of one group of samples in turn or, without labels, each sample.

    Args:
        labels: Each sample's class, or None.
        sample_count: The number of samples.
        resample_count: The maximum number of replicates, or 0 for estimates without errors. More classes than that are
            pooled at random, which does not change the variance of any total.
        name: Identifies the group. The errors of estimates on groups of equal name are paired.
        seed: The seed of the pooling.

    Attributes:
        class_count: The number of classes, or None without labels.
        has_errors: Whether estimates have errors, which takes two classes.
    """

    def __init__(
        self, labels: Array | None, sample_count: int, resample_count: int, name: Hashable, seed: int = 0
    ) -> None:
        self._name = name
        self._clusters = np.arange(sample_count) if labels is None else pd.factorize(labels, sort=True)[0]
        self._cluster_count = int(self._clusters.max()) + 1
        self.class_count = None if labels is None else self._cluster_count
        self.has_errors = bool(resample_count) and self._cluster_count > 1
        if self._cluster_count > resample_count > 0:
            pools = np.random.default_rng(seed).permutation(self._cluster_count) % resample_count
            self._clusters = pools[self._clusters]
            self._cluster_count = resample_count

    def estimate_mean(self, values: Array, weights: Array | None = None) -> Estimate:
        """Estimate the weighted mean of per-sample `values`."""
        sizes = self._sizes if weights is None else np.bincount(self._clusters, weights)
        totals = np.bincount(self._clusters, values if weights is None else values * weights)
        mean = float(totals.sum() / sizes.sum())
        if not self.has_errors:
            return Estimate(mean)
        replicates = (totals.sum() - totals) / (sizes.sum() - sizes)
        return Estimate(mean, self.compute_errors(replicates - mean, sizes))

    def compute_errors(self, differences: Array, sizes: Array | None = None) -> dict[Hashable, SamplingError]:
        """Convert the changes that leaving out each class causes, given the classes' weights."""
        if sizes is None:
            sizes = self._sizes
        deviations = differences * np.sqrt(1 - 1 / len(sizes))
        return {self._name: SamplingError(deviations, _compute_effective_count(sizes**VARIANCE_EXPONENT))}

    def count_below(self, bins: Array, column_count: int, selection: Array | slice = slice(None)) -> Array:
        """Count the selected samples in the bins before each threshold.

        Returns:
            Shape (1 + n_classes, column_count): the counts of all samples, followed by those without each class. Each
            row is scaled to the full sample size, because AUPR depends on the ratio of known to unknown samples.
        """
        cells = ((self._clusters + 1) * column_count + bins + 1)[selection]
        removed = np.bincount(cells, minlength=(self._cluster_count + 1) * column_count).reshape(-1, column_count)
        removed = removed.cumsum(axis=1, dtype=float)
        remaining = np.subtract(removed.sum(axis=0), removed, out=removed)
        remaining[1:] *= (len(bins) / (len(bins) - self._sizes))[:, None]
        return np.asarray(remaining)

    @cached_property
    def _sizes(self) -> Array:
        return np.bincount(self._clusters).astype(float)


class DetectionJackknife(NamedTuple):
    """The jackknives of the known and the unknown samples of one test set."""

    known: ClassJackknife
    unknown: ClassJackknife

    def estimate_metrics(
        self, counts: ThresholdCounts, known: Array, unknown: Array, is_correct: Array | None
    ) -> dict[str, Estimate]:
        """Estimate the detection metrics of `counts`, which were computed from these scores."""
        errors = {}
        if self.known.has_errors and self.unknown.has_errors:
            errors = self._compute_errors(known, unknown, is_correct)
        return {name: Estimate(float(value), errors.get(name)) for name, value in counts.compute_metrics().items()}

    def _compute_errors(
        self, known: Array, unknown: Array, is_correct: Array | None
    ) -> dict[str, dict[Hashable, SamplingError]]:
        thresholds = _select_thresholds(known, unknown)
        column_count = len(thresholds) + 2
        known_bins = np.searchsorted(thresholds, known, side="right")
        known_counts = self.known.count_below(known_bins, column_count)
        unknown_counts = self.unknown.count_below(np.searchsorted(thresholds, unknown, side="right"), column_count)
        correct_counts = None if is_correct is None else self.known.count_below(known_bins, column_count, is_correct)

        known_replicates = ThresholdCounts(known_counts, unknown_counts[:1], correct_counts).compute_areas()
        all_correct_counts = None if correct_counts is None else correct_counts[:1]
        unknown_replicates = ThresholdCounts(known_counts[:1], unknown_counts, all_correct_counts).compute_areas()
        errors = {}
        for name, values in known_replicates.items():
            errors[name] = self.known.compute_errors(values[1:] - values[0])
            if name != "closed_set_accuracy":
                errors[name] |= self.unknown.compute_errors(unknown_replicates[name][1:] - values[0])

        known_rejected, unknown_rejected = known_counts / len(known), unknown_counts / len(unknown)
        errors["fpr95"] = _compute_operating_point_errors(self.known, known_rejected, self.unknown, unknown_rejected)
        errors["fpr95_unknown_positive"] = _compute_operating_point_errors(
            self.unknown, 1 - unknown_rejected[:, ::-1], self.known, 1 - known_rejected[:, ::-1]
        )
        return errors


def detection_intervals(
    known_scores: ArrayLike,
    unknown_scores: ArrayLike,
    known_correct: ArrayLike | None = None,
    *,
    known_labels: ArrayLike | None = None,
    unknown_labels: ArrayLike | None = None,
    draws: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
) -> dict[str, tuple[float, float]]:
    """Compute 95% confidence intervals for the metrics of `detection`.

    Args:
        known_scores: Scores of known-class samples, shape (n_known,).
        unknown_scores: Scores of unknown-class samples, shape (n_unknown,).
        known_correct: Whether each known sample was classified correctly, shape (n_known,).
        known_labels: The class of each known sample. Without it, the samples are treated as independent.
        unknown_labels: The class of each unknown sample, likewise.
        draws: The maximum number of jackknife replicates on each side. More classes are pooled at random.
        seed: The seed of that pooling.

    Returns:
        The lower and upper bound of each metric that has an interval. It is empty if a side has only one class.

    Raises:
        InputError: If an array is empty, not finite or of the wrong length, or `draws` is out of range.
    """
    check_resample_count(draws)
    known, unknown, is_correct = validate_scores(known_scores, unknown_scores, known_correct)
    known_labels = _validate_labels(known_labels, "known_labels", known)
    unknown_labels = _validate_labels(unknown_labels, "unknown_labels", unknown)
    jackknife = DetectionJackknife(
        ClassJackknife(known_labels, len(known), draws, "known", seed),
        ClassJackknife(unknown_labels, len(unknown), draws, "unknown", seed),
    )
    counts = ThresholdCounts.from_scores(known, unknown, is_correct)
    estimates = jackknife.estimate_metrics(counts, known, unknown, is_correct)
    intervals = {name: compute_confidence_interval([estimate]) for name, estimate in estimates.items()}
    return {name: interval for name, interval in intervals.items() if interval}


def check_resample_count(resample_count: int) -> None:
    """Check that `resample_count` is 0, which disables intervals, or in the supported range."""
    if resample_count and not MIN_RESAMPLE_COUNT <= resample_count <= MAX_RESAMPLE_COUNT:
        raise ConfigError(
            f"`bootstrap` takes {MIN_RESAMPLE_COUNT} to {MAX_RESAMPLE_COUNT:,} draws, or 0 for no intervals, "
            f"got {resample_count}."
        )


def _validate_labels(labels: ArrayLike | None, name: str, scores: Array) -> Array | None:
    if labels is None:
        return None
    array = as_label_array(labels, name)
    check_consistent_length(**{name: array, "scores": scores})
    return array.astype(str) if array.dtype == object else array


def _compute_operating_point_errors(
    positive: ClassJackknife, miss_rates: Array, negative: ClassJackknife, true_negative_rates: Array
) -> dict[Hashable, SamplingError]:
    """Compute the errors of the false-positive rate at a fixed miss rate, from both rates' replicates by threshold.

    The jackknife is inconsistent for a quantile. The miss rate's error at the fixed threshold is therefore multiplied
    by the ROC curve's slope over that rate's own interval (Woodruff, 1952).
    """
    column = int(np.searchsorted(miss_rates[0], OPERATING_ERROR_RATE + 1e-12, side="right")) - 1
    column = max(column, int(np.searchsorted(miss_rates[0], 0, side="right")))
    column = min(column, miss_rates.shape[1] - 1)
    miss_differences = miss_rates[1:, column] - miss_rates[0, column]
    margin = 2 * float(np.linalg.norm(miss_differences))
    low, high = OPERATING_ERROR_RATE * np.exp(np.array([-1, 1]) * min(margin / OPERATING_ERROR_RATE, 2))
    slope = np.diff(np.interp([low, high], miss_rates[0], true_negative_rates[0]))[0] / max(high - low, 1e-12)
    negative_differences = true_negative_rates[0, column] - true_negative_rates[1:, column]
    errors = positive.compute_errors(slope * miss_differences) | negative.compute_errors(negative_differences)
    # Only the few classes in the tail carry information, and the slope is estimated too.
    return {
        name: SamplingError(deviations, TAIL_INFORMATION * min(effective_count, math.sqrt(len(deviations))))
        for name, (deviations, effective_count) in errors.items()
    }


def _compute_effective_count(variances: Array) -> float:
    return float(variances.sum() ** 2 / (variances @ variances))


def _select_thresholds(known: Array, unknown: Array) -> Array:
    """Return every distinct score if there are few, or else a grid, whose error is nearly equal in all replicates."""
    thresholds = []
    for scores in (known, unknown):
        if len(scores) <= MAX_EXACT_THRESHOLDS:
            thresholds.append(scores)
            continue
        quantiles = np.append(_GRID_QUANTILES, [OPERATING_ERROR_RATE, 1 - OPERATING_ERROR_RATE])
        sorted_scores = np.sort(scores)
        grid = sorted_scores[np.floor(quantiles * (len(scores) - 1)).astype(np.int64)]
        # A repeated score gets a bin of its own, so that it ties with nothing else.
        is_repeated = np.searchsorted(sorted_scores, grid, side="right") - np.searchsorted(sorted_scores, grid) > 1
        thresholds += [grid, np.nextafter(grid[is_repeated], np.inf)]
    return np.unique(np.concatenate(thresholds))
