"""The `tune` and `rescore` commands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from osrbench.cli.evaluate import convert_options, eval_command, select_mode
from osrbench.cli.messages import replace_parameters
from osrbench.errors import ConfigError

if TYPE_CHECKING:
    from osrbench.tuning import TuningResult

# The options of `eval` that do not apply to `tune`, or that it describes in its own way.
EVAL_ONLY_OPTIONS = ("protocol", "split", "rules", "on", "bootstrap", "tensorboard", "report", "out", "as_json")


@click.command("tune", params=[option for option in eval_command.params if option.name not in EVAL_ONLY_OPTIONS])
@click.option("--split", metavar="DIR", required=True, help="A directory from make-splits --validation.")
@click.option("--grid", metavar="KEY=A,B,C", multiple=True, required=True, help="A setting's values. May be repeated.")
@click.option(
    "--rules", metavar="RULE", help="The rule to tune. Default: the one that the keys imply, or the method's."
)
@click.option("--metric", metavar="NAME", help="Default: auroc for a rule, and the task's primary metric for a method.")
@click.option("--out", metavar="DIR", help="The search's directory, where it resumes. Default: a new one in runs/.")
@click.option("--json", "as_json", is_flag=True, help="Print the trials, and nothing else, to standard output.")
def tune_command(
    split: str,
    grid: tuple[str, ...],
    rules: str | None,
    metric: str | None,
    out: str | None,
    as_json: bool,
    **raw_options: Any,
) -> None:
    """Search a rule's or a method's settings on validation unknowns.

    It reads no test result, and prints the command that evaluates the best setting.
    """
    options = {name: value for name, value in raw_options.items() if value not in (None, ())}
    mode = select_mode(options)
    target = options.pop(mode)

    from osrbench.evaluation.run_directory import make_run_directory_path
    from osrbench.tuning import tune
    from osrbench.utils.filesystem import to_json

    result = tune(
        _parse_grid(grid),
        split=split,
        out=out or make_run_directory_path("tune"),
        rules=rules,
        metric=metric,
        options=convert_options(mode, options),
        **{mode: target},
    )
    click.echo(to_json(result.to_dict()).rstrip() if as_json else _format_result(result))


@click.command("rescore")
@click.argument("run", metavar="RUN_DIR")
@click.option("--rules", metavar="all|A,B:KEY=VALUE", required=True, help="The rules to add, as in eval.")
@click.option("--out", metavar="DIR", help="A new directory for the extended run. Default: one in runs/.")
@click.option("--json", "as_json", is_flag=True, help="Print the record, and nothing else, to standard output.")
def rescore_command(run: str, rules: str, out: str | None, as_json: bool) -> None:
    """Add rules to a finished run, for all its seeds, without training again."""
    from osrbench.evaluation.run_directory import make_run_directory_path
    from osrbench.report.console import format_record
    from osrbench.tuning import rescore
    from osrbench.utils.filesystem import to_json

    record = rescore(run, rules, out=out or make_run_directory_path("rescore"))
    click.echo(to_json(record.to_dict()).rstrip() if as_json else replace_parameters(format_record(record)))
    click.echo(f"Saved in {record.directory}", err=as_json)


def _parse_grid(assignments: Sequence[str]) -> dict[str, list[str]]:
    from osrbench.settings import parse_assignments

    grid = parse_assignments(assignments)
    if len(grid) < len(assignments):
        raise ConfigError("A key is in two --grid options; list all its values in one, separated by commas.")
    return {key: [value.strip() for value in text.split(",") if value.strip()] for key, text in grid.items()}


def _format_result(result: "TuningResult") -> str:
    from osrbench.report.tables import METRIC_HEADINGS, format_percent
    from osrbench.utils.text import format_table

    def format_settings(settings: dict[str, object]) -> str:
        return " ".join(f"{key}={value}" for key, value in settings.items())

    header = ["settings", f"validation {METRIC_HEADINGS.get(result.metric, result.metric)}"]
    rows = [[format_settings(trial.settings), format_percent(trial.value) or "failed"] for trial in result.trials]
    lines = [format_table(header, rows, text_column_count=1)]
    lines += [f"{format_settings(trial.settings)}: {trial.failure}" for trial in result.trials if trial.failure]
    lines += [f"Best: {format_settings(result.best.settings)}", f"To evaluate it on the test set: {result.command}"]
    return "\n".join(lines)
