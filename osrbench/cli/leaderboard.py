"""The `submit`, `template` and `leaderboard` commands."""

import click

from osrbench.errors import format_count

leaderboards_option = click.option(
    "--leaderboards", metavar="DIR", default="leaderboards", help="The tables' directory. Default: ./leaderboards."
)


@click.command("submit")
@click.argument("runs", metavar="RUN_DIR...", nargs=-1, required=True)
@click.option("--name", required=True, help="The name of the row.")
@click.option("--meta", metavar="FILE.toml", help="Links, notes and, for your own model, how it was trained.")
@leaderboards_option
def submit_command(runs: tuple[str, ...], name: str, meta: str | None, leaderboards: str) -> None:
    """Enter runs in their protocol's leaderboard.

    Their metrics are recomputed from the scores of each sample. Several directories may hold different seeds.
    """
    from osrbench.leaderboard import submit
    from osrbench.leaderboard.directory import DEFAULT_DIRECTORY, LeaderboardDirectory
    from osrbench.leaderboard.views import LeaderboardView

    submission_path = submit(runs, name, meta=meta, leaderboards=leaderboards)
    directory = LeaderboardDirectory.open(leaderboards)
    view = LeaderboardView.load(
        directory, submission_path.parent.name, with_packaged=directory.path == DEFAULT_DIRECTORY
    )
    click.echo(f"{view.to_text()}\nStored in {submission_path}")


@click.command("template")
@click.argument("protocol")
@click.option("--data", metavar="DIR", help="The dataset's directory. Default: download it to the cache.")
@click.option("--out", metavar="DIR", help="A new directory. Default: the protocol's name.")
def template_command(protocol: str, data: str | None, out: str | None) -> None:
    """Write what to fill in for a submission: ids, class order and metadata."""
    from osrbench.leaderboard.template import INSTRUCTIONS_FILE, template

    output_directory = template(protocol, out=out, data=data)
    click.echo(f"{(output_directory / INSTRUCTIONS_FILE).read_text(encoding='utf-8')}\nSaved in {output_directory}")


@click.group("leaderboard")
def leaderboard_group() -> None:
    """Show, rebuild, verify or compare within the leaderboards."""


@leaderboard_group.command("show")
@click.argument("protocol", required=False)
@click.option("--leaderboards", metavar="DIR", help="Default: the packaged tables, with any rows in ./leaderboards.")
def show_command(protocol: str | None, leaderboards: str | None) -> None:
    """Print every table, or one protocol's with the published results."""
    from osrbench.leaderboard import show

    click.echo(show(protocol, leaderboards))


@leaderboard_group.command("build")
@leaderboards_option
def build_command(leaderboards: str) -> None:
    """Write the tables and the site from the submissions."""
    from osrbench.leaderboard import build

    *table_paths, overview_path, site_path = build(leaderboards)
    click.echo(f"Wrote {len(table_paths)} tables, {overview_path} and {site_path}")


@leaderboard_group.command("compare")
@click.argument("protocol")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option(
    "--rules", metavar="RULE[,RULE]", default="", help="For both, or for each. Default: each one's primary rule."
)
@leaderboards_option
def compare_submissions_command(protocol: str, first: str, second: str, rules: str, leaderboards: str) -> None:
    """Test whether two submissions, given by name, differ."""
    from osrbench.leaderboard import compare
    from osrbench.report.console import format_comparison

    click.echo(format_comparison(compare(protocol, first, second, rules=rules, leaderboards=leaderboards)))


@leaderboard_group.command("verify")
@leaderboards_option
def verify_command(leaderboards: str) -> None:
    """Recompute every row, and fail on any difference."""
    from osrbench.leaderboard import verify

    click.echo(f"Recomputed {format_count(verify(leaderboards), 'submission')}; every result agrees.")
