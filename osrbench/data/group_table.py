"""Reading a table that assigns images to groups, such as observations, cameras or sites."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from osrbench.errors import DataFormatError, format_count, format_list, make_unknown_name_error
from osrbench.utils.table_reader import mask_missing_values, normalize_column_name, read_text_table
from osrbench.utils.text import normalize_name

PathParts = tuple[str, ...]


class _PathIndex:
    """Finds the table rows that name an image: by its path, by a longer path, or by a suffix of its path."""

    def __init__(self, row_paths: Iterable[tuple[int, PathParts]]) -> None:
        self._rows_by_path: dict[PathParts, list[int]] = defaultdict(list)
        self._rows_by_suffix: dict[PathParts, list[int]] = defaultdict(list)
        for row, path in row_paths:
            self._rows_by_path[path].append(row)
            for start in range(len(path)):
                self._rows_by_suffix[path[start:]].append(row)

    def find_rows(self, path: PathParts) -> list[int]:
        if path in self._rows_by_path:
            return self._rows_by_path[path]
        if path in self._rows_by_suffix:
            return self._rows_by_suffix[path]
        for start in range(1, len(path)):
            if path[start:] in self._rows_by_path:
                return self._rows_by_path[path[start:]]
        return []


def read_group_table(path: Path, column: str, sample_ids: "pd.Series[str]") -> "pd.Series[str]":
    """Return the normalized value of `column` for each sample.

    Raises:
        DataFormatError: If the table gives a sample no group, or several.
    """
    column = normalize_column_name(column)
    table = read_text_table(path, (column, "file_name", "file", "path"))
    if column not in table:
        raise make_unknown_name_error(f"column of {path} named", column, table.columns)
    group_by_row = mask_missing_values(table[column]).map(normalize_name).dropna().to_dict()
    sample_paths = [_split_path(sample_id) for sample_id in sample_ids.tolist()]
    row_paths = _find_path_column(table.drop(columns=column), {sample_path[-1] for sample_path in sample_paths})
    path_index = _PathIndex(zip(table.index, row_paths, strict=False))

    groups = []
    missing_ids = []
    for sample_id, sample_path in zip(sample_ids.tolist(), sample_paths, strict=True):
        rows = path_index.find_rows(sample_path)
        candidates = {group_by_row.get(row) for row in rows}
        if len(candidates) > 1:
            raise DataFormatError(
                f"{path} gives {sample_id} more than one {column} (rows {format_list(rows)}); use full paths."
            )
        group = next(iter(candidates), None)
        if group is None:
            missing_ids.append(sample_id)
        groups.append(group)
    if missing_ids:
        raise DataFormatError(
            f"{path} has no {column} for {format_count(len(missing_ids), 'image')} (first: {missing_ids[0]}); add it."
        )
    return pd.Series(groups, index=sample_ids.index).astype(str)


def _find_path_column(table: pd.DataFrame, file_names: set[str]) -> list[PathParts]:
    """Return the column that holds the most of `file_names`, as split paths."""
    columns = ([_split_path(cell) for cell in table[name].fillna("").tolist()] for name in table)
    return max(columns, key=lambda paths: len({path[-1] for path in paths} & file_names), default=[])


def _split_path(path: str) -> PathParts:
    return tuple(unicodedata.normalize("NFC", path).casefold().replace("\\", "/").removeprefix("./").split("/"))
