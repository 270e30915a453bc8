"""Name normalization and plain-text tables."""

import unicodedata
from collections.abc import Sequence
from typing import Any


def normalize_name(name: Any) -> Any:
    """Normalize case, spacing, underscores, Unicode form and a trailing period.

    An empty string becomes None. A value that is not a string is returned unchanged.
    """
    if not isinstance(name, str):
        return name
    words = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()
    return " ".join(words).rstrip(".") or None


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_column_count: int) -> str:
    """Format a table whose first `text_column_count` columns are left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    alignments = "<" * text_column_count + ">" * (len(header) - text_column_count)
    lines = []
    for row in (header, *rows):
        cells = [f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def format_gigabytes(byte_count: float) -> str:
    """Format a size in decimal gigabytes."""
    return f"{byte_count / 1e9:,.1f} GB"
