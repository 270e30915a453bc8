"""The `compare`, `report`, `table` and `residual` commands."""

from typing import Any

import click


@click.command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--rules", metavar="RULE[,RULE]", help="For both, or for each. Default: each one's primary rule.")
@click.option("--metrics", metavar="NAME,NAME", help="Default: AUROC by hop, and the accuracies.")
@click.option("--bootstrap", type=int, metavar="N", help="The most jackknife replicates. Default: 1000.")
@click.option("--protocol", metavar="NAME", help="For outputs files: as in eval.")
@click.option("--split", metavar="DIR", help="For outputs files: as in eval.")
@click.option("--data", metavar="DIR", help="For outputs files: as in eval.")
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
def compare_command(first: str, second: str, as_json: bool, **options: Any) -> None:
    """Test whether two runs differ.

    A and B are directories that eval wrote, or outputs files, for the same samples. To compare two rules, give one
    directory twice.
    """
    from osrbench.evaluation import compare
    from osrbench.report.console import format_comparison
    from osrbench.utils.filesystem import to_json

    comparison = compare(first, second, **{name: value for name, value in options.items() if value is not None})
    click.echo(to_json(comparison.to_dict()).rstrip() if as_json else format_comparison(comparison))


@click.command("report")
@click.argument("run", metavar="RUN_DIR")
@click.option("--rules", metavar="A,B", default="", help="The rules in the figures. Default: the run's first six.")
@click.option("--out", metavar="DIR", help="A new directory. Default: report, in the run's directory.")
def report_command(run: str, rules: str, out: str | None) -> None:
    """Write a run's page, figures and tables.

    The figures are PNG and PDF files, and the tables CSV, Markdown and LaTeX.
    """
    from osrbench.report import report

    click.echo(f"The report is {report(run, rules=rules, out=out)}")


@click.command("table")
@click.argument("sources", metavar="RUN_DIR...", nargs=-1, required=True)
@click.option(
    "--format", "table_format", type=click.Choice(["latex", "markdown", "csv"], case_sensitive=False), default="latex"
)
@click.option(
    "--metrics",
    metavar="A,B",
    default="",
    help="The columns. Default: accuracy and AUROC by hop, or clustering accuracy.",
)
@click.option("--rules", metavar="A,B", default="", help="The rules to keep. Default: all.")
@click.option("--leaderboards", metavar="DIR", help="Default: the packaged tables, with any rows in ./leaderboards.")
def table_command(sources: tuple[str, ...], table_format: str, **options: Any) -> None:
    """Print runs and leaderboard rows as one table for a paper.

    In place of a run, PROTOCOL gives all rows of its leaderboard, and PROTOCOL:NAME one of them.
    """
    from osrbench.leaderboard import format_results

    click.echo(format_results(sources, format=table_format, **options), nl=False)


@click.command("residual")
@click.argument("run", metavar="RUN_DIR")
@click.option("--dimensions", type=int, metavar="K", help="Leading directions to keep. Default: the number of classes.")
def residual_command(run: str, dimensions: int | None) -> None:
    """Estimate how far known classes helped a discovery run.

    It reads the novel labels, so it explains the run afterwards, and must not be used to tune it.
    """
    from osrbench.analysis import estimate_from_run
    from osrbench.utils.text import format_table

    rows = []
    for class_name, image_count, *values in estimate_from_run(run, dimensions).itertuples():
        rows.append([str(class_name), f"{image_count:,}", *(f"{value:.3f}" for value in values)])
    header = ["novel class", "images", "residual per image", "ignorance", "covered by known"]
    click.echo(format_table(header, rows, text_column_count=1))
    click.echo("These are estimates from the run's features, in place of the eigenvectors of the true graph.")
