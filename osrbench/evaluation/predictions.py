"""Everything that the metrics need from a model for each evaluated sample, and its Parquet files."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from osrbench.errors import DataFormatError
from osrbench.evaluation.ground_truth import GroundTruth, is_ground_truth_column
from osrbench.evaluation.thresholds import NO_THRESHOLD
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import atomic_file, check_format_version, wrap_decode_errors
from osrbench.utils.hashing import hash_table

FORMAT_VERSION = 1
CLASS_COLUMNS = ("closed", "open", "cluster", "novel_cluster")
SCORE_PREFIX = "score:"
EVALUATION_SUBSET = "evaluated"
UNLABELLED_SUBSET = "unlabelled"


@dataclass(frozen=True, eq=False)
class Predictions:
    """Per-sample arrays, in the ground truth's order.

    Attributes:
        scores: The scores by rule.
        thresholds: The lowest accepted score by rule.
        classes: Integers under any of `closed` (the most likely known class), `open` (the model's own decision, -1 if
            rejected), `cluster` and `novel_cluster`.
        threshold_rule: The name of the threshold policy.
        details: `confidence` in the predicted class, and `correct:RANK` for each rank. Submissions omit them.
    """

    scores: Mapping[str, Array]
    thresholds: Mapping[str, float]
    classes: Mapping[str, Array]
    threshold_rule: str = NO_THRESHOLD
    details: Mapping[str, Array] = field(default_factory=dict)

    def compact(self) -> "Predictions":
        """Store scores as float32 or, where that would create ties, as ranks. No metric changes."""
        scores = {}
        thresholds = {}
        for rule, exact_scores in self.scores.items():
            distinct_values, ranks = np.unique(
                np.append(exact_scores, self.thresholds.get(rule, [])), return_inverse=True
            )
            with np.errstate(over="ignore"):
                rounded = distinct_values.astype(np.float32)
            preserves_order = np.isfinite(rounded).all() and (rounded[1:] > rounded[:-1]).all()
            compact_values = rounded[ranks] if preserves_order else ranks.astype(np.int32)
            scores[rule] = compact_values[: len(exact_scores)]
            if rule in self.thresholds:
                thresholds[rule] = float(compact_values[-1])
        return replace(self, scores=scores, thresholds=thresholds, details={})

    def has_same_values(self, other: "Predictions") -> bool:
        """Return whether `other` has the same scores, classes and thresholds."""
        for arrays, other_arrays in ((self.scores, other.scores), (self.classes, other.classes)):
            if arrays.keys() != other_arrays.keys():
                return False
            if not all(np.array_equal(values, other_arrays[name]) for name, values in arrays.items()):
                return False
        return self.thresholds == other.thresholds

    def select_rule(self, rule: str) -> "Predictions":
        """Keep the scores of `rule` only."""
        return replace(self, scores={name: scores for name, scores in self.scores.items() if name == rule})

    def take(self, indices: Array) -> "Predictions":
        """Select or reorder samples."""

        def take_each(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {name: values[indices] for name, values in arrays.items()}

        return replace(
            self, scores=take_each(self.scores), classes=take_each(self.classes), details=take_each(self.details)
        )


class SubsetPredictions(NamedTuple):
    """The ground truth of one subset, and a model's predictions for it."""

    ground_truth: GroundTruth
    predictions: Predictions


# `EVALUATION_SUBSET` and, where clusters are evaluated, `UNLABELLED_SUBSET`.
SeedPredictions = Mapping[str, SubsetPredictions]


def write_predictions(path_stem: Path, subsets: SeedPredictions, *, include_ground_truth: bool) -> None:
    """Write one Parquet file for each subset. Without the ground truth, a hash of the sample ids is stored."""
    for subset, (ground_truth, predictions) in subsets.items():
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "thresholds": json.dumps(dict(predictions.thresholds)),
            "threshold_rule": predictions.threshold_rule,
        }
        columns: dict[str, object] = {}
        if include_ground_truth:
            columns |= {name: ground_truth.samples[name] for name in ground_truth.samples.columns}
        else:
            metadata["samples"] = _hash_ids(ground_truth.samples)
        columns |= {SCORE_PREFIX + rule: scores for rule, scores in predictions.scores.items()}
        columns |= {**predictions.classes, **predictions.details}
        table = pa.table(columns, metadata=metadata)
        with atomic_file(_get_path(path_stem, subset)) as temp_path:
            pq.write_table(table, temp_path, compression="zstd", use_dictionary=[*CLASS_COLUMNS, "name", "hop"])


def read_predictions(
    path_stem: Path, ground_truths: Mapping[str, GroundTruth] | None = None
) -> dict[str, SubsetPredictions]:
    """Read each subset with its stored ground truth, or with `ground_truths`, whose samples it must match."""
    if ground_truths:
        return {subset: _read_file(_get_path(path_stem, subset), truth) for subset, truth in ground_truths.items()}
    return {subset: _read_file(_get_path(path_stem, subset), None) for subset in list_stored_subsets(path_stem)}


def list_stored_subsets(path_stem: Path) -> list[str]:
    """List the subsets for which `write_predictions` wrote a file."""
    if _get_path(path_stem, UNLABELLED_SUBSET).exists():
        return [EVALUATION_SUBSET, UNLABELLED_SUBSET]
    return [EVALUATION_SUBSET]


def _get_path(path_stem: Path, subset: str) -> Path:
    suffix = "" if subset == EVALUATION_SUBSET else f"-{subset}"
    return path_stem.with_name(f"{path_stem.name}{suffix}.parquet")


def _hash_ids(samples: pd.DataFrame) -> str:
    return hash_table(samples[["id"]])


def _read_file(path: Path, ground_truth: GroundTruth | None) -> SubsetPredictions:
    with wrap_decode_errors(path):
        with pq.ParquetFile(path) as parquet:
            table = parquet.read()
        metadata = table.schema.metadata
        check_format_version(path, int(metadata[b"format_version"]), FORMAT_VERSION)
        stored_samples = table.select([name for name in table.column_names if is_ground_truth_column(name)]).to_pandas()
        if ground_truth is None:
            ground_truth = GroundTruth.from_stored_table(stored_samples)
        else:
            stored_hash = _hash_ids(stored_samples) if "id" in stored_samples else metadata[b"samples"].decode()
            if len(table) != len(ground_truth) or stored_hash != _hash_ids(ground_truth.samples):
                raise DataFormatError(
                    f"{path} does not hold the split's {len(ground_truth):,} test samples; run eval again."
                )
        scores, classes, details = {}, {}, {}
        for name in table.column_names:
            if name.startswith(SCORE_PREFIX):
                scores[name.removeprefix(SCORE_PREFIX)] = table[name].to_numpy()
            elif name in CLASS_COLUMNS:
                classes[name] = table[name].to_numpy()
            elif not is_ground_truth_column(name):
                details[name] = table[name].to_numpy()
        thresholds = json.loads(metadata[b"thresholds"])
        return SubsetPredictions(
            ground_truth, Predictions(scores, thresholds, classes, metadata[b"threshold_rule"].decode(), details)
        )
