"""One table for a paper, from any runs and leaderboard rows."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.evaluation.predictions import UNLABELLED_SUBSET
from osrbench.evaluation.rule_selection import parse_rule_specs
from osrbench.leaderboard.table import get_metric_column
from osrbench.leaderboard.table_entries import Percentage, Setting, TableEntry, read_entries
from osrbench.metrics import MINIMIZED_METRICS
from osrbench.report.published_names import format_rule_name
from osrbench.report.table import Table
from osrbench.splits import PROTOCOLS
from osrbench.utils.csv_io import write_csv
from osrbench.utils.filesystem import PathLike

FORMATS = ("latex", "markdown", "csv")
CLUSTERING_METRICS = ("accuracy_all", "accuracy_old", "accuracy_new")
DETECTION_METRICS = ("auroc", "aupr", "aupr_in", "fpr95", "oscr")
HEADINGS = {
    "closed_set_accuracy": "Acc.",
    "balanced_accuracy": "Bal. acc.",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "aupr_in": "AUPR-in",
    "fpr95": "FPR95",
    "oscr": "OSCR",
    "accuracy_all": "All",
    "accuracy_old": "Old",
    "accuracy_new": "New",
}
MISSING_CELL = "\N{EN DASH}"

Column = tuple[str, str]  # The metric and the subset.


def format_results(
    sources: PathLike | Sequence[PathLike],
    *,
    format: str = "latex",
    metrics: str | Sequence[str] = (),
    rules: str | Sequence[str] = (),
    leaderboards: PathLike | None = None,
) -> str:
    """Join runs and leaderboard rows into one table, as `osrbench table` does.

    The best value of a column is bold, among the entries that share a protocol, a budget, their pretraining and their
    ensemble size.

    Args:
        sources: Runs or their records, submissions' directories, protocols' names, or rows as `PROTOCOL:NAME`.
        format: "latex", "markdown" or "csv".
        metrics: The columns. A detection metric also gets one for each hop. The default depends on the task.
        rules: The rules to keep. The default is all of them.
        leaderboards: The leaderboards directory. The default is the packaged tables, with any in `./leaderboards`.

    Returns:
        The table's text.

    Raises:
        InputError: If a source cannot be read, or no entry has a requested metric or rule.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    source_list = [sources] if isinstance(sources, str | os.PathLike) else sources
    entries = [entry for source in source_list for entry in read_entries(source, leaderboards)]
    if not entries:
        raise ConfigError("`sources` is empty; give at least one run.")
    entries = _select_rules(entries, list(parse_rule_specs(rules)))
    settings = list(dict.fromkeys(entry.setting for entry in entries))
    entries.sort(key=lambda entry: settings.index(entry.setting))
    columns = _select_columns(entries, [metric.casefold() for metric in parse_rule_specs(metrics)])
    labels = _build_labels(entries)
    if format == "csv":
        return _format_csv(entries, labels, columns)
    table = _build_table(entries, labels, columns)
    return table.to_latex_float() if format == "latex" else table.to_markdown(heading_level=0)


def _select_rules(entries: list[TableEntry], rules: Sequence[str]) -> list[TableEntry]:
    available_rules = dict.fromkeys(entry.rule for entry in entries)
    for rule in rules:
        if rule not in available_rules:
            raise make_unknown_name_error("rule in these runs named", rule, available_rules)
    return [entry for entry in entries if not rules or entry.rule in rules]


def _select_columns(entries: Sequence[TableEntry], metrics: Sequence[str]) -> list[Column]:
    subsets_by_metric: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in entries:
        for metric, subset in entry.values:
            subsets_by_metric[metric][subset] = None
    columns = []
    for metric in metrics or _get_default_metrics(entries):
        subsets = list(subsets_by_metric.get(metric, ()))
        if metrics and not subsets:
            raise make_unknown_name_error("metric in these runs named", metric, subsets_by_metric)
        if metric not in DETECTION_METRICS:
            subsets = [subset for subset in (UNLABELLED_SUBSET, "all") if subset in subsets][:1]
        columns += [(metric, subset) for subset in subsets]
    return columns


def _get_default_metrics(entries: Sequence[TableEntry]) -> Sequence[str]:
    columns = {column for entry in entries for column in entry.values}
    if any(subset == UNLABELLED_SUBSET for _, subset in columns):
        return [metric for metric in CLUSTERING_METRICS if (metric, UNLABELLED_SUBSET) in columns]
    protocols = [PROTOCOLS[entry.setting.protocol] for entry in entries if entry.setting.protocol in PROTOCOLS]
    metrics = ["closed_set_accuracy", *(protocol.task_spec.primary_metric for protocol in protocols), "auroc"]
    if all(subset == "all" for _, subset in columns):
        metrics.append("fpr95")
    return list(dict.fromkeys(metrics))


def _build_labels(entries: Sequence[TableEntry]) -> dict[str, list[str]]:
    """Return the text columns by heading: the rule, the method, and each part of the setting that varies."""
    labels = {}
    for field_name in Setting._fields:
        values = [getattr(entry.setting, field_name) for entry in entries]
        if len(set(values)) > 1:
            labels[field_name.capitalize()] = values
    origins: dict[tuple[Setting, str, str], set[str]] = defaultdict(set)
    for entry in entries:
        origins[entry.setting, entry.name, entry.rule].add(entry.origin)
    ambiguous_names = {name for (_, name, _), name_origins in origins.items() if len(name_origins) > 1}
    labels["Method"] = [
        f"{entry.name} ({entry.origin})" if entry.name in ambiguous_names else entry.name for entry in entries
    ]
    labels["Rule"] = [format_rule_name(entry.rule) for entry in entries]
    return labels


def _format_csv(entries: Sequence[TableEntry], labels: dict[str, list[str]], columns: Sequence[Column]) -> str:
    header = [heading.lower() for heading in labels]
    for column in columns:
        header += [get_metric_column(*column), f"{get_metric_column(*column)}_sd"]
    rows = []
    for entry, *texts in zip(entries, *labels.values(), strict=True):
        numbers = [number for column in columns for number in entry.values.get(column, (None, None))]
        rows.append([*texts, *("" if number is None else round(number, 2) for number in numbers)])
    buffer = io.StringIO()
    write_csv(buffer, header, rows)
    return buffer.getvalue()


def _build_table(entries: Sequence[TableEntry], labels: dict[str, list[str]], columns: Sequence[Column]) -> Table:
    rows = [
        [*texts, *(_format_cell(entry.values.get(column)) for column in columns)]
        for entry, *texts in zip(entries, *labels.values(), strict=True)
    ]
    bold_cells = []
    block_starts = []
    for _, group in groupby(range(len(entries)), lambda index: entries[index].setting):
        indices = list(group)
        block_starts.append(indices[0])
        for column_index, column in enumerate(columns, start=len(labels)):
            means = {
                index: round(entries[index].values[column].mean, 1)
                for index in indices
                if column in entries[index].values
            }
            if len(set(means.values())) > 1:
                best = min(means.values()) if column[0] in MINIMIZED_METRICS else max(means.values())
                bold_cells += [(index, column_index) for index, mean in means.items() if mean == best]
    header = [*labels, *_format_headings(columns)]
    return Table(_format_caption(entries, labels, columns), header, rows, len(labels), bold_cells, block_starts[1:])


def _format_cell(value: Percentage | None) -> str:
    if value is None:
        return MISSING_CELL
    return f"{value.mean:.1f}" if value.deviation is None else f"{value.mean:.1f} ± {value.deviation:.1f}"


def _format_headings(columns: Sequence[Column]) -> list[str]:
    """Name a subset's column by the subset alone, if only one metric has such columns."""
    per_subset_metrics = _list_per_subset_metrics(columns)
    headings = []
    for metric, subset in columns:
        heading = HEADINGS.get(metric, metric.replace("_", " "))
        if subset not in ("all", UNLABELLED_SUBSET):
            subset_name = subset.replace("-", " ")
            heading = f"{heading}, {subset_name}" if len(per_subset_metrics) > 1 else subset_name.capitalize()
        headings.append(heading)
    return headings


def _list_per_subset_metrics(columns: Sequence[Column]) -> list[str]:
    return list(dict.fromkeys(metric for metric, subset in columns if subset not in ("all", UNLABELLED_SUBSET)))


def _format_caption(entries: Sequence[TableEntry], labels: dict[str, list[str]], columns: Sequence[Column]) -> str:
    caption = "Results" if "Protocol" in labels else f"Results on {entries[0].setting.protocol}"
    caption += ", in percent"
    if any(value.deviation is not None for entry in entries for value in entry.values.values()):
        caption += ", as the mean ± the standard deviation over seeds"
    per_subset_metrics = _list_per_subset_metrics(columns)
    if len(per_subset_metrics) == 1:
        caption += f". A subset's column holds its {HEADINGS[per_subset_metrics[0]]}"
    return f"{caption}. The best comparable result is in bold."
