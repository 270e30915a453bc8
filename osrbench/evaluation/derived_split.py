"""Deriving a split from the `known` and `label` columns, for outputs that come without one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError
from osrbench.evaluation.alignment import AlignedOutputs, align_outputs, check_has_subset
from osrbench.evaluation.consistency import check_fit_classes
from osrbench.evaluation.ground_truth import NO_CLASS, UNLABELLED_CLASS_NAME, GroundTruth
from osrbench.evaluation.outputs import ANY_TRAINING, ModelOutputs, Outputs, OutputsSlice, get_indices
from osrbench.splits import Split
from osrbench.splits.label_space import LabelSpace
from osrbench.tasks import OSSL
from osrbench.utils.arrays import Array
from osrbench.utils.table_reader import mask_missing_values
from osrbench.utils.text import normalize_name

COPY_CHECK_ROWS = 200
MIN_COPY_CHECK_ROWS = 10
MAX_COPIED_FRACTION = 0.9
TRAINING_ID_PREFIX = "training:"
POSSIBLE_CLASS_NAMES = ("na", "none", "null")  # Markers of a missing value, unless a known sample has them.

# Any unlabelled rows may be of known and unknown classes, as in this task.
DERIVED_SPLIT_TASK = OSSL


def align_without_split(models: Sequence[ModelOutputs]) -> tuple[GroundTruth, LabelSpace, list[AlignedOutputs]]:
    """Take the ground truth from the first model's outputs, and align every model to a split derived from it."""
    reference = models[0].outputs
    if "known" not in reference.rows:
        raise DataFormatError(
            f"{reference.name} does not say which samples are known; add a known column, or give `protocol` or `split`."
        )
    for model in models:
        check_has_subset(model.outputs, "test")
    spellings = _get_canonical_spellings(models[0])
    models = [
        _add_missing_ids(ModelOutputs(*(normalize_labels(table, spellings) for table in model.get_tables())))
        for model in models
    ]
    class_labels = _infer_class_labels(models[0])
    ground_truth = infer_ground_truth(models[0].outputs, class_labels)
    aligned_models = []
    for model in models:
        if model is not models[0]:
            _check_same_test_samples(model.outputs, models[0].outputs)
        aligned = align_outputs(model, _derive_split(model, ground_truth, class_labels), ground_truth, "test")
        if "labelled" in aligned.training.subsets:
            _check_not_test_copy(aligned.training.subsets["labelled"], aligned.evaluated)
        if aligned.training.class_ids is not None and ground_truth.has_labels:
            tested_ids = np.unique(ground_truth.class_ids[ground_truth.is_known]).tolist()
            names = {class_id: class_labels[class_id] for class_id in tested_ids}
            check_fit_classes(aligned.training.subsets["labelled"].outputs, aligned.training.class_ids, names)
        aligned_models.append(aligned)
    return ground_truth, LabelSpace(class_labels, np.arange(len(class_labels))), aligned_models


def normalize_labels(outputs: Outputs, spellings: Mapping[str, str]) -> Outputs:
    """Give each label the spelling that is listed for its normalized name, and mask those that stand for none."""
    rows = outputs.rows.assign(subset=outputs.rows["subset"].replace(ANY_TRAINING, "labelled"))
    if "label" in rows:
        codes, names = pd.factorize(rows["label"])
        labels = pd.Series([spellings.get(normalize_name(name), name) for name in names], dtype="string[pyarrow]")
        is_known_label = np.isin(np.arange(len(names)), codes[_get_known_mask(rows)])
        is_class = is_known_label & labels.str.lower().isin(POSSIBLE_CLASS_NAMES)
        labels = labels.where(is_class, mask_missing_values(labels)).mask(~is_known_label & (labels == str(NO_CLASS)))
        rows["label"] = labels.array.take(codes, allow_fill=True)
    return replace(outputs, rows=rows)


def infer_ground_truth(outputs: Outputs, class_labels: Sequence[str]) -> GroundTruth:
    """Build the ground truth of the test rows, in the file's order."""
    test_rows = _get_subset_rows(outputs, "test")
    outputs.check_no_missing(test_rows["known"])
    is_known = test_rows["known"].to_numpy(bool)
    samples = pd.DataFrame({"id": test_rows["id"].reset_index(drop=True), "hop": np.where(is_known, 0, 1)})
    if "label" not in test_rows:
        return GroundTruth(samples, has_labels=False)
    outputs.check_no_missing(test_rows["label"] if "cluster" in test_rows else test_rows["label"][is_known])
    # An unknown sample's label only distinguishes the unknown classes, even if a known class has the same one.
    codes, names = pd.factorize(test_rows["label"].fillna(UNLABELLED_CLASS_NAME), sort=True)
    samples["class_id"] = np.where(
        is_known, pd.Index(class_labels).get_indexer(names)[codes], len(class_labels) + codes
    )
    samples["name"] = pd.Categorical.from_codes(codes, names)
    return GroundTruth(samples)


def _derive_split(model: ModelOutputs, ground_truth: GroundTruth, class_labels: Sequence[str]) -> Split:
    """Build a split of the shared test samples and this model's training samples.

    It lists one unknown class. The unknown test samples' own classes are in the ground truth only.
    """
    unknown_id = len(class_labels)
    test_samples = pd.DataFrame({"id": ground_truth.ids, "subset": "test", "class_id": NO_CLASS})
    tables = [_get_training_samples(table, class_labels, unknown_id) for table in reversed(model.get_tables())]
    training_samples = pd.concat(tables).drop_duplicates(["id", "subset"])
    classes = pd.DataFrame(
        {
            "id": [NO_CLASS, *range(unknown_id), unknown_id],  # NO_CLASS holds the samples that have no label.
            "role": [*["known"] * (unknown_id + 1), "unknown"],
            "hop": [*[0] * (unknown_id + 1), 1],
        }
    )
    return Split(DERIVED_SPLIT_TASK.name, "", classes, pd.concat([test_samples, training_samples], ignore_index=True))


def _get_training_samples(outputs: Outputs, class_labels: Sequence[str], unknown_id: int) -> pd.DataFrame:
    rows = outputs.rows[outputs.rows["subset"] != "test"]
    is_labelled = (rows["subset"] == "labelled").to_numpy()
    class_ids = np.full(len(rows), NO_CLASS)
    if "known" in rows:
        is_unknown = ~rows["known"].fillna(True).to_numpy(bool)
        if (is_unknown & is_labelled).any():
            raise DataFormatError(f"{outputs.name} has unknown samples among those to fit on; keep the known ones.")
        class_ids[is_unknown] = unknown_id
    if "label" in rows:
        labels = rows["label"][is_labelled]
        outputs.check_no_missing(labels)
        class_ids[is_labelled] = pd.Index(class_labels).get_indexer(pd.Index(labels))
        if (class_ids[is_labelled] < 0).any():
            raise DataFormatError(f"{outputs.name} has labels that the first member lacks; give all members the same.")
    return rows[["id", "subset"]].assign(class_id=class_ids)


def _get_known_mask(rows: pd.DataFrame) -> Array:
    """Return a mask of the rows that are marked as known or, without a mark, are labelled."""
    is_labelled = rows["subset"].isin(["labelled", ANY_TRAINING])
    return np.asarray(rows["known"].fillna(is_labelled) if "known" in rows else is_labelled, bool)


def _get_canonical_spellings(model: ModelOutputs) -> dict[str, str]:
    """Return each normalized label's most frequent spelling, unless the model has a logit for each spelling."""
    outputs = model.outputs
    if "label" not in outputs.rows:
        return {}
    known_labels = outputs.rows["label"][_get_known_mask(outputs.rows)].dropna().unique().tolist()
    keys = pd.Index([normalize_name(label) for label in known_labels])
    if not keys.is_unique:
        if "logits" in outputs.matrices:
            if outputs.matrices["logits"].shape[1] == len(known_labels):
                return {}
        elif {"prediction", "cluster"} & set(outputs.rows) or "features" in outputs.matrices:
            variants = pd.Index(known_labels)[keys == keys[keys.duplicated()][0]]
            raise DataFormatError(
                f"{outputs.name} has the labels {' and '.join(map(repr, variants))}, which may be one class or "
                "several; spell each class in one way, and give different classes names that differ by more than case."
            )
    labels_by_frequency = outputs.rows["label"].value_counts(sort=True).index.tolist()
    return {normalize_name(label): label for label in reversed(labels_by_frequency)}


def _add_missing_ids(model: ModelOutputs) -> ModelOutputs:
    """Number the test rows that have no id, and give training rows ids that cannot collide with those numbers."""
    tables = []
    for table_index, table in enumerate(model.get_tables()):
        if table.has_ids and model.outputs.has_ids:
            tables.append(table)
            continue
        is_test = (table.rows["subset"] == "test").to_numpy()
        sample_ids = pd.Series(np.cumsum(is_test) - 1, dtype="int64[pyarrow]").astype("string[pyarrow]")
        if not is_test.all():
            training_rows = table.rows[~is_test]
            row_numbers = training_rows.groupby("subset").cumcount().map("{:010d}".format)
            suffixes = (
                training_rows["id"] if table.has_ids else f"{table_index}/" + training_rows["subset"] + row_numbers
            )
            sample_ids[~is_test] = TRAINING_ID_PREFIX + suffixes
        tables.append(replace(table, rows=table.rows.assign(id=sample_ids), has_ids=False))
    return ModelOutputs(*tables)


def _infer_class_labels(model: ModelOutputs) -> list[str]:
    """Order the known classes: as listed for the logits, as column numbers, or sorted."""
    outputs = model.outputs
    test_rows = _get_subset_rows(outputs, "test")
    known_rows = [test_rows[test_rows["known"].fillna(False)], _get_subset_rows(model.get_tables()[-1], "labelled")]
    labels = sorted({label for rows in known_rows if "label" in rows for label in rows["label"].dropna().unique()})
    if not any("label" in rows for rows in known_rows):
        return []
    if outputs.logit_classes is not None:
        columns = LabelSpace(outputs.logit_classes, np.arange(len(outputs.logit_classes))).match_labels(labels).columns
        if (columns >= 0).all():
            spellings = dict(zip(columns.tolist(), labels, strict=True))
            return [spellings.get(column, name) for column, name in enumerate(outputs.logit_classes)]
    if not all(label.removeprefix("-").isdecimal() for label in labels):
        return labels
    logit_count = outputs.matrices["logits"].shape[1] if "logits" in outputs.matrices else 0
    column_numbers = [str(column) for column in range(logit_count)]
    numbers = sorted(labels, key=int)
    # Labels without gaps that leave the first or the last columns unused may count from 1, or omit an unknown class.
    has_gaps = numbers not in (column_numbers[: len(numbers)], column_numbers[1 : len(numbers) + 1])
    return column_numbers if has_gaps and set(labels) <= set(column_numbers) else numbers


def _get_subset_rows(outputs: Outputs, subset: str) -> pd.DataFrame:
    return outputs.rows[outputs.rows["subset"] == subset]


def _check_same_test_samples(outputs: Outputs, reference: Outputs) -> None:
    test_rows, reference_rows = _get_subset_rows(outputs, "test"), _get_subset_rows(reference, "test")
    indices = get_indices(reference_rows["id"], test_rows["id"])
    is_same = len(test_rows) == len(reference_rows) and bool((indices >= 0).all())
    for column in ("known", "label", "file_name"):
        if is_same and column in test_rows and column in reference_rows:
            is_same = not (test_rows[column].array[indices] != reference_rows[column].array).fillna(False).any()
    if not is_same:
        raise DataFormatError(
            f"{outputs.name} has other test samples than the first outputs, or another order; give all members "
            "the same, with ids."
        )


def _check_not_test_copy(labelled: OutputsSlice, test: OutputsSlice) -> None:
    """Detect test outputs that were given as fit outputs under other ids."""
    for key in labelled.outputs.matrices.keys() & test.outputs.matrices.keys():
        fit_matrix = labelled.outputs.matrices[key]
        test_sample = test.outputs.matrices[key][test.indices[:: max(1, len(test.indices) // COPY_CHECK_ROWS)]]
        if len(test_sample) < MIN_COPY_CHECK_ROWS:
            continue
        # A row's maximum rules out nearly all other rows. One column would not, because half of a ReLU's values are 0.
        candidate_indices = labelled.indices[np.isin(fit_matrix.max(axis=1)[labelled.indices], test_sample.max(axis=1))]
        test_rows = {row.tobytes() for row in test_sample}
        candidates = (fit_matrix[index].astype(test_sample.dtype).tobytes() for index in candidate_indices)
        if len(test_rows.intersection(candidates)) > MAX_COPIED_FRACTION * len(test_rows):
            raise DataFormatError(
                f"{labelled.outputs.name} holds the test samples' own {key}; fit on training outputs only."
            )
