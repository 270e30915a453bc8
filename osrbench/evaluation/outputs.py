"""A model's per-sample outputs, validated and normalized."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from osrbench.errors import DataFormatError, format_count, format_list, make_unknown_name_error
from osrbench.evaluation.matrix_columns import (
    MATRIX_COLUMN_PREFIXES,
    assemble_matrices,
    is_matrix_column,
    select_matrix_columns,
)
from osrbench.scores import LinearHead
from osrbench.settings import BOOLEAN_STRINGS
from osrbench.splits.split import SUBSETS
from osrbench.utils.arrays import Array, ArrayLike, as_float_array, find_non_finite_rows, to_numpy
from osrbench.utils.table_reader import check_unique_columns, normalize_column_name

STRING_COLUMNS = ("id", "file_name", "subset", "split", "known", "label", "prediction", "cluster", "novel_cluster")
MODEL_METADATA_KEYS = ("classes", "weight", "bias")  # Entries that describe the model and are not columns.
EXPECTED_COLUMNS = "score, prediction, cluster, logits (logit_0, logit_1, ...), probabilities or features"
ANY_TRAINING = "train"  # The subset of a training row whose own subset is taken from the split.

_COLUMN_SPELLINGS = {"filename": "file_name"}
_SUBSET_SPELLINGS = {
    **{subset: subset for subset in (*SUBSETS, ANY_TRAINING)},
    "labeled": "labelled",
    "unlabeled": "unlabelled",
    "training": ANY_TRAINING,
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


@dataclass(frozen=True, eq=False)
class Outputs:
    """One table of outputs.

    Attributes:
        name: How error messages refer to it.
        rows: The columns `row` (its number in the file), `subset`, and those of `STRING_COLUMNS` that were given.
        scores: The precomputed scores by name, each of shape (n_rows,).
        matrices: Any of `logits` and `features`. The logits may be a `HeadLogits`, which is only indexed by rows.
        logit_classes: The class of each logit column, if it was stated.
        head: The model's last linear layer, if it was given.
        has_ids: Whether the `id` column is the user's, and not generated.
        has_raw_logits: False if `logits` holds the logarithms of probabilities, which lack each row's offset.
        is_in_split_order: Whether osrbench itself ordered the logits by the split's classes.
        has_model_scores: Whether `scores` are those of rules that need the model itself.
        fit_probe: If the head is a probe on features that were not trained on these samples, fits it again, given
            features and logit columns.
    """

    name: str
    rows: pd.DataFrame = field(repr=False)
    scores: Mapping[str, Array] = field(repr=False)
    matrices: Mapping[str, Any] = field(repr=False)
    logit_classes: Sequence[str] | None = None
    head: LinearHead | None = field(default=None, repr=False)
    has_ids: bool = False
    has_raw_logits: bool = True
    is_in_split_order: bool = False
    has_model_scores: bool = False
    fit_probe: Callable[[Array, Array], LinearHead] | None = field(default=None, repr=False)

    @classmethod
    def from_columns(
        cls, columns: Mapping[str, ArrayLike] | pd.DataFrame, name: str = "The table", default_subset: str = "test"
    ) -> "Outputs":
        """Validate arrays that are named like the columns of an outputs file. Other columns are ignored.

        Args:
            columns: The arrays and, unless it is a DataFrame, any of `MODEL_METADATA_KEYS`.
            name: How error messages refer to the table.
            default_subset: The subset of the rows that name none.

        Returns:
            The outputs, which share memory with float32 and float64 inputs.

        Raises:
            DataFormatError: If there is nothing to evaluate, or a column is malformed.
        """
        row_numbers = None
        if isinstance(columns, pd.DataFrame):
            if columns.index.name == "row":  # As `read_table` returns it.
                row_numbers = columns.index
            elif columns.index.name == "id" and "id" not in columns:
                columns = columns.reset_index()
        entries = [(_get_column_name(key), values) for key, values in columns.items()]
        check_unique_columns([key for key, _ in entries if is_supported_column(key)], name)
        score_names = [key for key, _ in entries if _is_score_column(key)]
        numeric_names = {*score_names, *select_matrix_columns([key for key, _ in entries])}
        arrays = {key: _as_numeric_column(values, key, name) for key, values in entries if key in numeric_names}
        strings = {
            key: as_string_series(values, f"{key} in {name}") for key, values in entries if key in STRING_COLUMNS
        }
        if not arrays and "prediction" not in strings and "cluster" not in strings:
            raise DataFormatError(f"{name} has nothing to evaluate; add a column {EXPECTED_COLUMNS}.")

        row_count = _get_row_count({**strings, **arrays}, name)
        rows = pd.DataFrame({**strings, "row": range(1, row_count + 1) if row_numbers is None else row_numbers})
        scores = {key.removeprefix("score:"): arrays[key] for key in score_names}
        matrices, logit_classes, has_raw_logits = assemble_matrices(arrays, name)
        metadata = {} if isinstance(columns, pd.DataFrame) else dict(entries)
        head = None
        if "weight" in metadata and "features" in matrices:
            head = LinearHead.from_arrays(metadata["weight"], metadata.get("bias"))
        if metadata.get("classes") is not None and ("logits" in matrices or head):
            logit_classes = as_string_series(metadata["classes"], f"classes in {name}").tolist()
        rows = _normalize_rows(rows, name, default_subset)
        outputs = cls(name, rows, scores, matrices, logit_classes, head, "id" in rows, has_raw_logits)
        outputs._check_finite()
        return outputs

    def with_file_names_as_ids(self) -> "Outputs":
        """Use the `file_name` column as the ids, if there is no `id` column."""
        if self.has_ids or "file_name" not in self.rows:
            return self
        rows = self.rows.assign(id=self.rows["file_name"])
        return replace(self, rows=rows.assign(id=_normalize_ids(rows, self.name)), has_ids=True)

    def describe_row(self, row: int) -> str:
        """Identify a row in an error message, by id or by number."""
        return str(self.rows["id"].iloc[row]) if self.has_ids else f"row {self.rows['row'].iloc[row]}"

    def check_no_missing(self, column: "pd.Series[Any]") -> None:
        """Check that a slice of one of the columns of `rows` has no missing value."""
        missing_rows = column.index[column.isna()]
        if len(missing_rows):
            raise DataFormatError(
                f"{self.name} has nothing under {column.name!r} in {format_count(len(missing_rows), 'row')} "
                f"(first: {self.describe_row(missing_rows[0])}); fill it in."
            )

    def _check_finite(self) -> None:
        for key, array in (*self.scores.items(), *self.matrices.items()):
            invalid_rows = find_non_finite_rows(array)
            if len(invalid_rows):
                raise DataFormatError(
                    f"{self.name} has a NaN, empty or infinite value under {key!r} in "
                    f"{format_count(len(invalid_rows), 'row')} (first: {self.describe_row(invalid_rows[0])}); "
                    "every value must be a finite number."
                )


class OutputsSlice(NamedTuple):
    """Selected rows of a table of outputs, without a copy."""

    outputs: Outputs
    indices: Array

    @classmethod
    def from_all_rows(cls, outputs: Outputs) -> "OutputsSlice":
        """Select every row."""
        return cls(outputs, np.arange(len(outputs.rows)))

    def get_matrix(self, key: str) -> Array:
        """Return the rows of `logits` or `features`. They are copied unless they are consecutive."""
        is_consecutive = len(self.indices) and (np.diff(self.indices) == 1).all()
        rows = slice(self.indices[0], self.indices[-1] + 1) if is_consecutive else self.indices
        return np.asarray(self.outputs.matrices[key][rows])

    def get_column(self, name: str) -> "pd.Series[Any]":
        """Return the rows of one of `STRING_COLUMNS`, indexed by their row in the table."""
        return self.outputs.rows[name].iloc[self.indices]

    def take(self, selection: Array) -> "OutputsSlice":
        """Select rows of this slice, by mask or by index."""
        return OutputsSlice(self.outputs, self.indices[selection])


class ModelOutputs(NamedTuple):
    """The outputs of one model, or of one member of an ensemble, with its optional table of fit outputs."""

    outputs: Outputs
    fit_outputs: Outputs | None = None

    def get_tables(self) -> list[Outputs]:
        """Return the one or two tables."""
        return [self.outputs] if self.fit_outputs is None else [self.outputs, self.fit_outputs]


def is_numeric_column(name: str) -> bool:
    """Return whether a normalized column name holds scores, logits or features."""
    return _is_score_column(name) or is_matrix_column(name)


def is_supported_column(name: str) -> bool:
    """Return whether a column with this normalized name is read."""
    return name in STRING_COLUMNS or name in _COLUMN_SPELLINGS or is_numeric_column(name)


def get_indices(query_ids: "pd.Series[str]", reference_ids: "pd.Series[str]") -> Array:
    """Return the index of each query id's first occurrence in `reference_ids`, or -1."""
    indices = pc.index_in(pa.array(query_ids, pa.large_string()), pa.array(reference_ids, pa.large_string()))
    return np.asarray(indices.fill_null(-1))


def as_string_series(values: ArrayLike, name: str) -> "pd.Series[str]":
    """Convert to stripped strings, with empty ones missing. 3, 3.0 and "3" all become "3"."""
    if not isinstance(values, pd.Series):
        array = np.array(values, dtype=object) if isinstance(values, list) else to_numpy(values, name)
        if array.ndim != 1:
            raise DataFormatError(f"{name} must hold one value for each sample, got shape {array.shape}.")
        try:
            values = pd.Series(np.char.decode(array) if array.dtype.kind == "S" else array)
        except UnicodeDecodeError as error:
            raise DataFormatError(f"{name} holds bytes that are not UTF-8 text; save strings instead.") from error
    strings: pd.Series[str] = values.reset_index(drop=True).astype("string[pyarrow]").str.strip()
    strings = strings.mask(strings == "")
    if strings.str.contains(".0", regex=False).any():  # The regular expression is slow.
        strings = strings.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    return strings


def _get_column_name(header: object) -> str:
    name = normalize_column_name(header)
    return _COLUMN_SPELLINGS.get(name, name)


def _is_score_column(name: str) -> bool:
    return name == "score" or (name.startswith("score:") and name != "score:")


def _as_numeric_column(values: ArrayLike, key: str, table_name: str) -> Array:
    is_matrix = key in MATRIX_COLUMN_PREFIXES
    if is_matrix and isinstance(values, pd.Series):
        values = values.tolist()
    return as_float_array(values, f"{key} in {table_name}", 2 if is_matrix else 1)


def _get_row_count(columns: Mapping[str, Any], table_name: str) -> int:
    column_by_length = {len(values): key for key, values in columns.items()}
    if len(column_by_length) > 1:
        lengths = format_list(f"{key} has {length:,}" for length, key in column_by_length.items())
        raise DataFormatError(f"{table_name} needs one entry for each sample in every column, but {lengths}.")
    if 0 in column_by_length:
        raise DataFormatError(f"{table_name} has no rows.")
    return next(iter(column_by_length))


def _normalize_rows(rows: pd.DataFrame, table_name: str, default_subset: str) -> pd.DataFrame:
    rows["subset"] = _read_subsets(rows, table_name, default_subset)
    if "id" in rows:
        rows["id"] = _normalize_ids(rows, table_name)
    elif "file_name" in rows:
        _check_one_row_per_file(rows, table_name)
    if "known" in rows:
        is_known = rows["known"].map({text: _parse_boolean(text) for text in rows["known"].dropna().unique()})
        invalid = rows[is_known.isna() & rows["known"].notna()]
        if len(invalid):
            raise DataFormatError(
                f"{table_name} has {invalid['known'].iloc[0]!r} under 'known' in row {invalid['row'].iloc[0]}; "
                "write true or false, or 1 or 0."
            )
        rows["known"] = is_known.astype("boolean")
    return rows


def _parse_boolean(text: str) -> bool | None:
    with suppress(ValueError):
        return {1.0: True, 0.0: False}.get(float(text))
    return BOOLEAN_STRINGS.get(text.lower())


def _read_subsets(rows: pd.DataFrame, table_name: str, default_subset: str) -> "pd.Series[str] | str":
    """Read the `subset` column, or a `split` column that names subsets and not, for example, folds."""
    columns = []
    for column in ("subset", "split"):
        if column not in rows:
            continue
        names = rows[column].str.lower()
        subsets = names.map(_SUBSET_SPELLINGS)
        if column == "split" and subsets.isna().all():
            continue
        invalid_names = names[subsets.isna() & names.notna()]
        if len(invalid_names):
            raise make_unknown_name_error("subset", invalid_names.iloc[0], SUBSETS)
        columns.append(subsets.fillna(default_subset))
    if not columns:
        return default_subset
    # The test subset may be a dataset's official validation split, but never its training split.
    is_conflict = (columns[0] == "test") & ~columns[-1].isin(["test", "val"])
    if is_conflict.any():
        raise DataFormatError(
            f"In row {rows['row'][is_conflict].iloc[0]} of {table_name}, subset is test but split is "
            f"{columns[-1][is_conflict].iloc[0]}; remove or correct one of the two columns."
        )
    return columns[0]


def _check_one_row_per_file(rows: pd.DataFrame, table_name: str) -> None:
    """Check for repeated file names. Files of different classes may share a name."""
    is_repeat = rows.duplicated([name for name in ("file_name", "subset", "known", "label") if name in rows])
    names = rows["file_name"][is_repeat].dropna()
    if len(names):
        raise DataFormatError(
            f"{table_name} repeats {format_count(names.nunique(), 'file_name')} (first: {names.iloc[0]}); keep one row "
            "for each sample, or add an id column if these are different samples."
        )


def _normalize_ids(rows: pd.DataFrame, table_name: str) -> "pd.Series[str]":
    sample_ids = rows["id"]
    blank_rows = rows["row"][sample_ids.isna()]
    if len(blank_rows):
        raise DataFormatError(
            f"{table_name} has no id in {format_count(len(blank_rows), 'row')} (first: row {blank_rows.iloc[0]})."
        )
    if sample_ids.str.contains("\\", regex=False).any():
        sample_ids = sample_ids.str.replace("\\", "/", regex=False)
    duplicate_ids = sample_ids[rows.assign(id=sample_ids).duplicated(["id", "subset"])]
    if len(duplicate_ids):
        raise DataFormatError(
            f"{table_name} repeats {format_count(duplicate_ids.nunique(), 'id')} (first: {duplicate_ids.iloc[0]}); "
            "keep one row for each sample and subset."
        )
    return sample_ids
