"""Reading users' CSV files and Excel sheets, with any common delimiter, a title above the header and empty rows."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from osrbench.errors import DataFormatError
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import check_file_exists

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50
MAX_LINE_BYTES = 1 << 24
MISSING_VALUE_MARKERS = ("na", "n/a", "#n/a", "nan", "<na>", "none", "null", "unknown", "incertae sedis", "-", "?")

_THOUSANDS_PATTERN = r"[+-]?[1-9]\d{0,2}(?:,\d{3})+"

ColumnPredicate = Callable[[str], bool]


class _HeaderCandidate(NamedTuple):
    """One line of a file, split by one delimiter."""

    line_index: int
    delimiter: str
    names: list[str]

    @property
    def non_empty_count(self) -> int:
        return sum(map(bool, self.names))


def normalize_column_name(header: object) -> str:
    """Normalize case and whitespace, so that " Logit 0" becomes "logit_0"."""
    name = re.sub(r"\s*:\s*", ":", str(header).strip().casefold())
    return re.sub(r"\s+", "_", name)


def read_table(
    path: Path, is_selected: ColumnPredicate, expected_columns: str, is_numeric: ColumnPredicate
) -> pd.DataFrame:
    """Read selected columns of a CSV file.

    The header is the line near the top that names the most selected columns, which also determines the delimiter.

    Args:
        path: The file.
        is_selected: Whether to read a column, given its normalized name.
        expected_columns: A description of the selected columns, for the error message.
        is_numeric: Whether to read a column as float64 instead of stripped strings.

    Returns:
        The non-empty rows, with empty cells as missing values. The index, named `row`, holds spreadsheet row numbers.

    Raises:
        DataFormatError: If there is no such header, or a row or a number is malformed.
    """
    header = None
    best_match_count = 0
    content = _open_sheets(path)[0]
    for candidate in _iter_header_candidates(path, content):
        match_count = len({name for name in candidate.names if name and is_selected(name)})
        if match_count > best_match_count:
            header, best_match_count = candidate, match_count
        elif best_match_count > 2:  # A title line does not name that many columns.
            break
    if header is None:
        raise DataFormatError(f"{path} has no header row that names {expected_columns}.")
    return _read_columns(
        path, content, header, [name for name in header.names if name and is_selected(name)], is_numeric
    )


def read_text_table(path: Path, known_names: Collection[str]) -> pd.DataFrame:
    """Read the first table of `iter_text_tables`."""
    return next(iter_text_tables(path, known_names))


def iter_text_tables(path: Path, known_names: Collection[str]) -> Iterator[pd.DataFrame]:
    """Read a CSV file, or each sheet of a workbook that holds a table, with every named column as strings.

    The header has the most common number of cells. Of such lines it is the one with most `known_names`, else the first.

    Raises:
        DataFormatError: If there is no table of two or more columns.
    """
    has_table = False
    for content in _open_sheets(path):
        candidates = [
            candidate for candidate in _iter_header_candidates(path, content) if candidate.non_empty_count > 1
        ]
        if candidates:
            has_table = True
            header = _select_text_header(candidates, known_names)
            yield _read_columns(path, content, header, [name for name in header.names if name], lambda _: False)
    if not has_table:
        raise DataFormatError(f"{path} is not a table of two or more columns; save it as CSV, with a header row.")


def _select_text_header(candidates: list[_HeaderCandidate], known_names: Collection[str]) -> _HeaderCandidate:
    layouts = Counter((candidate.delimiter, len(candidate.names)) for candidate in candidates)
    modal_layout = layouts.most_common(1)[0][0]
    candidates = [candidate for candidate in candidates if (candidate.delimiter, len(candidate.names)) == modal_layout]
    max_non_empty_count = max(candidate.non_empty_count for candidate in candidates)

    def score_candidate(candidate: _HeaderCandidate) -> tuple[int, bool]:
        # A title padded with delimiters has mostly empty cells. A header may have one: pandas' index column.
        is_filled = candidate.non_empty_count >= max_non_empty_count - 1
        return len(set(candidate.names) & set(known_names)), is_filled

    return max(candidates, key=score_candidate)


def mask_missing_values(strings: "pd.Series[str]") -> "pd.Series[str]":
    """Replace `MISSING_VALUE_MARKERS`, in any letter case, with missing values."""
    return strings.mask(strings.str.lower().isin(MISSING_VALUE_MARKERS))


def check_unique_columns(names: Collection[str], table_name: object) -> None:
    """Check that no column name occurs twice."""
    duplicates = [name for name, count in Counter(names).items() if count > 1]
    if duplicates:
        raise DataFormatError(f"{table_name} has more than one column named {duplicates[0]!r}; keep one.")


def as_non_negative_integers(column: "pd.Series[Any]", table_name: object) -> Array:
    """Convert a numeric column from `read_table` to int64."""
    values = column.to_numpy()
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
    invalid = column[(integers != values) | (values < 0)]
    if len(invalid):
        value = "nothing" if pd.isna(invalid.iloc[0]) else invalid.iloc[0]
        raise DataFormatError(
            f"{table_name} has {value} under {column.name!r} in row {invalid.index[0]}; "
            "expected a non-negative integer."
        )
    return integers


def _read_columns(
    path: Path, content: Path | pa.Buffer, header: _HeaderCandidate, names: list[str], is_numeric: ColumnPredicate
) -> pd.DataFrame:
    check_unique_columns(names, path)
    table, row_numbers = _parse_csv(path, content, header, names, [name for name in names if not is_numeric(name)])
    columns: dict[str, Any] = {}
    is_non_empty_row = np.zeros(len(table), bool)
    for name in names:
        column = _strip_cells(table[name], path)
        is_non_empty_row |= column.is_valid().to_numpy()
        if is_numeric(name):
            columns[name] = _parse_numbers(column, name, path, header.delimiter, row_numbers)
        else:
            columns[name] = column.to_pandas().set_axis(row_numbers)
    frame = pd.DataFrame(columns, index=row_numbers)
    return frame if is_non_empty_row.all() else frame.loc[is_non_empty_row]


def _open_sheets(path: Path) -> list[Path | pa.Buffer]:
    """Return the path of a text file, or each sheet of a workbook as CSV."""
    if check_file_exists(path).suffix.lower() != ".xlsx":
        return [path]
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=str, keep_default_na=False, engine="openpyxl")
    except (zipfile.BadZipFile, ValueError, KeyError, SyntaxError, OSError) as error:
        raise DataFormatError(
            f"{path} is corrupt or is not an Excel workbook; save it again, or as CSV UTF-8."
        ) from error
    texts = (sheet.replace(r"\s+", " ", regex=True).to_csv(header=False, index=False) for sheet in sheets.values())
    return [pa.py_buffer(text.encode()) for text in texts]


def _iter_header_candidates(path: Path, content: Path | pa.Buffer) -> Iterator[_HeaderCandidate]:
    """Yield each line near the top as split by each delimiter, the most frequent delimiter first."""
    try:
        with io.TextIOWrapper(pa.input_stream(content, None), encoding="utf-8-sig") as file:
            lines = list(islice(iter(lambda: file.readline(MAX_LINE_BYTES), ""), MAX_HEADER_LINE))
    except UnicodeDecodeError as error:
        raise _make_encoding_error(path) from error
    for line_index, line in enumerate(lines):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                # NumPy's savetxt writes the header as a comment.
                cells = next(csv.reader([line.removeprefix("# ")], delimiter=delimiter, skipinitialspace=True), [])
                yield _HeaderCandidate(line_index, delimiter, [normalize_column_name(cell) for cell in cells])


def _parse_csv(
    path: Path, content: Path | pa.Buffer, header: _HeaderCandidate, names: list[str], string_names: list[str]
) -> tuple[pa.Table, "pd.Index[int]"]:
    """Parse the rows below `header`, and return them with their spreadsheet row numbers."""
    # GBIF's tab-separated files quote nothing, and may hold a stray quotation mark. Others quote whole cells only.
    is_unquoted = header.delimiter == "\t" and isinstance(content, Path) and _has_stray_quote(content)
    malformed_rows = []
    skipped_row_numbers = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(f' \t"{header.delimiter}'):
            malformed_rows.append(row)
            return "error"
        skipped_row_numbers.append(row.number)
        return "skip"

    def read_rows(handler: Callable[[Any], str] | None) -> tuple[pa.Table, "pd.Index[int]"]:
        table = pyarrow.csv.read_csv(
            pa.input_stream(content, None),
            pyarrow.csv.ReadOptions(
                skip_rows=header.line_index + 1,
                column_names=header.names,
                block_size=MAX_LINE_BYTES,
                use_threads=handler is None,  # Arrow's threads may outlive the interpreter, so they get no callback.
            ),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                quote_char=False if is_unquoted else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handler,
            ),
            pyarrow.csv.ConvertOptions(include_columns=names, column_types=dict.fromkeys(string_names, pa.binary())),
        )
        first_row = header.line_index + 2
        row_numbers = pd.RangeIndex(first_row, first_row + len(table) + len(skipped_row_numbers), name="row")
        return table, row_numbers.drop(skipped_row_numbers)

    with suppress(pa.ArrowInvalid):
        return read_rows(None)
    try:
        return read_rows(handle_invalid_row)
    except pa.ArrowInvalid as error:
        if malformed_rows:
            row = malformed_rows[0]
            if row.text.count('"') % 2:
                raise DataFormatError(
                    f"{path} has an unclosed quotation mark in row {row.number}; remove it."
                ) from error
            raise DataFormatError(
                f"{path} has {len(header.names)} columns in its header but {row.actual_columns} in row "
                f"{row.number} ({row.text[:60]!r}); fix or remove that row."
            ) from error
        raise DataFormatError(f"{path} has no rows that can be read below its header ({error}).") from error


def _has_stray_quote(path: Path) -> bool:
    """Return whether a line has an odd number of quotation marks, and yet as many cells as the line before it."""
    previous_tab_count = None
    with path.open("rb") as file:
        for line in file:
            tab_count = line.count(b"\t")
            if tab_count == previous_tab_count and line.count(b'"') % 2 and b'"' not in line.rpartition(b"\t")[2][:1]:
                return True
            previous_tab_count = tab_count
    return False


def _strip_cells(column: pa.ChunkedArray, path: Path) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column
    try:
        strings = pc.utf8_trim_whitespace(column.cast(pa.string()))
    except pa.ArrowInvalid as error:
        raise _make_encoding_error(path) from error
    return pc.if_else(pc.equal(strings, ""), None, strings)


def _parse_numbers(
    column: pa.ChunkedArray, name: str, path: Path, delimiter: str, row_numbers: "pd.Index[int]"
) -> Array:
    if not pa.types.is_string(column.type):
        return np.asarray(column.cast(pa.float64(), safe=False))
    cells = column.to_pandas().set_axis(row_numbers).dropna()

    def make_error(invalid_cells: "pd.Series[str]", cause: str) -> DataFormatError:
        location = f"under {name!r} in row {invalid_cells.index[0]}"
        return DataFormatError(f"{path} has {invalid_cells.iloc[0]!r} {location}, {cause}.")

    comma_cells = cells[cells.str.contains(",", regex=False)]
    if len(comma_cells):
        may_be_thousands = delimiter != ";" and comma_cells.str.fullmatch(_THOUSANDS_PATTERN).all()
        if may_be_thousands or cells.str.contains(".", regex=False).any():
            raise make_error(comma_cells, "whose comma may mark decimals or thousands; write numbers like 1234.5")
    normalized = pc.replace_substring(pc.replace_substring(column, ",", "."), "\N{MINUS SIGN}", "-")
    try:
        return np.asarray(normalized.cast(pa.float64()))
    except pa.ArrowInvalid as error:
        parsed = pd.to_numeric(normalized.drop_null().to_pandas(), errors="coerce")
        raise make_error(cells[parsed.isna().to_numpy()], "which is not a number") from error


def _make_encoding_error(path: Path) -> DataFormatError:
    return DataFormatError(f"{path} is not UTF-8 text; save it as CSV UTF-8.")
