"""Joining one model's outputs to a split, by sample id."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.data import SOURCES
from osrbench.errors import DataFormatError, format_count, format_list
from osrbench.evaluation.ground_truth import NO_CLASS, GroundTruth, get_ground_truth
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.evaluation.outputs import ANY_TRAINING, ModelOutputs, Outputs, OutputsSlice, get_indices
from osrbench.splits import Split
from osrbench.splits.inferred_samples import infer_training_samples
from osrbench.utils.arrays import Array


class AlignedTrainingOutputs(NamedTuple):
    """One model's outputs for training samples.

    Attributes:
        subsets: Any of "labelled", "val" (its known classes) and "unlabelled" (if complete), each in order of id.
        class_ids: The labelled samples' classes, if they are known.
        groups: The labelled samples' groups, if the split has any.
    """

    subsets: Mapping[str, OutputsSlice]
    class_ids: Array | None = None
    groups: Array | None = None


class AlignedOutputs(NamedTuple):
    """One model's outputs for the evaluated samples, in the ground truth's order, and for training samples."""

    evaluated: OutputsSlice
    training: AlignedTrainingOutputs
    notes: Sequence[Note] = ()


class SubsetMismatchError(DataFormatError):
    """The split does not have some training samples in the subset that the outputs state.

    Attributes:
        sample_ids: The ids of all rows that claim to be labelled.
    """

    def __init__(self, message: str, sample_ids: Collection[str] = ()) -> None:
        super().__init__(message)
        self.sample_ids = sample_ids


def normalize_sample_ids(model: ModelOutputs, split: Split) -> ModelOutputs:
    """Convert the ids in each table to the form that `split` uses."""
    tables = []
    for table in model.get_tables():
        table = table.with_file_names_as_ids()
        if not table.has_ids:
            raise DataFormatError(f"{table.name} has no id column, and rows are never matched by position; add one.")
        tables.append(replace(table, rows=table.rows.assign(id=SOURCES[split.source].normalize_ids(table.rows["id"]))))
    return ModelOutputs(*tables)


def align_outputs(
    model: ModelOutputs, split: Split, ground_truth: GroundTruth, evaluated_subset: str
) -> AlignedOutputs:
    """Join a model's outputs to a split that lists its samples.

    Raises:
        DataFormatError: If a sample is missing or unknown, or an evaluated sample is among those to fit on.
    """
    outputs, fit_outputs = model
    check_has_subset(outputs, evaluated_subset)
    evaluated, omitted_count = _select_complete_subset(outputs, split, evaluated_subset, ground_truth.ids)
    if (outputs.rows["subset"] == "unlabelled").any():
        _select_complete_subset(outputs, split, "unlabelled", get_ground_truth(split, "unlabelled").ids)

    training_rows = outputs.rows[~outputs.rows["subset"].isin([evaluated_subset, "test"])]
    training = align_training_outputs(outputs, training_rows, split, evaluated_subset)
    if fit_outputs is not None:
        fit_training = align_training_outputs(fit_outputs, fit_outputs.rows, split, evaluated_subset)
        if "labelled" not in fit_training.subsets:
            raise DataFormatError(f"{fit_outputs.name} has no labelled samples; give the outputs for the training set.")
        subsets = {**fit_training.subsets, **training.subsets, "labelled": fit_training.subsets["labelled"]}
        training = fit_training._replace(subsets=subsets)

    notes = []
    if omitted_count:
        message = f"Ignored {format_count(omitted_count, 'row')} of classes that the split omits."
        notes.append(Note(NoteCode.IGNORED_INPUT, message))
    return AlignedOutputs(evaluated, training, notes)


def align_training_outputs(
    outputs: Outputs, rows: pd.DataFrame, split: Split, evaluated_subset: str
) -> AlignedTrainingOutputs:
    """Assign `rows` of `outputs` to the subsets that the split has them in. No hidden label is read."""
    if rows.empty:
        return AlignedTrainingOutputs({})
    assert split.samples is not None
    is_held_out = split.samples["subset"].isin([evaluated_subset, "test"])
    check_no_test_leakage(outputs, rows, split.samples["id"][is_held_out])
    if is_held_out.all():
        samples = infer_training_samples(split, rows.assign(subset=rows["subset"].replace(ANY_TRAINING, "labelled")))
    else:
        samples = split.samples[~is_held_out]
    _check_ids_listed(outputs, rows["id"], samples["id"], "training")

    slices = {}
    labelled = samples[:0]
    is_placed = np.zeros(len(rows), bool)
    for subset, subset_samples in samples.sort_values("id").groupby("subset"):
        is_in_subset = get_indices(rows["id"], subset_samples["id"]) >= 0
        is_placed |= is_in_subset & (rows["subset"] == subset).to_numpy()
        if subset == "val":
            subset_samples = subset_samples[~subset_samples["class_id"].isin(split.class_ids("unknown"))]
        indices = get_indices(subset_samples["id"], rows["id"])
        is_present = indices >= 0
        if subset == "unlabelled" and not is_present.all():
            continue
        is_placed |= is_in_subset & (rows["subset"] == ANY_TRAINING).to_numpy()
        if is_present.any():
            slices[str(subset)] = OutputsSlice(outputs, rows.index.to_numpy()[indices[is_present]])
        if subset == "labelled":
            labelled = subset_samples[is_present]
    if not is_placed.all():
        raise _make_subset_error(outputs, rows, is_placed)

    class_ids = labelled["class_id"].to_numpy()
    has_labels = len(class_ids) and not (class_ids == NO_CLASS).any()
    groups = labelled["group"].to_numpy() if "group" in labelled else None
    return AlignedTrainingOutputs(slices, class_ids if has_labels else None, groups)


def check_has_subset(outputs: Outputs, subset: str) -> None:
    """Check that some row of `outputs` is in `subset`."""
    if not (outputs.rows["subset"] == subset).any():
        raise DataFormatError(
            f"{outputs.name} has no {subset} rows, only {format_list(outputs.rows['subset'].unique())} ones; "
            f"write {subset} as the subset of the rows to evaluate."
        )


def check_no_test_leakage(outputs: Outputs, fit_rows: pd.DataFrame, held_out_ids: "pd.Series[str]") -> None:
    """Check that no row to be fitted on is marked as test, or has one of `held_out_ids`."""
    is_leaked = (fit_rows["subset"] == "test").to_numpy() | (get_indices(fit_rows["id"], held_out_ids) >= 0)
    if is_leaked.any():
        example = outputs.describe_row(fit_rows.index[is_leaked][0])
        raise DataFormatError(
            f"{outputs.name} has {format_count(is_leaked.sum(), 'test sample')} (first: {example}) among its training "
            "samples, and nothing may be fitted on those; remove them, or give each sample a distinct id."
        )


def _make_subset_error(outputs: Outputs, rows: pd.DataFrame, is_placed: Array) -> SubsetMismatchError:
    example = rows[~is_placed].iloc[0]
    subset = "labelled" if example["subset"] == ANY_TRAINING else example["subset"]
    return SubsetMismatchError(
        f"{outputs.name} has {format_count((~is_placed).sum(), 'row')} (first: {example['id']}) that the split does "
        f"not have in its {subset} subset; check the split, the `seed` and the subset column.",
        rows["id"][rows["subset"].isin(["labelled", ANY_TRAINING])].tolist(),
    )


def _select_complete_subset(
    outputs: Outputs, split: Split, subset: str, required_ids: "pd.Series[str]"
) -> tuple[OutputsSlice, int]:
    """Return the row of each required id, and the number of further rows, which must be of omitted classes."""
    subset_rows = np.flatnonzero(outputs.rows["subset"] == subset)
    subset_ids = outputs.rows["id"].iloc[subset_rows]
    if len(subset_ids) == len(required_ids) and (subset_ids.array == required_ids.array).all():
        return OutputsSlice(outputs, subset_rows), 0
    indices = get_indices(required_ids, subset_ids)
    extra_ids = subset_ids.drop(subset_ids.index[indices[indices >= 0]])
    _check_ids_listed(outputs, extra_ids, split.subset(subset)["id"], subset)
    missing_ids = required_ids[indices < 0]
    if len(missing_ids):
        raise DataFormatError(
            f"{outputs.name} has no row for {len(missing_ids):,} of the split's {len(required_ids):,} {subset} "
            f"samples (first: {missing_ids.iloc[0]})."
        )
    return OutputsSlice(outputs, subset_rows[indices]), len(extra_ids)


def _check_ids_listed(
    outputs: Outputs, sample_ids: "pd.Series[str]", listed_ids: "pd.Series[str]", subset: str
) -> None:
    if sample_ids.empty:
        return
    unknown_ids = sample_ids[get_indices(sample_ids, listed_ids) < 0]
    if len(unknown_ids):
        example = f", whose ids look like {listed_ids.iloc[0]}" if len(listed_ids) else ""
        raise DataFormatError(
            f"{outputs.name} has {format_count(len(unknown_ids), 'id')} (first: {unknown_ids.iloc[0]}) not among "
            f"the split's {subset} samples{example}; check the split, the ids and the subset column."
        )
