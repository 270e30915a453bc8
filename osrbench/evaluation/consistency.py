"""Checking outputs against the evidence that they carry themselves, where a mistake would give plausible numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError, format_count, format_list
from osrbench.evaluation.outputs import Outputs, OutputsSlice
from osrbench.metrics.clustering import MAX_MATCHING_CELLS
from osrbench.splits import Split
from osrbench.utils.arrays import Array
from osrbench.utils.table_reader import mask_missing_values
from osrbench.utils.text import normalize_name

MIN_SORTED_COLUMNS = 3  # With two, a model that always predicts the first class looks the same.
MIN_SORTED_ROWS = 5
MIN_ACCURACY_GAIN = 0.1
MIN_GAIN_STANDARD_ERRORS = 3


def check_truth_columns(
    outputs_slice: OutputsSlice, class_ids: Array, split: Split, *, may_be_coarse: bool = False
) -> None:
    """Check the `known` and `label` columns against the split's `class_ids` for the same rows.

    Labels may use any encoding, such as ids, names or column numbers, as long as each known class has one of its own.
    With `may_be_coarse`, classes may share a label.
    """
    outputs = outputs_slice.outputs
    is_known = np.isin(class_ids, split.class_ids("known"))
    conflicts = {}
    if "known" in outputs.rows:
        conflicts["known"] = (outputs_slice.get_column("known") != is_known).fillna(False).to_numpy(bool)
    if "label" in outputs.rows:
        labels = outputs_slice.get_column("label")
        is_checked = is_known & mask_missing_values(labels).notna().to_numpy()
        conflicts["label"] = np.zeros(len(labels), bool)
        if is_checked.any():
            conflicts["label"][is_checked] = _find_label_conflicts(
                labels[is_checked], class_ids[is_checked], split, may_be_coarse
            )
    for column, is_conflict in conflicts.items():
        if is_conflict.any():
            example = outputs.describe_row(outputs_slice.indices[is_conflict.argmax()])
            hint = "; if it holds predictions, name it prediction" if column == "label" else ""
            raise DataFormatError(
                f"The {column} column of {outputs.name} contradicts the split for "
                f"{format_count(is_conflict.sum(), 'sample')} (first: {example}); check that it is the right split, "
                f"and that the ids are in the rows' order{hint}."
            )


def check_fit_classes(outputs: Outputs, fitted_ids: Array, expected_names: Mapping[Any, str]) -> None:
    """Check that `fitted_ids`, the classes of the samples to fit on, include every key of `expected_names`."""
    missing_ids = np.setdiff1d(list(expected_names), fitted_ids).tolist()
    if missing_ids:
        names = format_list((expected_names[class_id] for class_id in missing_ids), 5)
        raise DataFormatError(
            f"{outputs.name} has no labelled sample for {len(missing_ids):,} of the {len(expected_names):,} known "
            f"classes ({names}), which fitted rules would reject as unknown; give samples of every known class."
        )


def check_logits_not_sorted(outputs: Outputs) -> None:
    """Check that the logits are not each row's largest values in descending order."""
    logits = outputs.matrices["logits"]
    if logits.shape[1] < MIN_SORTED_COLUMNS or len(logits) < MIN_SORTED_ROWS:
        return
    for row_count in (MIN_SORTED_ROWS, len(logits)):
        rows = logits[:row_count]
        if not (rows[:, :-1] >= rows[:, 1:]).all():
            return
    if (rows[:, 1] > rows[:, -1]).any():
        raise DataFormatError(
            f"Every row of {outputs.name} is sorted in descending order, so it holds top-k values and its columns are "
            "not classes; write one column for each class."
        )


def check_column_order(table_name: str, predicted_columns: Array, true_columns: Array, labels: Sequence[str]) -> None:
    """Check that no other assignment of columns to classes, which are called `labels`, is far more accurate.

    The assignment is fitted on half of each class's samples and tested on the others, so chance cannot favor it.
    """
    column_count = len(labels)
    if np.mean(predicted_columns == true_columns) > 1 - MIN_ACCURACY_GAIN or column_count**2 > MAX_MATCHING_CELLS:
        return
    order = np.argsort(true_columns, kind="stable")
    fitted, tested = order[::2], order[1::2]
    if not len(tested):
        return
    weights = 1 / np.bincount(true_columns)[true_columns]  # A large class must not attract a poor model's columns.
    cells, cell_indices = np.unique(
        predicted_columns[fitted] * column_count + true_columns[fitted], return_inverse=True
    )
    cell_weights = np.bincount(cell_indices, weights[fitted])
    rows, columns = np.divmod(cells, column_count)
    row_maxima = np.zeros(column_count)
    np.maximum.at(row_maxima, rows, cell_weights)
    if row_maxima.sum() - cell_weights[rows == columns].sum() < MIN_ACCURACY_GAIN / 2 * cell_weights.sum():
        return  # This bounds the gain of any assignment, and is much faster than finding the best.

    from scipy.optimize import linear_sum_assignment

    contingency = np.eye(column_count) * 1e-9  # Ties keep the given order.
    contingency[rows, columns] += cell_weights
    matched_classes = linear_sum_assignment(contingency, maximize=True)[1]
    is_correct = (predicted_columns == true_columns)[tested]
    is_matched = (matched_classes[predicted_columns] == true_columns)[tested]
    tested_weights = weights[tested] / weights[tested].sum()
    gains = tested_weights * (is_matched.astype(float) - is_correct)
    if gains.sum() > max(MIN_ACCURACY_GAIN, MIN_GAIN_STANDARD_ERRORS * np.linalg.norm(gains)):
        raise DataFormatError(
            f"The classes of {table_name} seem to be in another order: accuracy is {tested_weights @ is_correct:.0%} "
            f"as given, and {tested_weights @ is_matched:.0%} if they are "
            f"{format_list(labels[index] for index in matched_classes.tolist())}; name each logit column's class with "
            "`logit_classes`, even if the order is right."
        )


def _find_label_conflicts(labels: "pd.Series[str]", class_ids: Array, split: Split, may_be_coarse: bool) -> Array:
    codes, spellings = pd.factorize(labels)
    names = [normalize_name(spelling) for spelling in spellings]
    id_by_name = {normalize_name(name): class_id for class_id, name in split.get_class_names().items()}
    are_class_names = all(name in id_by_name and not name.isdecimal() for name in names)
    if are_class_names and len(id_by_name) == len(split.classes):
        return np.asarray(np.array([id_by_name[name] for name in names])[codes] != class_ids)

    pairs = pd.DataFrame({"class_id": class_ids, "label": pd.factorize(pd.Index(names))[0][codes]})
    usual_pairs = pairs.value_counts().index.to_frame(index=False).drop_duplicates("class_id")
    if not may_be_coarse:
        usual_pairs = usual_pairs.drop_duplicates("label")
    return np.asarray(pairs["class_id"].map(usual_pairs.set_index("class_id")["label"]) != pairs["label"])
