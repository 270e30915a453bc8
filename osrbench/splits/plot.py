"""Bar charts of a split's classes and images by hop."""

from pathlib import Path

from osrbench.errors import ConfigError, format_list
from osrbench.splits.split import Split
from osrbench.splits.summary import count_by_hop
from osrbench.utils.filesystem import PathLike, atomic_file

PLOT_EXTENSIONS = (".png", ".pdf", ".svg")


def check_plot_path(path: Path) -> None:
    """Check that `path` is a new file in a supported format."""
    if path.suffix.lower() not in PLOT_EXTENSIONS:
        raise ConfigError(f"A plot's name must end in one of {format_list(PLOT_EXTENSIONS)}, got {path.name!r}.")
    if path.exists():
        raise ConfigError(f"{path} exists already; remove it, or choose another name.")


def plot_hops(split: Split, path: PathLike) -> None:
    """Plot the number of classes and of test images at each hop.

    Args:
        split: The split.
        path: A new PNG, PDF or SVG file.

    Raises:
        ConfigError: If `path` exists or has another extension.
    """
    from matplotlib.figure import Figure

    path = Path(path)
    check_plot_path(path)
    table = count_by_hop(split)
    panel_count = len(table.columns)
    figure = Figure(figsize=(4.8 * panel_count, 3.4), layout="constrained")
    for axes, (name, counts) in zip(figure.subplots(1, panel_count, squeeze=False)[0], table.items(), strict=True):
        labels = [str(hop or "known") for hop in counts.index]
        colors = ["tab:blue" if hop else "tab:gray" for hop in counts.index]
        axes.bar_label(axes.bar(labels, counts.tolist(), color=colors), fmt="{:,.0f}", fontsize=8)
        axes.set(xlabel="hop from the known classes", ylabel=name)
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{split.task} split of {split.source}")
    with atomic_file(path) as temp_path:
        figure.savefig(temp_path, format=path.suffix[1:].lower(), dpi=150)
