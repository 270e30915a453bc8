"""Writing CSV files that are safe to open in a spreadsheet, and reading them back."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

import pandas as pd

_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV, prefixing an apostrophe to every string that a spreadsheet would run as a formula."""
    writer = csv.writer(file, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(map(_escape_formula, row))


def write_dataframe(file: TextIO, table: pd.DataFrame) -> None:
    """Write `table` like `write_csv`, with missing values as empty cells."""
    cells = table.astype(object).where(table.notna(), "")
    write_csv(file, list(table.columns), cells.itertuples(index=False))


def read_csv_records(path: Path) -> list[dict[str, str]]:
    """Read a file that `write_csv` wrote, with the formula escaping removed."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = (list(map(_unescape_formula, row)) for row in csv.reader(file) if row)
    return [dict(zip(header, row, strict=True)) for row in rows]


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_PREFIX.match(cell) else cell
