"""Formatting records and comparisons for the terminal."""

from osrbench.evaluation.comparison import Comparison, ComparisonRow
from osrbench.evaluation.record import Record
from osrbench.report.table import Table
from osrbench.report.tables import (
    METRIC_HEADINGS,
    build_main_table,
    build_summary_table,
    build_threshold_table,
    format_percent,
)


def format_record(record: Record) -> str:
    """Format the primary rule's results and threshold, a short ranking of the rules, and the notes."""
    rule = record.primary_rule
    tables = [build_main_table(record, record.counts, rule), build_threshold_table(record, rule)]
    sections = [table.to_text() for table in tables if table.rows]
    if len(record.rules) > 1:
        ranking = build_summary_table(record)
        sections.append(f"{ranking.title}:\n{ranking.to_text()}")
    return "\n\n".join([*sections, "\n".join(format_notes(record))]).rstrip()


def format_notes(record: Record) -> list[str]:
    """Return the tables' legend, followed by the record's notes."""
    legend = "Metrics are percentages"
    if len(record.seeds) > 1:
        legend += f"; ± is the sample standard deviation over {len(record.seeds)} seeds"
    if any(result.low is not None for result in record.results):
        legend += "; brackets hold 95% intervals"
    notes = [f"{legend}."]
    if record.evaluated_on == "val":
        notes.append("These are results on the validation set.")
    return [*notes, *record.notes]


def format_comparison(comparison: Comparison) -> str:
    """Format a comparison's table and notes."""
    lines = [
        f"{label}: {name} ({rule})" for label, name, rule in zip("AB", comparison.names, comparison.rules, strict=True)
    ]
    header = ["subset", "metric", "verdict", "A", "B", "A - B [95% interval]", "p"]
    rows = [_format_comparison_row(row) for row in comparison.rows]
    lines.append(Table("", header, rows, text_column_count=3).to_text())
    if len(rows) > 1:
        lines.append(f"p is adjusted for the {len(rows)} rows, and the intervals are not.")
    return "\n".join([*lines, *comparison.notes])


def _format_comparison_row(row: ComparisonRow) -> list[str]:
    verdict = "not shown to differ"
    if row.real:
        verdict = "A is higher" if row.difference > 0 else "B is higher"
    return [
        row.subset,
        METRIC_HEADINGS.get(row.metric, row.metric),
        verdict,
        format_percent(row.first),
        format_percent(row.second),
        f"{100 * row.difference:+.2f} [{100 * row.low:+.2f}, {100 * row.high:+.2f}]",
        f"{row.p_value:.3f}" if row.p_value >= 0.001 else "<0.001",
    ]
