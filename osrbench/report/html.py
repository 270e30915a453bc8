"""Writing a run's report."""

import base64
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.evaluation import Record
from osrbench.evaluation.predictions import EVALUATION_SUBSET
from osrbench.evaluation.rule_selection import parse_rule_specs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.report import tables
from osrbench.report.console import format_notes
from osrbench.report.rendering import PALETTE, render_template
from osrbench.utils.filesystem import PathLike, atomic_directory

DEFAULT_RULE_COUNT = 6
DEFAULT_DIRECTORY_NAME = "report"
PAGE_FILE = "report.html"
PNG_DPI = 160
CSS_PIXELS_PER_INCH = 100


def report(run: PathLike, *, rules: str | Sequence[str] = (), out: PathLike | None = None) -> Path:
    """Write a run's page, its figures as PNG and PDF, and its tables, as `osrbench report` does.

    Args:
        run: The run's directory. Curves and histograms show its first seed.
        rules: The rules that the figures show. The default is the run's first six, led by its primary rule.
        out: A new directory. The default is `report` in the run's directory.

    Returns:
        The path of the page.

    Raises:
        InputError: If `run` is not a finished run, it lacks one of `rules`, or `out` is not empty.
    """
    run_directory = RunDirectory(Path(run))
    record = run_directory.load_record()
    output_directory = Path(out or run_directory.path / DEFAULT_DIRECTORY_NAME)
    requested_rules = list(parse_rule_specs(rules))
    plotted_rules = _select_plotted_rules(record, requested_rules)
    all_tables = (
        tables.build_main_table(record, record.counts.keys() - record.hops()),
        tables.build_hop_table(record),
        tables.build_threshold_table(record),
        tables.build_classifier_table(record),
    )
    shown_tables = [table for table in all_tables if table.rows]

    with atomic_directory(output_directory) as temp_path:
        page = render_template(
            "osrbench.report",
            "report.html.jinja",
            record=record,
            run_name=run_directory.path.resolve().name,
            headline=record.result("auroc") if plotted_rules else None,
            tables=shown_tables,
            figures=_write_figures(temp_path, run_directory, record, plotted_rules) if plotted_rules else [],
            notes=format_notes(record),
        )
        contents = {
            PAGE_FILE: page,
            "results.csv": tables.format_results_csv(record),
            "results.md": "\n".join(table.to_markdown() for table in shown_tables),
            "results.tex": "\n".join(table.to_latex() for table in shown_tables),
        }
        for file_name, content in contents.items():
            (temp_path / file_name).write_text(content, encoding="utf-8", newline="")
    return output_directory / PAGE_FILE


def get_or_write_report(run: Path) -> Path:
    """Return the page in a run's own directory, after writing the report if it is not there."""
    path = run / DEFAULT_DIRECTORY_NAME / PAGE_FILE
    return path if path.exists() else report(run)


def _select_plotted_rules(record: Record, requested_rules: list[str]) -> list[str]:
    for rule in requested_rules:
        if rule not in record.rules:
            raise make_unknown_name_error("rule in the run named", rule, record.rules)
    if len(requested_rules) > len(PALETTE):
        raise ConfigError(
            f"The figures can distinguish {len(PALETTE)} rules, got {len(requested_rules)}; give fewer `rules`."
        )
    return requested_rules or sorted(record.rules, key=lambda rule: rule != record.primary_rule)[:DEFAULT_RULE_COUNT]


def _write_figures(
    directory: Path, run_directory: RunDirectory, record: Record, rules: list[str]
) -> list[dict[str, str]]:
    """Save each figure as PNG and PDF, and return what the page needs to embed it."""
    from matplotlib import rc_context

    from osrbench.report.figures import RC_PARAMS, iter_figures
    from osrbench.report.training_figures import plot_gradient_conflicts, plot_training_curves

    seed = record.seeds[0]
    embedded_figures = []
    with rc_context(RC_PARAMS):
        figures = list(iter_figures(record, run_directory.load_predictions(seed)[EVALUATION_SUBSET], rules))
        metrics_path = run_directory.get_metrics_path(seed)
        if metrics_path.exists() and len(history := pd.read_csv(metrics_path)):
            figures.append(plot_training_curves(history))
        log_path = run_directory.get_log_path(seed)
        if log_path.exists() and "conflicts_before" in (log := pd.read_csv(log_path)):
            figures.append(plot_gradient_conflicts(log))
        for name, title, caption, figure in figures:
            png_path = directory / f"{name}.png"
            figure.savefig(png_path, dpi=PNG_DPI)
            figure.set_layout_engine("none")  # Reuse the layout, which takes most of the time.
            figure.savefig(png_path.with_suffix(".pdf"))
            embedded_figures.append(
                {
                    "title": title,
                    "caption": caption,
                    "png": base64.b64encode(png_path.read_bytes()).decode(),
                    "width": f"{figure.get_figwidth() * CSS_PIXELS_PER_INCH:.0f}",
                }
            )
    return embedded_figures
