"""The `flag` command."""

import sys
from typing import Any

import click

from osrbench.errors import format_count


@click.command("flag")
@click.argument("reference", metavar="REFERENCE_DIR|RUN_DIR")
@click.argument("photos", metavar="PHOTO_OR_DIR...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.csv", help="A new file, with a gallery beside it. Default: standard output.")
@click.option("--taxonomy", metavar="FILE", help="A table of the species and the ranks above them.")
@click.option("--ranks", metavar="COLUMN,COLUMN", help="The table's ranks, coarse to fine. Default: inferred.")
@click.option("--threshold", metavar="RULE", help="accept-90 catches more, with more false alarms. Default: accept-95.")
@click.option("--group-by", metavar="COLUMN", help="Marks the reference photos of one observation or site.")
@click.option("--metadata", metavar="FILE", help="The table for --group-by. Default: metadata.csv.")
@click.option("--features", metavar="FILE.npz", help="Also write every photo's features.")
@click.option("--model", metavar="NAME", help="As in eval. Default: DINOv2-S, or the run's.")
@click.option("--image-size", type=click.IntRange(8, 2048), metavar="N", help="The model's input size.")
@click.option("--rule", metavar="NAME", help="Default: plda, or the run's primary rule.")
@click.option(
    "--all-known/--no-all-known", default=None, help="Run: also learn its held-out classes. Default: if it had a probe."
)
@click.option("--data", metavar="DIR", help="Run: its images, if they have moved.")
@click.option("--device", metavar="NAME", help="cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
def flag_command(reference: str, photos: tuple[str, ...], out: str | None, **options: Any) -> None:
    """Flag the new photos that show none of the known species.

    REFERENCE_DIR has a directory of photos for each known species. RUN_DIR is that of an eval --model or --method.
    """
    from osrbench.inference import flag
    from osrbench.inference.flag_files import get_gallery_path
    from osrbench.utils.csv_io import write_dataframe

    result = flag(reference, photos, out=out, **options)
    if not out:
        write_dataframe(sys.stdout, result.table)
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in result.table["verdict"].value_counts().items())
    click.echo(
        f"{format_count(len(result.table), 'file')}: {counts}. "
        f"Unknown means that {result.rule} is below {result.threshold:.6g}.",
        err=not out,
    )
    if out:
        click.echo(f"The table is {out}, and the gallery {get_gallery_path(out)}")
