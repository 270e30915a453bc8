"""The logits and features of a table of outputs, from whole matrices or from one column for each value."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from osrbench.errors import DataFormatError
from osrbench.utils.arrays import Array

MATRIX_COLUMN_PREFIXES = {"logits": "logit", "probabilities": "probability", "features": "feature"}
NORMALIZATION_CHECK_ROWS = 256
NORMALIZATION_TOLERANCE = 0.01  # Of a row's sum. It allows for bfloat16, and for a few decimals in a CSV file.

_COLUMN_PATTERN = re.compile(r"(?P<prefix>logit|probability|feature)s?_(?P<suffix>.+)")


class OutputMatrices(NamedTuple):
    """The matrices of one table.

    Attributes:
        matrices: Any of `logits` and `features`.
        logit_classes: The class of each logit column, if the headers name them.
        has_raw_logits: False if `logits` holds the logarithms of probabilities, which lack each row's offset.
    """

    matrices: dict[str, Array]
    logit_classes: list[str] | None
    has_raw_logits: bool


def is_matrix_column(name: str) -> bool:
    """Return whether a normalized column name is that of a matrix, or of one of its columns."""
    if name in MATRIX_COLUMN_PREFIXES:
        return True
    match = _COLUMN_PATTERN.fullmatch(name)
    return match is not None and (match["prefix"] != "feature" or match["suffix"].isdecimal())


def select_matrix_columns(names: Collection[str]) -> list[str]:
    """Return the matrix columns to read. Beside numbered columns or a matrix, one such as `logit_max` is no class."""
    selected = [name for name in names if name in MATRIX_COLUMN_PREFIXES]
    for key, prefix in MATRIX_COLUMN_PREFIXES.items():
        suffixes = _get_suffixes(names, prefix)
        numbered = [name for name, suffix in suffixes.items() if suffix.isdecimal()]
        if numbered or key in names or key == "features":
            selected += numbered
        elif len(suffixes) > 1:
            selected += suffixes
    return selected


def assemble_matrices(arrays: Mapping[str, Array], table_name: str) -> OutputMatrices:
    """Build the matrices from the arrays that `select_matrix_columns` chose. Logits supersede probabilities."""
    matrices = {key: arrays[key] for key in MATRIX_COLUMN_PREFIXES if key in arrays}
    header_classes = {}
    for key, prefix in MATRIX_COLUMN_PREFIXES.items():
        suffixes = _get_suffixes(arrays, prefix)
        if not suffixes:
            continue
        if all(suffix.isdecimal() for suffix in suffixes.values()):
            suffixes = {
                name: str(int(suffixes[name])) for name in sorted(suffixes, key=lambda name: int(suffixes[name]))
            }
        if key in matrices or len(set(suffixes.values())) < len(suffixes):
            raise DataFormatError(f"{table_name} holds its {key} twice; keep one set of columns.")
        matrices[key] = np.stack([arrays[name] for name in suffixes]).T
        if list(suffixes.values()) != [str(column) for column in range(len(suffixes))]:
            header_classes[key] = list(suffixes.values())

    probabilities = matrices.pop("probabilities", None)
    if "logits" in matrices:
        logits = matrices["logits"]
        if not _are_probabilities(logits):
            return OutputMatrices(matrices, header_classes.get("logits"), not _are_log_probabilities(logits))
        probabilities, logit_classes = logits, header_classes.get("logits")
    elif probabilities is None:
        return OutputMatrices(matrices, None, has_raw_logits=True)
    else:
        logit_classes = header_classes.get("probabilities")
        if np.isfinite(probabilities).all() and not _are_probabilities(probabilities):
            raise DataFormatError(
                f"The probabilities in {table_name} must be non-negative and sum to 1 in each row; give those of all "
                "classes, as fractions."
            )
    matrices["logits"] = np.log(np.maximum(probabilities, np.finfo(float).tiny, dtype=float))
    return OutputMatrices(matrices, logit_classes, has_raw_logits=False)


def _get_suffixes(names: Iterable[str], prefix: str) -> dict[str, str]:
    matches = (_COLUMN_PATTERN.fullmatch(name) for name in names)
    return {match[0]: match["suffix"] for match in matches if match and match["prefix"] == prefix}


def _are_probabilities(matrix: Array) -> bool:
    return _holds_for_all_rows(matrix, lambda rows: rows.min() >= 0 and _sums_to_one(rows))


def _are_log_probabilities(matrix: Array) -> bool:
    return _holds_for_all_rows(matrix, lambda rows: rows.max() <= 0 and _sums_to_one(np.exp(rows)))


def _holds_for_all_rows(matrix: Array, predicate: Callable[[Array], bool]) -> bool:
    """Test the first rows before all of them, so that ordinary logits are dismissed quickly."""
    return matrix.shape[1] > 1 and predicate(matrix[:NORMALIZATION_CHECK_ROWS]) and predicate(matrix)


def _sums_to_one(rows: Array) -> bool:
    return bool(np.abs(rows.sum(axis=1) - 1).max() <= NORMALIZATION_TOLERANCE)
