"""Computing every metric from predictions and the ground truth, for runs, comparisons and leaderboards alike."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from osrbench.errors import DataFormatError, format_list
from osrbench.evaluation.ground_truth import NO_CLASS, GroundTruth, ResultSubset
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.evaluation.predictions import (
    EVALUATION_SUBSET,
    UNLABELLED_SUBSET,
    Predictions,
    SeedPredictions,
    SubsetPredictions,
)
from osrbench.evaluation.results import ResultKey
from osrbench.metrics import calibration_error
from osrbench.metrics.clustering import compute_hungarian_matches
from osrbench.metrics.confidence_intervals import Estimate, combine_estimates
from osrbench.metrics.detection import ThresholdCounts, validate_scores
from osrbench.metrics.resampling import ClassJackknife, DetectionJackknife
from osrbench.utils.arrays import Array

NO_RULE = "prediction"  # Stands in the rule column for outputs that have no score.
RETRIEVAL_SIZES = (10, 100, 1000)


class MetricEstimates(NamedTuple):
    """One seed's metrics.

    Attributes:
        estimates: By rule, subset and metric.
        counts: The number of `known` and `unknown` samples by subset.
        notes: Why metrics are missing, and remarks on the intervals.
    """

    estimates: dict[ResultKey, Estimate]
    counts: dict[str, dict[str, int]]
    notes: list[Note]


class _SubsetEstimator:
    """Estimates the metrics of one result subset. Its methods take arrays over all evaluated samples."""

    def __init__(self, ground_truth: GroundTruth, subset: ResultSubset, resample_count: int) -> None:
        self.known, self.unknown = subset
        self.labels = ground_truth.class_ids if ground_truth.has_labels else None
        self.jackknife = DetectionJackknife(
            ClassJackknife(ground_truth.get_sampled_classes(self.known), len(self.known), resample_count, "known"),
            ClassJackknife(
                ground_truth.get_sampled_classes(self.unknown), len(self.unknown), resample_count, "unknown"
            ),
        )

    def estimate_detection(self, scores: Array, is_correct: Array | None) -> dict[str, Estimate]:
        known_correct = None if is_correct is None else is_correct[self.known]
        arrays = validate_scores(scores[self.known], scores[self.unknown], known_correct)
        counts = ThresholdCounts.from_scores(*arrays)
        estimates = self.jackknife.estimate_metrics(counts, *arrays)
        for k in RETRIEVAL_SIZES:
            if k <= len(self.known) + len(self.unknown):
                estimates[f"top{k}_precision"] = Estimate(counts.compute_precision_at(k))
        return estimates

    def estimate_decisions(self, is_rejected: Array, predicted: Array | None) -> dict[str, Estimate]:
        is_accepted = ~is_rejected[self.known]
        unknown_recall = self.jackknife.unknown.estimate_mean(is_rejected[self.unknown])
        estimates = {
            "known_accepted": self.jackknife.known.estimate_mean(is_accepted),
            "unknown_rejected": unknown_recall,
        }
        if predicted is not None and self.labels is not None:
            _, class_indices, class_sizes = np.unique(self.labels[self.known], return_inverse=True, return_counts=True)
            is_recalled = is_accepted & (predicted == self.labels)[self.known]
            known_recall = self.jackknife.known.estimate_mean(is_recalled, 1 / class_sizes[class_indices])
            estimates["balanced_accuracy"] = _interpolate(known_recall, unknown_recall, 1 / (len(class_sizes) + 1))
        return estimates

    def estimate_closed_set(self, details: Mapping[str, Array], is_correct: Array | None) -> dict[str, Estimate]:
        correct_by_metric = {} if is_correct is None else {"closed_set_accuracy": is_correct}
        for key, values in details.items():
            if key.startswith("correct:"):
                correct_by_metric[f"closed_set_accuracy_{key.removeprefix('correct:')}"] = values
        estimates = {
            metric: self.jackknife.known.estimate_mean(values[self.known])
            for metric, values in correct_by_metric.items()
        }
        if is_correct is not None and "confidence" in details:
            estimates["calibration_error"] = Estimate(
                calibration_error(details["confidence"][self.known], is_correct[self.known])
            )
        return estimates

    def estimate_clustering(
        self, clusters: Array, novel_clusters: Array | None, is_correct: Array | None
    ) -> dict[str, Estimate]:
        """Estimate clustering accuracy. Every replicate keeps the matching that was found on all samples."""
        assert self.labels is not None
        indices = np.concatenate([self.known, self.unknown])
        labels = self.labels[indices]
        is_old = np.arange(len(indices)) < len(self.known)
        if novel_clusters is not None and is_correct is not None:
            novel_matches = compute_hungarian_matches(labels, novel_clusters[indices], is_old, task_aware=True)
            task_aware_matches = np.where(is_old, is_correct[indices], novel_matches)
        else:
            task_aware_matches = compute_hungarian_matches(labels, clusters[indices], is_old, task_aware=True)
        matches_by_prefix = {
            "accuracy": compute_hungarian_matches(labels, clusters[indices], is_old, task_aware=False),
            "task_aware_accuracy": task_aware_matches,
        }
        estimates = {}
        for prefix, is_matched in matches_by_prefix.items():
            old = self.jackknife.known.estimate_mean(is_matched[is_old])
            new = self.jackknife.unknown.estimate_mean(is_matched[~is_old])
            estimates[f"{prefix}_all"] = _interpolate(old, new, len(self.unknown) / len(indices))
            estimates[f"{prefix}_old"] = old
            estimates[f"{prefix}_new"] = new
        return estimates


def compute_metrics(subsets: SeedPredictions, resample_count: int = 0) -> MetricEstimates:
    """Compute every metric that the predictions allow, with a note for those that they do not.

    Raises:
        DataFormatError: If they allow none.
    """
    ground_truth, predictions = subsets[EVALUATION_SUBSET]
    estimators = {
        name: _SubsetEstimator(ground_truth, subset, resample_count)
        for name, subset in ground_truth.get_result_subsets().items()
    }
    counts = {name: {"known": len(item.known), "unknown": len(item.unknown)} for name, item in estimators.items()}
    predicted = predictions.classes.get("closed", predictions.classes.get("open"))
    is_correct = None
    if predicted is not None and (predicted[ground_truth.is_known] != NO_CLASS).all():
        is_correct = np.asarray(predicted == ground_truth.class_ids)

    rule_independent: dict[str, dict[str, Estimate]] = {name: {} for name in estimators}
    rule_independent["all"] = estimators["all"].estimate_closed_set(predictions.details, is_correct)
    if "cluster" in predictions.classes:
        clusters, novel_clusters = predictions.classes["cluster"], predictions.classes.get("novel_cluster")
        for name, estimator in estimators.items():
            rule_independent[name] |= estimator.estimate_clustering(clusters, novel_clusters, is_correct)
    if UNLABELLED_SUBSET in subsets:
        for name, count, subset_estimates in _iter_unlabelled_clustering(subsets[UNLABELLED_SUBSET], resample_count):
            counts[name], rule_independent[name] = count, subset_estimates

    estimates: dict[ResultKey, Estimate] = {}
    for rule in list(predictions.scores) or [NO_RULE]:
        is_rejected, accepted_classes = _get_decisions(predictions, rule)
        for name, shared_estimates in rule_independent.items():
            subset_estimates = {}
            if name in estimators and predictions.scores:
                subset_estimates |= estimators[name].estimate_detection(predictions.scores[rule], is_correct)
            if name in estimators and is_rejected is not None:
                subset_estimates |= estimators[name].estimate_decisions(is_rejected, accepted_classes)
            for metric, estimate in (subset_estimates | shared_estimates).items():
                estimates[rule, name, metric] = estimate
    notes = list(_get_metric_notes(predictions, estimates))
    if not estimates:
        raise DataFormatError(f"The outputs give no metric. {notes[0].message}")
    if resample_count:
        notes += _get_interval_notes(estimators)
    return MetricEstimates(estimates, counts, notes)


def _get_decisions(predictions: Predictions, rule: str) -> tuple[Array | None, Array | None]:
    """Return which samples are rejected, and the predicted class of the others."""
    if "open" in predictions.classes:
        return predictions.classes["open"] == NO_CLASS, predictions.classes["open"]
    if rule not in predictions.thresholds:
        return None, None
    return predictions.scores[rule] < predictions.thresholds[rule], predictions.classes.get("closed")


def _iter_unlabelled_clustering(
    subset: SubsetPredictions, resample_count: int
) -> Iterator[tuple[str, dict[str, int], dict[str, Estimate]]]:
    """Yield the name, counts and estimates of the unlabelled subset and of each of its hops, under one matching."""
    labels, is_known = subset.ground_truth.class_ids, subset.ground_truth.is_known
    is_matched = compute_hungarian_matches(labels, subset.predictions.classes["cluster"], is_known, task_aware=False)

    def estimate_accuracy(mask: Array, side: str) -> Estimate:
        return ClassJackknife(labels[mask], int(mask.sum()), resample_count, side).estimate_mean(is_matched[mask])

    new = estimate_accuracy(~is_known, "unknown")
    estimates = {"accuracy_new": new}
    if is_known.any():
        old = estimate_accuracy(is_known, "known")
        estimates = {
            "accuracy_all": _interpolate(old, new, float(np.mean(~is_known))),
            "accuracy_old": old,
            **estimates,
        }
    yield UNLABELLED_SUBSET, {"known": int(is_known.sum()), "unknown": int((~is_known).sum())}, estimates

    hops = subset.ground_truth.samples["hop"].to_numpy()
    if hops.max() > 1:
        for hop in np.unique(hops[~is_known]).tolist():
            counts = {"known": 0, "unknown": int((hops == hop).sum())}
            yield f"{UNLABELLED_SUBSET}-hop-{hop}", counts, {"accuracy_new": estimate_accuracy(hops == hop, "unknown")}


def _interpolate(first: Estimate, second: Estimate, second_weight: float) -> Estimate:
    value = first.value + second_weight * (second.value - first.value)
    return Estimate(value, combine_estimates([first, second], [1 - second_weight, second_weight]).errors)


def _get_metric_notes(predictions: Predictions, estimates: Mapping[ResultKey, Estimate]) -> Iterator[Note]:
    metrics = {metric for _, _, metric in estimates}
    if "closed_set_accuracy" not in metrics:
        message = "No closed_set_accuracy or oscr: they need the label and predicted class of every known sample."
        yield Note(NoteCode.METRIC_LEFT_OUT, message)
    if not predictions.scores:
        yield Note(NoteCode.METRIC_LEFT_OUT, "No auroc, aupr or fpr95: they need a score, logits or features.")
    if "balanced_accuracy" not in metrics:
        yield Note(
            NoteCode.METRIC_LEFT_OUT,
            "No balanced_accuracy: it needs labels and predicted classes, and either predictions that are empty where "
            "rejected, or a threshold.",
        )
    reversed_rules = [rule for rule in predictions.scores if estimates[rule, "all", "auroc"].value < 0.5]
    if reversed_rules:
        message = (
            f"The AUROC of {format_list(reversed_rules)} is below one half: the score is higher for unknown samples."
        )
        yield Note(NoteCode.REVERSED_SCORE, message)


def _get_interval_notes(estimators: Mapping[str, _SubsetEstimator]) -> Iterator[Note]:
    single_class_subsets = [
        name for name, estimator in estimators.items() if not all(side.has_errors for side in estimator.jackknife)
    ]
    if single_class_subsets:
        scope = "" if "all" in single_class_subsets else f" on {format_list(single_class_subsets)}"
        yield Note(
            NoteCode.INTERVAL,
            f"No interval for detection{scope}: the known or the unknown samples are of one class, which cannot show "
            "how classes vary.",
        )
    sides = estimators["all"].jackknife._asdict()
    unlabelled_roles = [role for role, side in sides.items() if side.class_count is None and side.has_errors]
    if unlabelled_roles:
        yield Note(
            NoteCode.INTERVAL,
            f"The {' and the '.join(unlabelled_roles)} samples have no labels, so the intervals are for more samples "
            "of the same classes; with labels, they also cover other classes.",
        )
