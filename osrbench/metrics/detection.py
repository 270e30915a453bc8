"""Metrics of how well a score ranks known samples above unknown ones."""

from typing import NamedTuple

import numpy as np

from osrbench.errors import ConfigError, DataFormatError
from osrbench.utils.arrays import Array, ArrayLike, as_bool_array, as_finite_array, check_consistent_length

FALSE_POSITIVE_PERCENTAGES = (1, 5, 10)


class ThresholdCounts(NamedTuple):
    """The number of samples below each threshold, ascending along the last axis, followed by their total.

    Leading axes index jackknife replicates.

    Attributes:
        known: Counts of the known samples.
        unknown: Counts of the unknown samples.
        correct: Counts of the correctly classified known samples, if classes were predicted.
    """

    known: Array
    unknown: Array
    correct: Array | None

    @classmethod
    def from_scores(cls, known: Array, unknown: Array, is_correct: Array | None = None) -> "ThresholdCounts":
        """Count with one threshold at each distinct score."""
        if is_correct is None:
            unknown_below, known_below = _count_below_thresholds(unknown, known)
            return cls(known_below, unknown_below, None)
        unknown_below, correct_below, wrong_below = _count_below_thresholds(
            unknown, known[is_correct], known[~is_correct]
        )
        return cls(correct_below + wrong_below, unknown_below, correct_below)

    def compute_metrics(self) -> dict[str, Array]:
        """Compute the metrics of `detection`, from integer counts without leading axes."""
        known, unknown, correct = self
        known_total, unknown_total = known[-1], unknown[-1]
        areas = self.compute_areas()
        # Operating points use integer arithmetic, because 0.95 * n may round either way.
        known_95_index = np.searchsorted(known, known_total // 20, side="right") - 1
        unknown_95_index = np.searchsorted(unknown, unknown_total - unknown_total // 20)
        metrics = {name: areas.pop(name) for name in ("auroc", "aupr", "aupr_in")}
        metrics["fpr95"] = (unknown_total - unknown[known_95_index]) / unknown_total
        metrics["fpr95_unknown_positive"] = known[unknown_95_index] / known_total
        if correct is not None:
            metrics |= areas
            for percent in FALSE_POSITIVE_PERCENTAGES:
                index = np.searchsorted(unknown, unknown_total - unknown_total * percent // 100)
                metrics[f"ccr_at_fpr{percent}"] = (correct[-1] - correct[index]) / known_total
        return metrics

    def compute_areas(self) -> dict[str, Array]:
        """Compute the metrics that do not depend on an operating point, with the shape of the leading axes."""
        known, unknown, correct = self
        known_total, unknown_total = known[..., -1:], unknown[..., -1:]
        known_at, unknown_at = np.diff(known), np.diff(unknown)
        all_below = known + unknown
        # Twice the number of unknown samples that a known one at each threshold outranks, with a tie as one half.
        doubled_wins = unknown[..., :-1] + unknown[..., 1:]
        doubled_pair_count = 2.0 * known_total * unknown_total
        unknown_precision = unknown[..., 1:] / np.maximum(all_below[..., 1:], 1)
        known_precision = (known_total - known[..., :-1]) / np.maximum(
            known_total + unknown_total - all_below[..., :-1], 1
        )
        areas = {
            "auroc": _dot(known_at, doubled_wins) / doubled_pair_count,
            "aupr": _dot(unknown_at, unknown_precision) / unknown_total,
            "aupr_in": _dot(known_at, known_precision) / known_total,
        }
        if correct is not None:
            areas["oscr"] = _dot(np.diff(correct), doubled_wins) / doubled_pair_count
            areas["closed_set_accuracy"] = correct[..., -1:] / known_total
        return {name: values[..., 0] for name, values in areas.items()}

    def compute_precision_at(self, k: int) -> float:
        """Compute the fraction of unknown samples among the `k` lowest scores."""
        all_below = self.known + self.unknown
        if not 1 <= k <= all_below[-1]:
            raise ConfigError(f"k must be in [1, {all_below[-1]:,}], the number of samples, got k={k}.")
        return float(np.interp(k, all_below, self.unknown) / k)

    def compute_curves(self) -> dict[str, Array]:
        """Compute the points that `curves` returns."""
        known_total, unknown_total = self.known[-1], self.unknown[-1]
        precision = self.unknown[1:] / (self.known + self.unknown)[1:]
        points = {
            "known_accepted": 1 - self.known / known_total,
            "unknown_accepted": 1 - self.unknown / unknown_total,
            "precision": np.append(precision[0], precision),
        }
        if self.correct is not None:
            points["correct_accepted"] = (self.correct[-1] - self.correct) / known_total
        return points


def detection(
    known_scores: ArrayLike, unknown_scores: ArrayLike, known_correct: ArrayLike | None = None
) -> dict[str, float]:
    """Compute open-set detection metrics from per-sample scores.

    Tied samples cross a threshold together, and a tied pair counts one half.

    Args:
        known_scores: Scores of known-class samples, shape (n_known,). Higher means more likely known.
        unknown_scores: Scores of unknown-class samples, shape (n_unknown,).
        known_correct: Whether each known sample was classified correctly, shape (n_known,).

    Returns:
        Rates in [0, 1]: `auroc`; `aupr` and `fpr95_unknown_positive`, with unknown as the positive class; `aupr_in` and
        `fpr95`, with known as the positive class. With `known_correct`, also `oscr`, `closed_set_accuracy`,
        `ccr_at_fpr1`, `ccr_at_fpr5` and `ccr_at_fpr10`.

    Raises:
        DataFormatError: If an array is empty or not finite, or `known_correct` has the wrong length.
    """
    counts = ThresholdCounts.from_scores(*validate_scores(known_scores, unknown_scores, known_correct))
    return {name: float(value) for name, value in counts.compute_metrics().items()}


def retrieval(known_scores: ArrayLike, unknown_scores: ArrayLike, k: int) -> float:
    """Compute the precision for unknown samples among the `k` lowest scores.

    Args:
        known_scores: Scores of known-class samples, shape (n_known,).
        unknown_scores: Scores of unknown-class samples, shape (n_unknown,).
        k: The number of samples retrieved. Samples tied at rank `k` count fractionally.

    Returns:
        The precision, in [0, 1].

    Raises:
        InputError: If an array is empty or not finite, or `k` is out of range.
    """
    return ThresholdCounts.from_scores(*validate_scores(known_scores, unknown_scores)).compute_precision_at(k)


def curves(
    known_scores: ArrayLike, unknown_scores: ArrayLike, known_correct: ArrayLike | None = None
) -> dict[str, Array]:
    """Compute the points of the ROC, precision-recall and OSCR curves.

    Args:
        known_scores: Scores of known-class samples, shape (n_known,).
        unknown_scores: Scores of unknown-class samples, shape (n_unknown,).
        known_correct: Whether each known sample was classified correctly, shape (n_known,).

    Returns:
        Arrays of shape (n_distinct_scores + 1,), by ascending threshold: the fractions `known_accepted`,
        `unknown_accepted` and, with `known_correct`, `correct_accepted`; and `precision`, the fraction of unknown
        samples among the rejected ones.

    Raises:
        DataFormatError: If an array is empty or not finite, or `known_correct` has the wrong length.
    """
    return ThresholdCounts.from_scores(*validate_scores(known_scores, unknown_scores, known_correct)).compute_curves()


def validate_scores(
    known_scores: ArrayLike, unknown_scores: ArrayLike, known_correct: ArrayLike | None = None
) -> tuple[Array, Array, Array | None]:
    """Convert the arguments of `detection` to arrays, and validate them."""
    known = as_finite_array(known_scores, "known_scores", 1)
    unknown = as_finite_array(unknown_scores, "unknown_scores", 1)
    for role, scores in (("known", known), ("unknown", unknown)):
        if not len(scores):
            raise DataFormatError(f"There are no {role} samples, and detection needs both known and unknown ones.")
    if known_correct is None:
        return known, unknown, None
    is_correct = as_bool_array(known_correct, "known_correct")
    check_consistent_length(known_scores=known, known_correct=is_correct)
    return known, unknown, is_correct


def _count_below_thresholds(*groups: Array) -> list[Array]:
    """For each group, count its scores below each distinct score of all groups, and append its size."""
    scores = np.concatenate([np.sort(group) for group in groups])
    order = np.argsort(scores, kind="stable")  # Merges the sorted runs in linear time.
    sorted_scores = scores[order]
    boundaries = np.flatnonzero(np.concatenate([[True], sorted_scores[1:] != sorted_scores[:-1], [True]]))
    # Counts over the first group, the first two groups, and so on. Over all groups they equal `boundaries`.
    prefix_counts = []
    running_count = np.zeros(len(scores) + 1, dtype=np.int64)
    for group_end in np.cumsum([len(group) for group in groups[:-1]]):
        np.cumsum(order < group_end, out=running_count[1:])
        prefix_counts.append(running_count[boundaries])
    prefix_counts.append(boundaries)
    return [prefix_counts[0], *(prefix_counts[index] - prefix_counts[index - 1] for index in range(1, len(groups)))]


def _dot(first: Array, second: Array) -> Array:
    return np.asarray((first * second).sum(axis=-1, keepdims=True))
