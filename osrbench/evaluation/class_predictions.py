"""Reading predicted classes and clusters from one model's outputs, or an ensemble's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError, format_list
from osrbench.evaluation.consistency import check_column_order
from osrbench.evaluation.ground_truth import NO_CLASS, GroundTruth
from osrbench.evaluation.outputs import OutputsSlice
from osrbench.scores import ScoreInputs
from osrbench.scores.chunks import map_chunks
from osrbench.scores.math import sigmoid
from osrbench.splits.label_space import LabelSpace
from osrbench.utils.arrays import Array
from osrbench.utils.table_reader import mask_missing_values


class ClassPredictions(NamedTuple):
    """The `classes` and `details` of `Predictions`."""

    classes: dict[str, Array]
    details: dict[str, Array]


def predict_classes(
    slices: Sequence[OutputsSlice], ground_truth: GroundTruth, label_space: LabelSpace
) -> ClassPredictions:
    """Read the members' logits and a single model's `prediction` and cluster columns."""
    classes: dict[str, Array] = {}
    details: dict[str, Array] = {}
    if not ground_truth.has_labels:
        return ClassPredictions(classes, details)
    predicted_columns = None
    if all("logits" in outputs.matrices for outputs, _ in slices):
        predicted_columns, details["confidence"] = _compute_top_class(slices)
        if not label_space.rank:
            classes["closed"] = label_space.class_ids[predicted_columns]

    single_model_columns = slices[0].outputs.rows.columns if len(slices) == 1 else ()
    if "prediction" in single_model_columns:
        class_ids = _read_prediction_column(slices[0], ground_truth, label_space)
        if (class_ids == NO_CLASS).any():
            classes["open"] = class_ids
        else:
            classes["closed"] = class_ids
            stated_columns = label_space.get_columns(class_ids)
            if predicted_columns is not None and (predicted_columns != stated_columns).any():
                del details["confidence"]  # It is the probability of another class.
            predicted_columns = stated_columns
    for column in ("cluster", "novel_cluster"):
        if column in single_model_columns:
            classes[column] = read_clusters(slices[0], column)
    if predicted_columns is not None:
        for rank, is_correct in label_space.compute_correct_by_rank(predicted_columns, ground_truth.class_ids).items():
            details[f"correct:{rank}"] = is_correct
    return ClassPredictions(classes, details)


def read_clusters(outputs_slice: OutputsSlice, column: str = "cluster") -> Array:
    """Read a column of cluster names as integers."""
    clusters = outputs_slice.get_column(column)
    outputs_slice.outputs.check_no_missing(clusters)
    return pd.factorize(clusters)[0]


def _compute_top_class(slices: Sequence[OutputsSlice]) -> tuple[Array, Array]:
    """Return each sample's most probable logit column and its probability. An ensemble uses its mean softmax."""
    is_ensemble = len(slices) > 1

    def process_chunk(inputs: ScoreInputs) -> tuple[Array, Array]:
        if is_ensemble:
            inputs = ScoreInputs(raw_logits=inputs.mean_log_probabilities)
        return inputs.predicted_columns, sigmoid(inputs.log_odds)

    outputs, indices = slices[0]
    if is_ensemble:
        member_logits = [outputs_slice.get_matrix("logits") for outputs_slice in slices]
        chunks = map_chunks(process_chunk, {"member_logits": member_logits}, np.arange(len(indices)))
    else:
        chunks = map_chunks(process_chunk, {"logits": outputs.matrices["logits"]}, indices)
    columns, probabilities = map(np.concatenate, zip(*chunks, strict=True))
    return columns, probabilities


def _read_prediction_column(outputs_slice: OutputsSlice, ground_truth: GroundTruth, label_space: LabelSpace) -> Array:
    """Return each row's predicted class id, or `NO_CLASS` where it is rejected."""
    if label_space.rank:
        raise DataFormatError(
            f"A model of the {label_space.rank} rank is read from its logits; remove the prediction column."
        )
    outputs = outputs_slice.outputs
    predictions = outputs_slice.get_column("prediction")
    codes, distinct_labels = pd.factorize(predictions)
    match = label_space.match_labels(distinct_labels.tolist())
    is_rejection = mask_missing_values(pd.Series(distinct_labels)).isna() | (distinct_labels == str(NO_CLASS))
    is_invalid = np.append((match.columns < 0) & ~is_rejection, False)[codes]
    if is_invalid.any():
        invalid = predictions[is_invalid]
        raise DataFormatError(
            f"{outputs.name} predicts {invalid.iloc[0]!r} for {outputs.describe_row(invalid.index[0])}, which is not a "
            f"known class ({format_list(label_space.class_labels)}); write class ids or names, not column numbers, and "
            "leave a rejected sample's prediction empty."
        )
    columns = np.append(match.columns, -1)[codes]
    is_checked = ground_truth.is_known & (columns >= 0)
    if match.is_ambiguous and is_checked.any():
        true_columns = label_space.get_columns(ground_truth.class_ids[is_checked])
        check_column_order(outputs.name, columns[is_checked], true_columns, label_space.class_labels)
    return np.where(columns < 0, NO_CLASS, label_space.class_ids[columns])
