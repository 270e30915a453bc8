"""A table of strings, and its plain-text, Markdown, HTML and LaTeX forms."""

import html
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from osrbench.report.latex import escape_latex, format_fitted_tabular
from osrbench.utils.text import format_table

# In LaTeX, about this many characters fit in the 6.5 inches of a page's text, and in one of its two columns.
PAGE_WIDTH_CHARACTERS = 104
COLUMN_WIDTH_CHARACTERS = 50
COLUMN_GAP_CHARACTERS = 2


class Table(NamedTuple):
    """A formatted table.

    Attributes:
        title: Its title.
        header: The column headings.
        rows: The cells.
        text_column_count: The number of leading columns that hold names. The others hold numbers.
        bold_cells: The row and column indices of the cells to emphasize.
        block_starts: The indices of the rows, after the first, above which LaTeX draws a rule.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    bold_cells: Collection[tuple[int, int]] = ()
    block_starts: Sequence[int] = ()

    def to_text(self) -> str:
        """Format the table for a terminal, without its title."""
        return format_table(self.header, self.rows, self.text_column_count)

    def to_markdown(self, heading_level: int = 2) -> str:
        """Format the table as Markdown, under its title, which is a plain paragraph at `heading_level=0`."""
        number_column_count = len(self.header) - self.text_column_count
        alignment_row = "|" + "---|" * self.text_column_count + "---:|" * number_column_count
        header, *rows = (f"| {' | '.join(row)} |" for row in self._format_cells(escape_markdown, "**{}**"))
        title = f"{'#' * heading_level} {escape_markdown(self.title)}".lstrip()
        return "\n".join([f"{title}\n", header, alignment_row, *rows]) + "\n"

    def to_html(self) -> str:
        """Format the table as an HTML fragment, with its title as the caption."""
        header, *rows = self._format_cells(html.escape, "<b>{}</b>")
        lines = [f"<caption>{html.escape(self.title)}</caption>", f"<tr><th>{'</th><th>'.join(header)}</th></tr>"]
        lines += [f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows]
        return "\n".join(["<table>", *lines, "</table>"])

    def to_latex(self) -> str:
        """Format the table for booktabs, as several `tabular` environments if one would be wider than a page."""
        tabulars = [self._format_tabular(columns) for columns in self._iter_column_groups()]
        return f"% {escape_latex(self.title)}\n" + "\\medskip\n".join(tabulars) + "\\bigskip\n"

    def to_latex_float(self) -> str:
        """Format the table as a float with its title as the caption. A wide one spans both columns of a page."""
        environment = "table" if sum(self._get_column_widths()) <= COLUMN_WIDTH_CHARACTERS else "table*"
        tabulars = "\\medskip\n".join(map(self._format_tabular, self._iter_column_groups()))
        opening = f"\\begin{{{environment}}}[t]\n\\centering\n\\caption{{{escape_latex(self.title)}}}\n"
        return f"{opening}{tabulars}\\end{{{environment}}}\n"

    def _format_cells(self, escape: Callable[[str], str], bold_format: str) -> list[list[str]]:
        """Return the header and the rows, escaped and emphasized."""
        rows = [list(map(escape, row)) for row in self.rows]
        for row_index, column_index in self.bold_cells:
            rows[row_index][column_index] = bold_format.format(rows[row_index][column_index])
        return [list(map(escape, self.header)), *rows]

    def _get_column_widths(self) -> list[int]:
        columns = zip(self.header, *self.rows, strict=True)
        return [max(map(len, column)) + COLUMN_GAP_CHARACTERS for column in columns]

    def _iter_column_groups(self) -> Iterator[list[int]]:
        """Yield the indices of the columns that fit a page together. Each group repeats the text columns."""
        widths = self._get_column_widths()
        text_columns = list(range(self.text_column_count))
        group = list(text_columns)
        for column in range(self.text_column_count, len(self.header)):
            if group != text_columns and sum(widths[index] for index in [*group, column]) > PAGE_WIDTH_CHARACTERS:
                yield group
                group = list(text_columns)
            group.append(column)
        yield group

    def _format_tabular(self, columns: Sequence[int]) -> str:
        cells = self._format_cells(escape_latex, "\\textbf{{{}}}")
        header, *rows = (" & ".join(row[column] for column in columns) for row in cells)
        alignments = "".join("l" if column < self.text_column_count else "r" for column in columns)
        blocks = [rows[start:end] for start, end in pairwise([0, *self.block_starts, len(rows)])]
        return format_fitted_tabular(alignments, header, blocks)


def escape_markdown(text: str) -> str:
    """Escape `text` for one line of Markdown."""
    return re.sub(r"([\\`*_<>\[|&~$#])", r"\\\1", " ".join(text.split()))
