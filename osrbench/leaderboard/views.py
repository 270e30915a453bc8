"""Presenting the CSV tables to readers: in the terminal, in Markdown and on the site."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import pandas as pd

from osrbench.data import SOURCES
from osrbench.evaluation.predictions import UNLABELLED_SUBSET
from osrbench.leaderboard.directory import DEFAULT_DIRECTORY, LeaderboardDirectory
from osrbench.leaderboard.reported import ReportedResults, get_reported_results
from osrbench.leaderboard.table import (
    PROXY_CAVEAT,
    Row,
    get_group_key,
    get_metric_column,
    get_unranked_reason,
    is_metric_column,
    is_proxy,
    rank_rows,
    read_table_rows,
    split_metric_column,
)
from osrbench.report.table import Table, escape_markdown
from osrbench.report.tables import METRIC_HEADINGS, join_mean_and_std
from osrbench.splits import PROTOCOLS, Protocol, get_protocol
from osrbench.utils.filesystem import PathLike, get_package_data_dir, wrap_decode_errors

SHOWN_METRICS = ("closed_set_accuracy", "balanced_accuracy", "auroc", "aupr")
MAX_DISPLAYED_ROWS = 5  # For each group, in a notebook.
CLAIM_MARK = "†"
TEXT_COLUMNS = ("rank", "name", "rule", "seeds")


@dataclass(frozen=True, repr=False)
class LeaderboardView:
    """One protocol's table, as read from its CSV file.

    Attributes:
        protocol: The protocol.
        rows: The cells of each row by column, in ranked order.
    """

    protocol: Protocol
    rows: list[Row]

    def __repr__(self) -> str:
        tables = [f"{table.title}\n{table.to_text()}" for table in self._build_short_tables()]
        return "\n".join([self.title, *tables])

    def _repr_html_(self) -> str:
        return "\n".join(
            [f"<p>{html.escape(self.title)}</p>", *(table.to_html() for table in self._build_short_tables())]
        )

    @classmethod
    def load(
        cls, directory: LeaderboardDirectory, protocol_name: str, *, with_packaged: bool = False
    ) -> "LeaderboardView":
        """Read a protocol's table, optionally ranked among the packaged rows. A missing file is an empty table."""
        protocol = get_protocol(protocol_name)
        path = directory.get_table_path(protocol_name)
        rows = read_table_rows(path)
        if with_packaged:
            names = {row["name"] for row in rows}
            packaged_rows = read_table_rows(get_packaged_directory().get_table_path(protocol_name))
            rows += [row for row in packaged_rows if row["name"] not in names]
        empty_row = {column: "" for row in rows for column in row if is_metric_column(column)}
        with wrap_decode_errors(path):
            view = cls(protocol, rank_rows((empty_row | row for row in rows), protocol))
            view.build_tables()  # Raises if a column is missing.
        return view

    @property
    def title(self) -> str:
        """The protocol's name and its ranking metric."""
        return f"{self.protocol.name}, ranked by {self.ranking_heading}"

    @property
    def ranking_column(self) -> str:
        """The column of the ranking metric."""
        return get_metric_column(*self.protocol.ranked_by)

    @property
    def ranking_heading(self) -> str:
        """The heading of the ranking metric."""
        return get_column_heading(self.ranking_column)

    @property
    def reported(self) -> ReportedResults:
        """The results that papers report for this setting."""
        return get_reported_results(self.protocol.name)

    @property
    def hop_columns(self) -> list[str]:
        """The columns of AUROC by hop."""
        columns = self.rows[0] if self.rows else {}
        return [column for column in columns if column.startswith("auroc_hop-") and not column.endswith("_sd")]

    def format_ranking_value(self, row: Row) -> str:
        """Format a row's ranking metric with its standard deviation."""
        return join_mean_and_std(row[self.ranking_column], row[f"{self.ranking_column}_sd"])

    def to_frame(self) -> pd.DataFrame:
        """Return the columns of the CSV table, with the rank and the percentages as numbers."""
        frame = pd.DataFrame(self.rows)
        number_columns = [column for column in frame.columns if is_metric_column(column) or column == "rank"]
        return frame.assign(**{column: pd.to_numeric(frame[column]) for column in number_columns})

    def get_groups(self) -> list[list[Row]]:
        """Return the groups of rows that are ranked against each other."""
        return [list(rows) for _, rows in groupby(self.rows, get_group_key)]

    def build_tables(self) -> list[Table]:
        """Build one table for each group."""
        return [self._build_table(rows) for rows in self.get_groups()]

    def iter_notes(self) -> Iterator[str]:
        """Yield the remarks that follow the tables."""
        if not self.rows:
            yield f"No row yet. To add one: {self._format_example_command()}"
        if not self.protocol.pins_samples:
            pinning = f"pinned their hash, {self.rows[0]['test_set']}" if self.rows else "will pin their hash"
            yield f"The protocol pins classes and counts, not the test images; the first submission {pinning}."
        if any(row["claimed"] for row in self.rows):
            yield f"{CLAIM_MARK} How it was trained is the submitter's statement, and was not recorded by osrbench."
        for name, reason in dict.fromkeys((row["name"], get_unranked_reason(row, self.protocol)) for row in self.rows):
            if reason:
                yield f"{name} has no rank: {reason}."

    def to_text(self) -> str:
        """Format the tables and notes for a terminal."""
        tables = [f"{table.title}\n{table.to_text()}" for table in self.build_tables()]
        return "\n".join([self.title, *tables, *self.iter_notes()])

    def _build_short_tables(self) -> list[Table]:
        return [self._build_table(rows[:MAX_DISPLAYED_ROWS]) for rows in self.get_groups()]

    def _build_table(self, rows: Sequence[Row]) -> Table:
        subset_columns = [
            column for column in rows[0] if column.startswith("auroc_") or column.endswith(f"_{UNLABELLED_SUBSET}")
        ]
        candidates = [*SHOWN_METRICS, *(column for column in subset_columns if not column.endswith("_sd"))]
        columns = [column for column in candidates if any(row.get(column) for row in rows)]
        budget = rows[0]["budget"]
        if any(map(is_proxy, rows)):
            budget += f" (a {PROXY_CAVEAT}, not the papers' setting)"
        pretraining = rows[0]["pretraining"]
        if rows[0]["image_size"]:
            pretraining += f" at {rows[0]['image_size']} pixels"
        title = f"Budget {budget}; pretraining: {pretraining}; checkpoint: {rows[0]['checkpoint_rule']}"
        if rows[0]["members"] != "1":
            title += f"; ensembles of {rows[0]['members']}"
        cells = []
        for row in rows:
            metric_cells = [join_mean_and_std(row[column], row[f"{column}_sd"]) for column in columns]
            cells.append([row["rank"], format_row_name(row), row["rule"], row["seeds"], *metric_cells])
        return Table(title, [*TEXT_COLUMNS, *map(get_column_heading, columns)], cells, len(TEXT_COLUMNS))

    def _format_example_command(self) -> str:
        protocol = self.protocol
        budget = "cpu" if protocol.demonstrates else "paper"
        data_option = " --data DIR" if SOURCES[protocol.source].requires_data else ""
        return (
            f"osrbench eval --method {protocol.task_spec.reference_method} --protocol {protocol.name} "
            f"--budget {budget} --seeds 0,1,2{data_option} --out run && osrbench submit run --name NAME"
        )


def get_column_heading(column: str) -> str:
    """Return the heading that readers see for a metric's column."""
    metric, subset = split_metric_column(column)
    return METRIC_HEADINGS[metric] if subset == "all" else f"{METRIC_HEADINGS[metric]}, {subset.replace('-', ' ')}"


def format_row_name(row: Row) -> str:
    """Return a row's name, marked if any of its provenance is claimed."""
    return f"{row['name']} {CLAIM_MARK}" if row["claimed"] else row["name"]


def get_packaged_directory() -> LeaderboardDirectory:
    """Return the tables that came with the package."""
    return LeaderboardDirectory(get_package_data_dir("leaderboards"))


def load_all_views(directory: LeaderboardDirectory, *, with_packaged: bool = False) -> list[LeaderboardView]:
    """Read every protocol's table, with the demonstration protocols and then the empty tables last."""
    views = [LeaderboardView.load(directory, name, with_packaged=with_packaged) for name in PROTOCOLS]
    return sorted(views, key=lambda view: (not view.rows, view.protocol.demonstrates is not None))


def load(protocol: str, leaderboards: PathLike | None = None) -> LeaderboardView:
    """Read one protocol's leaderboard.

    Args:
        protocol: The protocol's name.
        leaderboards: The leaderboards directory. The default is the packaged tables, with any rows in `./leaderboards`.

    Returns:
        The leaderboard, which displays as short tables and has `to_frame`.

    Raises:
        InputError: If the protocol or the directory does not exist, or the table is corrupt.
    """
    return LeaderboardView.load(_open_directory(leaderboards), protocol, with_packaged=leaderboards is None)


def show(protocol: str | None = None, leaderboards: PathLike | None = None) -> str:
    """Format the leaderboards for a terminal, as `osrbench leaderboard show` does.

    Args:
        protocol: One protocol, which is shown with the results that papers report. The default is every table.
        leaderboards: The leaderboards directory. The default is the packaged tables, with any rows in `./leaderboards`.

    Returns:
        The text.

    Raises:
        InputError: If the protocol or the directory does not exist, or a table is corrupt.
    """
    if protocol is None:
        views = load_all_views(_open_directory(leaderboards), with_packaged=leaderboards is None)
        return "\n\n".join(view.to_text() for view in views)
    view = load(protocol, leaderboards)
    table, publications = view.reported
    if not publications:
        return view.to_text()
    citations = [f"{publication.name}: {publication.caveat} {publication.url}" for publication in publications]
    return "\n".join([view.to_text(), "", table.title, table.to_text(), *citations])


def format_overview(directory: LeaderboardDirectory) -> str:
    """Format every table as one Markdown document."""
    sections = [
        "# Leaderboards\n",
        "Written by `osrbench leaderboard build`. Figures are percentages; ± is over seeds.\n",
    ]
    for view in load_all_views(directory):
        sections.append(f"## {view.title}\n")
        sections += [table.to_markdown(heading_level=3) for table in view.build_tables()]
        sections += [f"{escape_markdown(note)}\n" for note in view.iter_notes()]
        table, publications = view.reported
        if publications:
            citations = "".join(f"- [{name}]({url}): {caveat}\n" for name, url, caveat in publications)
            body = f"{table.to_markdown(heading_level=3)}\n{citations}"
            sections.append(f"<details><summary>Published figures</summary>\n\n{body}\n</details>\n")
    return "\n".join(sections)


def _open_directory(leaderboards: PathLike | None) -> LeaderboardDirectory:
    return LeaderboardDirectory(DEFAULT_DIRECTORY) if leaderboards is None else LeaderboardDirectory.open(leaderboards)
