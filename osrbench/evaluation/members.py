"""One model's outputs with its logits in the label space's order.

A wrong order would leave AUROC plausible and accuracy wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError, format_list
from osrbench.evaluation.alignment import AlignedOutputs
from osrbench.evaluation.consistency import check_column_order, check_logits_not_sorted
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.evaluation.outputs import Outputs, OutputsSlice
from osrbench.evaluation.rule_selection import AvailableInputs
from osrbench.scores import LinearHead, ScoreInputs, TrainingStatistics
from osrbench.scores.backend import NUMPY_BACKEND, ArrayBackend
from osrbench.scores.base import FIT_INPUT_NAMES
from osrbench.scores.linear_head import HeadLogits
from osrbench.splits.label_space import LabelSpace
from osrbench.utils.arrays import Array

HEAD_CHECK_ROWS = 256
ORDER_CHECK_ROWS = 20_000
HEAD_TOLERANCE = 0.1  # Relative to the logits' standard deviation, and far above bfloat16's rounding error.


@dataclass(frozen=True, eq=False)
class TrainingOutputs:
    """Everything of one model that a detector may be fitted on.

    Attributes:
        subsets: The outputs for any of "labelled", "val" and "unlabelled".
        labels: The labelled samples' logit columns.
        head: The model's last linear layer.
        groups: The labelled samples' groups, which cross-fitting keeps together.
        backend: Where the rules' matrix products run.
        is_borrowed: Whether the caller may modify the matrices after fitting.
    """

    subsets: Mapping[str, OutputsSlice]
    labels: Array | None
    head: LinearHead | None
    groups: Array | None = None
    backend: ArrayBackend = NUMPY_BACKEND
    is_borrowed: bool = False

    @property
    def has_probe(self) -> bool:
        """Whether the head is a probe that `refit_probe` can fit again."""
        return "labelled" in self.subsets and self.subsets["labelled"].outputs.fit_probe is not None

    def refit_probe(self, is_fitted: Array) -> "TrainingOutputs":
        """Return the labelled outputs with a probe that is fitted on a mask of them, or else these outputs."""
        labelled = self.subsets["labelled"]
        if labelled.outputs.fit_probe is None or self.labels is None:
            return self
        features = labelled.get_matrix("features")
        head = labelled.outputs.fit_probe(features[is_fitted], self.labels[is_fitted])
        matrices = {"features": features, "logits": HeadLogits(features, head, self.backend)}
        outputs = replace(Outputs.from_columns({"features": features}), matrices=matrices)
        return replace(self, subsets={"labelled": OutputsSlice.from_all_rows(outputs)}, head=head)

    @cached_property
    def statistics(self) -> TrainingStatistics:
        """The statistics of all labelled samples."""
        return self.compute_statistics(slice(None))

    def compute_statistics(self, selection: Array | slice) -> TrainingStatistics:
        """Compute the statistics of some of the labelled samples."""
        if "labelled" not in self.subsets:
            return TrainingStatistics({}, None, self.head, backend=self.backend)
        outputs, indices = self.subsets["labelled"]
        order = np.argsort(indices[selection])  # In the file's order, a complete matrix needs no copy.
        selected = OutputsSlice(outputs, indices[selection][order])
        labels = None if self.labels is None else self.labels[selection][order]
        stored_keys = [key for key, matrix in outputs.matrices.items() if not isinstance(matrix, HeadLogits)]
        matrices = {key: selected.get_matrix(key) for key in stored_keys}
        is_borrowed = self.is_borrowed and isinstance(selection, slice)
        return TrainingStatistics(matrices, labels, self.head, backend=self.backend, is_borrowed=is_borrowed)


class EnsembleMember(NamedTuple):
    """One model's outputs for the evaluated samples and for training samples. A single model is an ensemble of one."""

    evaluated: OutputsSlice
    training: TrainingOutputs


def create_member(
    aligned: AlignedOutputs,
    label_space: LabelSpace,
    ground_truth: GroundTruth | None,
    backend: ArrayBackend = NUMPY_BACKEND,
) -> EnsembleMember:
    """Reduce a model's logits and head to the label space's columns. The head supplies missing logits.

    Raises:
        DataFormatError: If the logits do not fit the label space, or their order is implausible and was not stated.
    """
    slices = [aligned.evaluated, *aligned.training.subsets.values()]
    tables = list(dict.fromkeys(outputs_slice.outputs for outputs_slice in slices))
    head = next((table.head for table in reversed(tables) if table.head), None)
    logit_classes = next((table.logit_classes for table in tables if table.logit_classes), None)
    reordered = {
        table: _align_logits(
            replace(table, logit_classes=table.logit_classes or logit_classes, head=head), label_space, backend
        )
        for table in tables
    }
    _check_same_model(list(reordered.values()))

    def get_reordered(outputs_slice: OutputsSlice) -> OutputsSlice:
        return OutputsSlice(reordered[outputs_slice.outputs], outputs_slice.indices)

    class_ids = aligned.training.class_ids
    training = TrainingOutputs(
        subsets={name: get_reordered(outputs_slice) for name, outputs_slice in aligned.training.subsets.items()},
        labels=None if class_ids is None else label_space.get_columns(class_ids),
        head=next((table.head for table in reordered.values() if "features" in table.matrices), None),
        groups=aligned.training.groups,
        backend=backend,
    )
    evaluated = get_reordered(aligned.evaluated)
    is_order_stated = logit_classes is not None and not label_space.match_labels(logit_classes).is_ambiguous
    is_order_known = is_order_stated or evaluated.outputs.is_in_split_order
    if ground_truth is not None and "logits" in evaluated.outputs.matrices and not is_order_known:
        _check_logit_order(evaluated, label_space, ground_truth)
    return EnsembleMember(evaluated, training)


def get_available_inputs(members: Sequence[EnsembleMember]) -> AvailableInputs:
    """Return the inputs that all members have."""
    tables = [member.evaluated.outputs for member in members]
    matrices = set.intersection(*(set(table.matrices) for table in tables))
    if "logits" in matrices and len(tables) > 1:
        if len({table.matrices["logits"].shape[1] for table in tables}) > 1:
            raise DataFormatError("The members have different numbers of logits; give models of the same classes.")
        matrices.add("member_logits")
    score_columns = [name for name in tables[0].scores if all(name in table.scores for table in tables)]
    fit_inputs = [
        name for name in FIT_INPUT_NAMES if all(member.training.statistics.has_input(name) for member in members)
    ]
    all_slices = [*(member.evaluated for member in members)]
    all_slices += [outputs_slice for member in members for outputs_slice in member.training.subsets.values()]
    has_raw_logits = all(outputs.has_raw_logits for outputs, _ in all_slices)
    if tables[0].has_model_scores:
        return AvailableInputs((), matrices, fit_inputs, has_raw_logits, has_model=True)
    return AvailableInputs(score_columns, matrices, fit_inputs, has_raw_logits)


def _check_logit_order(evaluated: OutputsSlice, label_space: LabelSpace, ground_truth: GroundTruth) -> None:
    check_logits_not_sorted(evaluated.outputs)
    if not ground_truth.has_labels or not ground_truth.is_known.any():
        return
    known_indices = np.flatnonzero(ground_truth.is_known)
    if len(known_indices) > ORDER_CHECK_ROWS:
        known_indices = np.random.default_rng(0).choice(known_indices, ORDER_CHECK_ROWS, replace=False)
    predicted_columns = evaluated.take(known_indices).get_matrix("logits").argmax(axis=1)
    true_columns = label_space.get_columns(ground_truth.class_ids[known_indices])
    check_column_order(evaluated.outputs.name, predicted_columns, true_columns, label_space.column_labels)


def _align_logits(outputs: Outputs, label_space: LabelSpace, backend: ArrayBackend) -> Outputs:
    matrices = dict(outputs.matrices)
    head = outputs.head
    if head and "features" in matrices:
        if "logits" in matrices:
            _check_head_matches_logits(outputs, head)
        if "logits" not in matrices or not outputs.has_raw_logits:
            matrices["logits"] = HeadLogits(matrices["features"], head, backend)
            outputs = replace(outputs, has_raw_logits=True)
    if "logits" in matrices and label_space.column_labels:
        columns = _select_logit_columns(outputs, matrices["logits"].shape[1], label_space)
        if columns is not None and not np.array_equal(columns, np.arange(matrices["logits"].shape[1])):
            head = LinearHead(head.weight[columns], head.bias[columns]) if head else None
            if head and isinstance(matrices["logits"], HeadLogits):
                matrices["logits"] = HeadLogits(matrices["features"], head, backend)
            else:
                matrices["logits"] = matrices["logits"][:, columns]
    return replace(outputs, matrices=matrices, head=head)


def _select_logit_columns(outputs: Outputs, logit_count: int, label_space: LabelSpace) -> Array | None:
    """Return the logit column of each known class, or None if the logits are in that order already."""
    expected = pd.Index(label_space.column_labels)
    if outputs.logit_classes is None:
        if logit_count == len(expected):
            return None
        hints = {len(expected) + 1: "one may stand for unknown"}
        for rank, taxa in label_space.taxa.items():
            hints[len(taxa.names)] = f"for a model of that rank, give `rank={rank}`"
        hint = hints.get(logit_count, f"they are {format_list(expected)}")
        noun = "taxa" if label_space.rank else "classes"
        raise DataFormatError(
            f"{outputs.name} has {logit_count:,} logits for {len(expected):,} known {noun} ({hint}); "
            "keep those of the known classes, or name each column's class with `logit_classes`."
        )
    listed = pd.Index(outputs.logit_classes)
    if len(listed) != logit_count or not listed.is_unique:
        raise DataFormatError(f"{outputs.name} has {logit_count:,} logits, so list exactly that many distinct classes.")
    label_columns = label_space.match_labels(outputs.logit_classes).columns
    matched_columns = label_columns[label_columns >= 0]
    missing = expected.delete(matched_columns.tolist())
    if len(missing) or len(matched_columns) > len(expected):
        raise DataFormatError(
            f"The logits of {outputs.name} stand for the classes {format_list(listed)}, and need each known class "
            f"once{f' (missing: {format_list(missing)})' if len(missing) else ''}; name all by class id or all by "
            "class name, or number the columns from logit_0."
        )
    return np.asarray(np.flatnonzero(label_columns >= 0)[matched_columns.argsort()])


def _check_head_matches_logits(outputs: Outputs, head: LinearHead) -> None:
    rows = slice(None, None, max(1, len(outputs.rows) // HEAD_CHECK_ROWS))
    logits = outputs.matrices["logits"][rows]
    head_logits = head(outputs.matrices["features"][rows].astype(float))
    if not outputs.has_raw_logits:
        logits, head_logits = (ScoreInputs(raw_logits=values).probabilities for values in (logits, head_logits))
    if logits.shape != head_logits.shape or np.abs(logits - head_logits).mean() > HEAD_TOLERANCE * logits.std():
        raise DataFormatError(
            f"The head's weight and bias do not map the features of {outputs.name} to its logits; "
            "give the model's last linear layer, and the features that enter it."
        )


def _check_same_model(tables: Sequence[Outputs]) -> None:
    first, last = tables[0], tables[-1]
    for key in first.matrices.keys() & last.matrices.keys():
        first_size, last_size = first.matrices[key].shape[1], last.matrices[key].shape[1]
        if first_size != last_size:
            raise DataFormatError(
                f"{first.name} and {last.name} have {first_size:,} and {last_size:,} {key} for each sample; "
                "use one model for both."
            )
