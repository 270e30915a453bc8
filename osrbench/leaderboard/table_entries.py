"""Reading runs, submissions and leaderboard rows into one form, so that they can share a table."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.evaluation import Record
from osrbench.evaluation.metric_estimates import NO_RULE
from osrbench.evaluation.record import Provenance
from osrbench.leaderboard.submission import MANIFEST_FILE, Submission
from osrbench.leaderboard.table import Row, build_submission_rows, is_metric_column, split_metric_column
from osrbench.leaderboard.views import format_row_name, load
from osrbench.report.published_names import format_method_name
from osrbench.splits import PROTOCOLS, get_protocol
from osrbench.utils.filesystem import PathLike
from osrbench.utils.text import normalize_name


class Setting(NamedTuple):
    """What entries must share to be compared with each other."""

    protocol: str
    budget: str
    pretraining: str
    members: str


class Percentage(NamedTuple):
    """A mean over seeds, and its sample standard deviation if there are several."""

    mean: float
    deviation: float | None


class TableEntry(NamedTuple):
    """The results of one rule of one run or row.

    Attributes:
        name: The method's or the row's name.
        origin: The directory's name, which distinguishes runs of one method.
        rule: The rule's name.
        setting: What it can be compared with.
        values: The results by metric and subset.
    """

    name: str
    origin: str
    rule: str
    setting: Setting
    values: Mapping[tuple[str, str], Percentage]


def read_entries(source: PathLike, leaderboards: PathLike | None) -> list[TableEntry]:
    """Read a run, a submission's directory, a protocol's rows, or the row `PROTOCOL:NAME`."""
    if isinstance(source, Record):
        return _convert_record(source)
    if Path(source, MANIFEST_FILE).is_file():
        submission = Submission.load(Path(source))
        return _convert_rows(build_submission_rows(submission, get_protocol(submission.protocol)), submission.protocol)
    protocol, _, name = os.fspath(source).partition(":")
    if Path(source).exists() or protocol not in PROTOCOLS:
        return _convert_record(Record.load(source))
    rows = load(protocol, leaderboards).rows
    if not rows:
        raise ConfigError(f"The leaderboard of {protocol} has no rows.")
    selected_rows = [row for row in rows if not name or normalize_name(row["name"]) == normalize_name(name)]
    if not selected_rows:
        raise make_unknown_name_error(f"row of {protocol} named", name, dict.fromkeys(row["name"] for row in rows))
    return _convert_rows(selected_rows, protocol)


def _convert_record(record: Record) -> list[TableEntry]:
    origin = record.directory.resolve().name if record.directory else ""
    data_name = record.protocol or " ".join(dict.fromkeys(f"split {key[:8]}" for key in record.split_hashes.values()))
    if not data_name:
        data_name = "{known:,} known and {unknown:,} unknown samples".format(**record.counts["all"])
    if record.evaluated_on != "test":
        data_name += f" ({record.evaluated_on})"
    pretraining = _format_pretraining(record.pretraining, record.image_size)
    setting = Setting(data_name, record.budget, pretraining, str(record.members))
    values_by_rule: dict[str, dict[tuple[str, str], Percentage]] = {rule: {} for rule in record.rules or [NO_RULE]}
    for (rule, subset, metric), result in record.means().items():
        deviation = None if result.deviation is None or record.deterministic else 100 * result.deviation
        values_by_rule.setdefault(rule, {})[metric, subset] = Percentage(100 * result.value, deviation)
    name = _format_run_name(record) or origin
    return [TableEntry(name, origin, rule, setting, values) for rule, values in values_by_rule.items()]


def _format_run_name(provenance: Provenance) -> str:
    if provenance.method is None:
        return ""
    name = format_method_name(provenance.method, provenance.base)
    changed = ", ".join(f"{key}={value}" for key, value in provenance.changed.items())
    return f"{name} ({changed})" if changed else name


def _convert_rows(rows: Iterable[Row], protocol: str) -> list[TableEntry]:
    entries = []
    for row in rows:
        values = {}
        for column, cell in row.items():
            if cell and is_metric_column(column) and not column.endswith("_sd"):
                deviation = row[f"{column}_sd"]
                values[split_metric_column(column)] = Percentage(float(cell), float(deviation) if deviation else None)
        pretraining = _format_pretraining(row["pretraining"], row["image_size"])
        setting = Setting(protocol, row["budget"], pretraining, row["members"])
        name = format_row_name(row).replace(f" [{row['budget']}]", "")  # The budget gets a column if it varies.
        entries.append(TableEntry(name, "leaderboard", row["rule"], setting, values))
    return entries


def _format_pretraining(pretraining: str, image_size: object) -> str:
    return f"{pretraining} at {image_size}" if image_size else pretraining
