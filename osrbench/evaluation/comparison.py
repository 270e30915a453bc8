"""Paired tests of the difference between two runs on the same samples."""

import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from osrbench.errors import ConfigError, DataFormatError, format_list, make_unknown_name_error
from osrbench.evaluation.api import evaluate
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.evaluation.metric_estimates import NO_RULE, MetricEstimates, compute_metrics
from osrbench.evaluation.notes import NoteCode
from osrbench.evaluation.outputs import get_indices
from osrbench.evaluation.predictions import EVALUATION_SUBSET, SeedPredictions, SubsetPredictions
from osrbench.evaluation.results import ResultKey
from osrbench.evaluation.rule_selection import parse_rule_specs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.metrics.confidence_intervals import CONFIDENCE_LEVEL, Estimate, adjust_p_values, compute_paired_test
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT, check_resample_count
from osrbench.splits import Split
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import PathLike

FORMAT_VERSION = 1
DEFAULT_PER_SUBSET_METRICS = ("auroc", "accuracy_new")
DEFAULT_OVERALL_METRICS = ("closed_set_accuracy", "balanced_accuracy", "accuracy_all")

RunPredictions = Mapping[int, SeedPredictions]


class ComparedRun(NamedTuple):
    """A run's name, its primary rule, and its predictions by seed."""

    name: str
    primary_rule: str
    predictions: RunPredictions


class ComparisonRow(NamedTuple):
    """The comparison of one metric.

    Attributes:
        subset: The result subset.
        metric: The metric's name.
        first: The first run's mean.
        second: The second run's mean.
        difference: `first` minus `second`.
        low: The lower bound of the difference's unadjusted 95% interval.
        high: Its upper bound.
        p_value: The p-value, adjusted for the number of rows by Holm's method.
        real: Whether `p_value` is below 0.05.
    """

    subset: str
    metric: str
    first: float
    second: float
    difference: float
    low: float
    high: float
    p_value: float
    real: bool = False


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        names: The two runs' names.
        rules: The rule that was compared in each.
        rows: One row for each metric and subset.
        notes: Remarks on the intervals.
    """

    names: tuple[str, str]
    rules: tuple[str, str]
    rows: list[ComparisonRow]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison as JSON-serializable data."""
        return {"format_version": FORMAT_VERSION, **vars(self), "rows": [row._asdict() for row in self.rows]}


def compare(
    first: PathLike,
    second: PathLike,
    *,
    rules: str | Sequence[str] = (),
    metrics: str | Sequence[str] = (),
    bootstrap: int = DEFAULT_RESAMPLE_COUNT,
    protocol: str | None = None,
    split: Split | PathLike | None = None,
    seed: int | None = None,
    data: PathLike | None = None,
) -> Comparison:
    """Test whether two runs differ, as `osrbench compare` does.

    Args:
        first: A run's directory, or an outputs file.
        second: Another, for the same samples. To compare two rules, give the same one twice.
        rules: One rule for both, or one for each. The default is each run's primary rule.
        metrics: The metrics to compare. The default is AUROC by hop, and the accuracies.
        bootstrap: The maximum number of jackknife replicates.
        protocol: For outputs files, as in `evaluate`.
        split: For outputs files, as in `evaluate`.
        seed: For outputs files, as in `evaluate`.
        data: For outputs files, as in `evaluate`.

    Returns:
        The comparison.

    Raises:
        InputError: If the runs have different samples, or lack a requested rule or metric.
    """
    check_resample_count(bootstrap)
    if not bootstrap:
        raise ConfigError("A comparison needs resamples, got `bootstrap=0`; remove it.")
    requested_rules = parse_rule_pair(rules)
    has_split_options = any(option is not None for option in (protocol, split, seed, data))
    if has_split_options and Path(first).is_dir() and Path(second).is_dir():
        raise ConfigError("Runs store their own split; remove `protocol`, `split` and `data`.")

    def load_run(path: PathLike, rule: str | None) -> ComparedRun:
        if Path(path).is_dir():
            return _load_run(os.fspath(path), Path(path))
        with tempfile.TemporaryDirectory() as temp_path:
            evaluate(
                path, rules=rule or (), bootstrap=0, out=temp_path, protocol=protocol, split=split, seed=seed, data=data
            )
            return _load_run(str(path), Path(temp_path))

    runs = load_run(first, requested_rules[0]), load_run(second, requested_rules[1])
    return compare_predictions(runs, requested_rules, list(parse_rule_specs(metrics)), bootstrap)


def parse_rule_pair(rules: str | Sequence[str]) -> tuple[str | None, str | None]:
    """Return the rule requested for each of two runs."""
    names = list(parse_rule_specs(rules))
    if len(names) > 2:
        raise ConfigError(f"`rules` takes one rule for both runs, or one for each, got {len(names)}.")
    return (names[0], names[-1]) if names else (None, None)


def compare_predictions(
    compared_runs: tuple[ComparedRun, ComparedRun],
    requested_rules: tuple[str | None, str | None],
    metrics: Sequence[str],
    resample_count: int,
) -> Comparison:
    """Compare two runs' predictions."""
    names = compared_runs[0].name, compared_runs[1].name
    runs = [run.predictions for run in compared_runs]
    reference = next(iter(runs[0].values()))
    rules = _select_rule(compared_runs[0], requested_rules[0]), _select_rule(compared_runs[1], requested_rules[1])
    first_metrics, second_metrics = (
        [
            compute_metrics(_align_to_reference(run[seed], reference, rule, names), resample_count)
            for seed in sorted(run)
        ]
        for run, rule in zip(runs, rules, strict=True)
    )
    same_seeds = runs[0].keys() == runs[1].keys()
    rows = []
    for _, subset, metric in first_metrics[0].estimates:
        if not _is_compared(subset, metric, metrics):
            continue
        first = _collect_estimates(first_metrics, (rules[0], subset, metric))
        second = _collect_estimates(second_metrics, (rules[1], subset, metric))
        if first and second and (test := compute_paired_test(first, second, same_seeds=same_seeds)):
            first_mean = statistics.fmean(estimate.value for estimate in first)
            second_mean = statistics.fmean(estimate.value for estimate in second)
            rows.append(ComparisonRow(subset, metric, first_mean, second_mean, *test))
    notes = [note.message for note in first_metrics[0].notes if note.code is NoteCode.INTERVAL]
    if not rows or set(metrics) - {row.metric for row in rows}:
        estimates = first_metrics[0].estimates
        available = dict.fromkeys(
            metric for (_, _, metric), estimate in estimates.items() if estimate.errors is not None
        )
        raise ConfigError(
            f"The two do not both have an interval for {format_list(metrics) or 'any metric'}; the first has "
            f"{format_list(available, 20) or 'none'}. {' '.join(notes)}".rstrip()
        )

    p_values = adjust_p_values(np.array([row.p_value for row in rows])).tolist()
    rows = [row._replace(p_value=p, real=p < 1 - CONFIDENCE_LEVEL) for row, p in zip(rows, p_values, strict=True)]
    if min(map(len, runs)) == 1:
        notes.append("With one seed, this is about these two models; another training run may differ by more.")
    return Comparison(names, rules, rows, notes)


def _load_run(name: str, path: Path) -> ComparedRun:
    run_directory = RunDirectory(path)
    record = run_directory.load_record()
    return ComparedRun(name, record.primary_rule, {seed: run_directory.load_predictions(seed) for seed in record.seeds})


def _select_rule(run: ComparedRun, requested: str | None) -> str:
    if requested is None:
        return run.primary_rule
    available = list(next(iter(run.predictions.values()))[EVALUATION_SUBSET].predictions.scores) or [NO_RULE]
    for name in (requested, requested.casefold()):
        if name in available:
            return name
    raise make_unknown_name_error("rule in the run named", requested, available)


def _is_compared(subset: str, metric: str, requested_metrics: Sequence[str]) -> bool:
    if requested_metrics:
        return metric in requested_metrics
    return metric in DEFAULT_PER_SUBSET_METRICS or (subset == "all" and metric in DEFAULT_OVERALL_METRICS)


def _align_to_reference(
    subsets: SeedPredictions, reference: SeedPredictions, rule: str, names: tuple[str, str]
) -> SeedPredictions:
    """Put one rule's predictions in the reference's sample order, so that both runs' errors are paired."""
    aligned = {}
    for name in subsets.keys() & reference.keys():
        ground_truth, predictions = subsets[name]
        reference_truth = reference[name].ground_truth
        indices = get_indices(reference_truth.ids, ground_truth.ids)
        if not _has_same_samples(ground_truth, reference_truth, indices):
            raise DataFormatError(
                f"{names[0]} and {names[1]} do not have the same samples and labels; use one split for both."
            )
        aligned[name] = SubsetPredictions(reference_truth, predictions.select_rule(rule).take(indices))
    return aligned


def _has_same_samples(ground_truth: GroundTruth, reference: GroundTruth, indices: Array) -> bool:
    if len(ground_truth) != len(reference) or (indices < 0).any() or ground_truth.has_labels != reference.has_labels:
        return False
    columns = ["hop", "class_id"] if reference.has_labels else ["hop"]
    return np.array_equal(ground_truth.samples[columns].to_numpy()[indices], reference.samples[columns].to_numpy())


def _collect_estimates(seeds: Sequence[MetricEstimates], key: ResultKey) -> list[Estimate]:
    if not all(key in seed.estimates for seed in seeds):
        return []
    return [seed.estimates[key] for seed in seeds]
