"""The leaderboards as static pages that load no other resource."""

import base64
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from osrbench.leaderboard.table import Row, is_proxy
from osrbench.leaderboard.views import LeaderboardView, format_row_name
from osrbench.report.rendering import PALETTE, render_template
from osrbench.tasks import TASKS, TaskSpec

TEMPLATE_DIRECTORY = "site_templates"
PLOT_WIDTH = 420
PLOT_HEIGHT = 260


class PlotLine(NamedTuple):
    """One submission's line, with each point's x and y in pixels and its formatted value."""

    name: str
    color: str
    points: list[tuple[float, float, str]]


class HopPlot(NamedTuple):
    """A plot of AUROC by hop, with each tick's position in pixels and its label."""

    lines: list[PlotLine]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, int]]


class TaskOverview(NamedTuple):
    """One task's part of the front page.

    Attributes:
        task: The task.
        leaders: Each protocol that has a ranked result from real data and a real network, with its best such row.
        others: The other protocols.
        plot: The first leader's hop plot, if it has one.
    """

    task: TaskSpec
    leaders: list[tuple[LeaderboardView, Row]]
    others: list[LeaderboardView]
    plot: tuple[LeaderboardView, HopPlot] | None


def render_site(views: Sequence[LeaderboardView], *, has_manual: bool) -> dict[str, str]:
    """Return every page by file name. With `has_manual`, they link to the manual in the directory `manual`."""
    script = (Path(__file__).with_name(TEMPLATE_DIRECTORY) / "site.js").read_text(encoding="utf-8")

    def render_page(template_name: str, **context: object) -> str:
        return render_template(
            "osrbench.leaderboard",
            f"{TEMPLATE_DIRECTORY}/{template_name}.html.jinja",
            has_manual=has_manual,
            build_hop_plot=build_hop_plot,
            format_row_name=format_row_name,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            width=PLOT_WIDTH,
            height=PLOT_HEIGHT,
            zip=zip,
            **context,
        )

    pages = {f"{view.protocol.name}.html": render_page("protocol", view=view) for view in views}
    overviews = [_build_task_overview(task, views) for task in TASKS.values()]
    return pages | {"submit.html": render_page("submit"), "index.html": render_page("index", overviews=overviews)}


def _build_task_overview(task: TaskSpec, views: Sequence[LeaderboardView]) -> TaskOverview:
    leaders, others, plots = [], [], []
    for view in views:
        if view.protocol.task_spec is not task:
            continue
        # Only primary rules count, so that the best row is not also the best of many rules on the test set.
        groups = [
            [row for row in rows if row["rank"] and row["rule"] == row["primary_rule"] and not is_proxy(row)]
            for rows in view.get_groups()
        ]
        groups = [rows for rows in groups if rows]
        if view.protocol.demonstrates or not groups:
            others.append(view)
            continue
        leaders.append((view, max((rows[0] for rows in groups), key=lambda row: float(row[view.ranking_column]))))
        if plot := build_hop_plot(max(groups, key=len), view.hop_columns):
            plots.append((view, plot))
    return TaskOverview(task, leaders, others, plots[0] if plots else None)


def build_hop_plot(rows: Sequence[Row], hop_columns: Sequence[str]) -> HopPlot | None:
    """Plot the primary rule of each of the leading submissions, or return None if none has results by hop."""
    first_rows: dict[str, Row] = {}
    for row in rows:
        if row["rule"] == row["primary_rule"] and hop_columns and all(row[column] for column in hop_columns):
            first_rows.setdefault(row["name"], row)
    plotted_rows = list(first_rows.values())[: len(PALETTE)]
    if not plotted_rows:
        return None
    values = [float(row[column]) for row in plotted_rows for column in hop_columns]
    tick_step = 2 if max(values) - min(values) < 16 else 10
    low = tick_step * math.floor(min(values) / tick_step)
    high = tick_step * (math.floor(max(values) / tick_step) + 1)
    x_positions = {
        column: round(PLOT_WIDTH * (index + 0.5) / len(hop_columns), 1) for index, column in enumerate(hop_columns)
    }

    def get_y(value: float) -> float:
        return round(PLOT_HEIGHT * (high - value) / (high - low), 1)

    lines = []
    for row, color in zip(plotted_rows, PALETTE, strict=False):
        points = [(x, get_y(float(row[column])), row[column]) for column, x in x_positions.items()]
        lines.append(PlotLine(f"{format_row_name(row)}, {row['rule']}", color, points))
    x_ticks = [(x, column.removeprefix("auroc_").replace("-", " ")) for column, x in x_positions.items()]
    return HopPlot(lines, x_ticks, [(get_y(value), value) for value in range(low, high + 1, tick_step)])
