"""Ranking one protocol's submissions in a CSV table."""

import io
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

from osrbench.evaluation.predictions import EVALUATION_SUBSET
from osrbench.evaluation.record import MODIFIED_SUFFIX
from osrbench.evaluation.results import group_values_by_key
from osrbench.evaluation.thresholds import OTSU_ON_TEST
from osrbench.leaderboard.submission import Submission
from osrbench.report.tables import METRIC_HEADINGS, format_mean_and_std, sort_table_metrics
from osrbench.splits import Protocol
from osrbench.utils.csv_io import read_csv_records, write_csv
from osrbench.utils.filesystem import check_format_version, wrap_decode_errors
from osrbench.utils.text import normalize_name

FORMAT_VERSION = 2
# Rows are ranked together only where these are equal.
GROUP_COLUMNS = ("budget", "pretraining", "image_size", "checkpoint_rule", "members")
LEADING_COLUMNS = ("rank", "name", "method", "base", "rule", "primary_rule", *GROUP_COLUMNS, "threshold_rule", "seeds")
TRAILING_COLUMNS = (
    "caveat",
    "claimed",
    "changed",
    "command",
    "paper",
    "code",
    "notes",
    "test_set",
    "protocol_version",
    "format_version",
)
PER_SUBSET_METRICS = ("auroc", "aupr", "accuracy_all", "accuracy_old", "accuracy_new")
PROXY_CAVEAT = "frozen-feature proxy"
DETERMINISTIC = "deterministic"  # Stands in the seeds column for a result that no seed changes.
BUDGET_ORDER = ("paper", "short", "finetune", "last-block", "external", "cpu")

Row = dict[str, str]


def format_table_csv(protocol: Protocol, submissions: Iterable[Submission]) -> str:
    """Format one row for each submission and rule, with percentages and their standard deviations over seeds."""
    rows = rank_rows(
        [row for submission in submissions for row in build_submission_rows(submission, protocol)], protocol
    )
    ranking_column = get_metric_column(*protocol.ranked_by)
    columns = dict.fromkeys(column for row in rows for column in row) or [ranking_column, f"{ranking_column}_sd"]
    metric_columns = [column for column in columns if is_metric_column(column)]
    header = [*LEADING_COLUMNS, *metric_columns, *TRAILING_COLUMNS]
    buffer = io.StringIO()
    write_csv(buffer, header, ([row.get(column, "") for column in header] for row in rows))
    return buffer.getvalue()


def rank_rows(rows: Iterable[Row], protocol: Protocol) -> list[Row]:
    """Return copies of `rows` with their `rank` and `caveat`, sorted by group and then by the ranking metric."""
    ranking_column = get_metric_column(*protocol.ranked_by)
    sorted_rows = sorted(
        (row | {"rank": "", "caveat": _format_caveat(row, protocol)} for row in rows),
        key=lambda row: (get_group_key(row), -float(row.get(ranking_column) or -1), row["name"], row["rule"]),
    )
    ranked_rows = [row for row in sorted_rows if not get_unranked_reason(row, protocol)]
    for _, group in groupby(ranked_rows, get_group_key):
        rank_by_value: dict[str, int] = {}  # Equal values share a rank.
        for position, row in enumerate(group, start=1):
            row["rank"] = str(rank_by_value.setdefault(row[ranking_column], position))
    return sorted_rows


def read_table_rows(path: Path) -> list[Row]:
    """Read a CSV table, with the columns that were added since it was written. A missing file has no rows."""
    with wrap_decode_errors(path):
        rows = read_csv_records(path) if path.exists() else []
        for row in rows:
            check_format_version(path, int(row["format_version"]), FORMAT_VERSION)
        return [{"primary_rule": row["rule"], "image_size": "", "claimed": ""} | row for row in rows]


def get_metric_column(metric: str, subset: str) -> str:
    """Return the name of the column that holds a metric's mean on `subset`."""
    return metric if subset == "all" else f"{metric}_{subset}"


def split_metric_column(column: str) -> tuple[str, str]:
    """Return the metric and the subset whose mean a column holds."""
    if column in METRIC_HEADINGS:
        return column, "all"
    metric = max((name for name in METRIC_HEADINGS if column.startswith(f"{name}_")), key=len)
    return metric, column.removeprefix(f"{metric}_")


def is_metric_column(column: str) -> bool:
    """Return whether a column holds a metric's mean or standard deviation."""
    return column not in LEADING_COLUMNS + TRAILING_COLUMNS


def get_group_key(row: Row) -> tuple[Any, ...]:
    """Return what rows must share to be ranked against each other. It also orders the groups."""
    budget_index = BUDGET_ORDER.index(row["budget"]) if row["budget"] in BUDGET_ORDER else len(BUDGET_ORDER)
    return budget_index, *(str(normalize_name(row[column])) for column in GROUP_COLUMNS)


def is_proxy(row: Row) -> bool:
    """Return whether `row` is a reference run that trained on frozen features."""
    return bool(row["command"]) and row["pretraining"].startswith("frozen ")


def get_unranked_reason(row: Row, protocol: Protocol) -> str | None:
    """Return why `row` cannot be ranked, or None if it can."""
    required_seeds = " ".join(map(str, protocol.seeds))
    ranking_column = get_metric_column(*protocol.ranked_by)
    if row["seeds"] not in (required_seeds, DETERMINISTIC):
        return f"needs the seeds {required_seeds}"
    if not row.get(ranking_column):
        return f"needs {ranking_column}"
    if row["budget"].endswith(MODIFIED_SUFFIX):
        return "its budget was modified"
    if row["threshold_rule"] == OTSU_ON_TEST:
        return "its threshold was fitted on test data"
    return None


def _format_caveat(row: Row, protocol: Protocol) -> str:
    caveats = [PROXY_CAVEAT] if is_proxy(row) else []
    if row["claimed"]:
        caveats.append(f"claimed by the submitter: {row['claimed']}")
    if reason := get_unranked_reason(row, protocol):
        caveats.append(f"no rank: {reason}")
    return "; ".join(caveats)


def build_submission_rows(submission: Submission, protocol: Protocol) -> list[Row]:
    """Return one row for each of a submission's rules, without a rank."""
    seeds = submission.get_distinct_seeds()
    is_one_result = submission.deterministic and protocol.has_fixed_split and len(seeds) == 1
    shared_cells = {
        column: str(getattr(submission, column, None) or "") for column in LEADING_COLUMNS + TRAILING_COLUMNS
    }
    shared_cells |= {
        "seeds": DETERMINISTIC if is_one_result else " ".join(map(str, seeds)),
        "claimed": " ".join(submission.claimed),
        "changed": " ".join(f"{key}={value}" for key, value in submission.changed.items()),
        "test_set": submission.test_sets[EVALUATION_SUBSET],
        "format_version": str(FORMAT_VERSION),
    }
    values = group_values_by_key(result for result in submission.results if result.seed in seeds)
    rows = []
    for rule in dict.fromkeys(result.rule for result in submission.results):
        available = [(subset, metric) for result_rule, subset, metric in values if result_rule == rule]
        overall_metrics = sort_table_metrics([metric for subset, metric in available if subset == "all"])
        shown = [("all", metric) for metric in overall_metrics]
        shown += [(subset, metric) for subset, metric in available if subset != "all" and metric in PER_SUBSET_METRICS]
        row = shared_cells | {"rule": rule}
        for subset, metric in shown:
            column = get_metric_column(metric, subset)
            row[column], row[f"{column}_sd"] = format_mean_and_std(values[rule, subset, metric])
        rows.append(row)
    return rows
