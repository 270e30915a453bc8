"""The `sweep` command."""

from collections.abc import Sequence

import click

from osrbench.cli.leaderboard import leaderboards_option
from osrbench.errors import ConfigError, TrainingError, format_count


@click.command("sweep")
@click.argument("file", metavar="FILE.toml")
@click.option("--data", metavar="[SOURCE=]DIR", multiple=True, help="The data's directory, or one for each source.")
@click.option("--out", metavar="DIR", help="The runs' directory. Default: runs/FILE.")
@click.option("--shard", metavar="I/N", help="Every Nth job from index I. Default: that of a Slurm array's task.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Concurrent jobs. Default: one for each GPU.")
@click.option("--submit/--no-submit", default=True, help="Enter the finished runs in the tables. Default: yes.")
@click.option("--list", "list_only", is_flag=True, help="Print each job's command, and run nothing.")
@leaderboards_option
def sweep_command(
    file: str,
    data: tuple[str, ...],
    out: str | None,
    shard: str | None,
    workers: int | None,
    submit: bool,
    list_only: bool,
    leaderboards: str,
) -> None:
    """Run methods x protocols x seeds, and fill the tables.

    Repeating the command skips finished jobs and resumes the others.
    """
    from osrbench.sweep import sweep
    from osrbench.sweep.jobs import read_jobs

    if list_only:
        click.echo("\n".join(job.command.to_shell() for job in read_jobs(file)))
        return
    result = sweep(
        file,
        out=out,
        data=_parse_data_options(data),
        shard=shard,
        workers=workers,
        leaderboards=leaderboards if submit else None,
    )
    click.echo(f"Finished: {format_count(len(result.finished), 'job')}.")
    if result.failed:
        reasons = "\n".join(f"  {job}: {reason}" for job, reason in result.failed.items())
        raise TrainingError(
            f"{format_count(len(result.failed), 'job')} failed; repeat the command to try again.\n{reasons}"
        )


def _parse_data_options(values: Sequence[str]) -> str | dict[str, str] | None:
    from osrbench.data import SOURCES

    data_by_source = {}
    for value in values:
        source, _, directory = value.partition("=")
        if directory and source in SOURCES:
            data_by_source[source] = directory
    if len(data_by_source) == len(values):
        return data_by_source or None
    if len(values) > 1:
        raise ConfigError("Give --data once as a directory, or once for each source, as SOURCE=DIR.")
    return values[0]
