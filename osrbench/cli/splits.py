"""The `make-splits`, `audit` and `download` commands."""

import shlex
from pathlib import Path
from typing import Any

import click

from osrbench.cli.messages import replace_parameters
from osrbench.errors import DataFormatError, format_count
from osrbench.tasks import TASKS


@click.command("make-splits")
@click.argument("source")
@click.option("--task", metavar="|".join(TASKS), help="Default: osr for cub, inat2021, folder and hub; otherwise ossl.")
@click.option(
    "--data", metavar="PATH", help="The images' directory; for hub, an id or Parquet. CIFAR is downloaded without it."
)
@click.option("--seed", type=int, help="Default: 0, and for inat2021 the published 1.")
@click.option("--known", type=int, help="How many classes are known.")
@click.option("--unknown", metavar="NAME,NAME", help="Name the unknown classes yourself.")
@click.option(
    "--validation", is_flag=True, default=None, help="Hold out a set to tune on, with unknown classes of its own."
)
@click.option("--labels-per-class", type=int, help="ossl: labelled images for each known class. Default: 5.")
@click.option("--unlabelled", type=int, help="ossl: how many unlabelled images to draw. Default: all.")
@click.option("--outlier-share", type=float, help="ossl: the fraction of those that is of unknown classes.")
@click.option("--correlated", is_flag=True, default=None, help="ossl on CIFAR: known and unknown classes are alike.")
@click.option(
    "--outliers", metavar="SET,SET", help="ossl on CIFAR: also test on svhn, gaussian, uniform or a directory."
)
@click.option("--classes", metavar="hops|ssb", help="cub: which known classes. Default: hops, and for gcd ssb.")
@click.option("--labelled-percent", type=int, help="imagenet30: which published list, 1 or 5. Default: 1.")
@click.option("--taxon", help="inat2021: birds, insects, or any taxon, such as Mammalia.")
@click.option("--mini", is_flag=True, default=None, help="inat2021: train on train_mini.")
@click.option(
    "--download", is_flag=True, default=None, help="inat2021: fetch the annotation files (up to 290 MB), but no images."
)
@click.option(
    "--metadata",
    metavar="PATH",
    help="inat2021: the annotation files or a category table. imagenet30: the lists. folder: the table for --group-by.",
)
@click.option("--taxonomy", metavar="FILE", help="folder, hub: a CSV table of the classes and the ranks above them.")
@click.option(
    "--ranks", metavar="COLUMN,COLUMN", help="folder, hub: the table's ranks, coarse to fine. Default: inferred."
)
@click.option("--group-by", metavar="COLUMN", help="folder, hub: keep each group, such as a site, in one subset.")
@click.option("--test-share", type=float, help="folder, hub: the test fraction, without a test set. Default: 0.2.")
@click.option("--label-column", metavar="COLUMN", help="folder, hub: the column of classes. Default: label.")
@click.option("--config", metavar="NAME", help="hub: the dataset's configuration.")
@click.option("--revision", metavar="NAME", help="hub: a commit, branch or tag. The split pins its commit.")
@click.option("--out", metavar="DIR", help="The split's directory. Default: a new one in splits/.")
def make_splits_command(source: str, out: str | None, **options: Any) -> None:
    """Build a split of a dataset.

    SOURCE is a name from osrbench list sources. For your own data, it is folder or hub.
    """
    from osrbench.splits import make_split
    from osrbench.splits.protocols import get_default_split_name
    from osrbench.splits.summary import format_split_summary

    split = make_split(source, **options)
    output_directory = Path(out) if out else Path("splits", get_default_split_name(split))
    split.save(output_directory)
    click.echo(replace_parameters(format_split_summary(split)))
    click.echo(f"Saved in {output_directory}; use it with osrbench eval --split {shlex.quote(str(output_directory))}")


@click.command("audit")
@click.argument("split")
@click.option("--data", metavar="PATH", help="Where the images are. Default: where they were when the split was made.")
@click.option("--images/--no-images", default=True, help="Read every image, to find any that is in two subsets.")
@click.option("--plot", metavar="FILE", type=Path, help="Draw the classes and images by hop, as PNG, PDF or SVG.")
def audit_command(split: str, data: str | None, images: bool, plot: Path | None) -> None:
    """Check a split's hash, subsets, hops and images.

    It fails on a fault, but not on a flaw that is inherited from the published data.
    """
    from osrbench.splits import Split, audit, plot_hops
    from osrbench.splits.audit import FAULT
    from osrbench.splits.plot import check_plot_path

    if plot:
        check_plot_path(plot)
    findings = audit(split, data, images=images)
    for status, message in findings:
        click.echo(f"{status:9}  {replace_parameters(message)}")
    fault_count = sum(finding.status == FAULT for finding in findings)
    if fault_count:
        raise DataFormatError(
            f"{split} has {format_count(fault_count, 'fault')}; fix the data, and make the split again."
        )
    if plot:
        plot_hops(Split.load(split), plot)
        click.echo(f"Saved {plot}")


@click.command("download")
@click.argument("source")
@click.argument("parts", metavar="PART...", nargs=-1)
@click.option("--data", metavar="DIR", type=Path, required=True, help="The directory to put the images in.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
def download_command(source: str, parts: tuple[str, ...], data: Path, yes: bool) -> None:
    """Fetch a large dataset's images, after stating their size.

    For example: osrbench download cub --data DIR, or osrbench download inat2021 train_mini val --data DIR. Run it
    again to resume.
    """
    from osrbench.data import SOURCES
    from osrbench.data.archives import download_archives, find_missing_archives, get_total_size
    from osrbench.utils.text import format_gigabytes

    archives = find_missing_archives(source, parts, data)
    if archives:
        size = format_gigabytes(get_total_size(archives))
        click.echo(SOURCES.get_summaries()[source])
        click.echo(f"{' and '.join(archives)}: {size} to download, and as much again unpacked.")
        if not yes:
            click.confirm("Continue?", abort=True)
        download_archives(archives, data)
    click.echo(f"The images are in {data}; any archive there may be deleted.")
