"""A protocol: a named, versioned recipe for a split, with one leaderboard."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from osrbench.splits.api import make_split
from osrbench.splits.split import Split
from osrbench.tasks import TaskSpec, get_task
from osrbench.utils.filesystem import PathLike, get_package_data_dir, read_manifest

HASHES_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Protocol:
    """A split for each seed. A correction to a protocol is a new version.

    Attributes:
        name: The protocol's identifier.
        task: The task's name.
        source: The source's name.
        options: The arguments of `make_split`. A `seed` among them gives the same split for every run.
        summary: A one-line description.
        origin: The work that defines it.
        version: Its version.
        seeds: The seeds that a ranked row needs.
        demonstrates: For a toy protocol, the real one that it stands in for.
        subset_sizes: The subsets' sizes, where the packaged hash covers the classes only.
        primary_subset: The subset that ranks its leaderboard, if it is not the task's.
    """

    name: str
    task: str
    source: str
    options: Mapping[str, Any]
    summary: str
    origin: str
    version: int = 1
    seeds: tuple[int, ...] = (0, 1, 2)
    demonstrates: str | None = None
    subset_sizes: Mapping[str, int] | None = None
    primary_subset: str | None = None

    @property
    def task_spec(self) -> TaskSpec:
        """The properties of the protocol's task."""
        return get_task(self.task)

    @property
    def pins_samples(self) -> bool:
        """Whether the packaged hashes cover the samples as well as the classes."""
        return self.subset_sizes is None

    @property
    def has_fixed_split(self) -> bool:
        """Whether every seed has the same split."""
        return "seed" in self.options

    @property
    def ranked_by(self) -> tuple[str, str]:
        """The metric and the subset that rank its leaderboard."""
        return self.task_spec.primary_metric, self.primary_subset or self.task_spec.primary_subset

    def split(self, seed: int, data: PathLike | None = None) -> Split:
        """Build the split for one run.

        Args:
            seed: The run's seed.
            data: Where the dataset is. Small datasets are downloaded without it.

        Returns:
            The split.
        """
        return make_split(self.source, self.task, **{"seed": seed, **self.options}, data=data)

    def get_pinned_hash(self, seed: int) -> str | None:
        """Return the packaged hash of the split for `seed`."""
        return _load_pinned_hashes().get(self.name, {}).get(str(seed))

    def matches_split(self, split: Split, seed: int) -> bool:
        """Return whether `split` is this protocol's for `seed`. Only the packaged hashes are read."""
        pinned_hash = self.get_pinned_hash(seed)
        if self.subset_sizes is None:
            return pinned_hash == split.hash
        if pinned_hash != split.classes_hash or split.parameters.get("mini") != self.options["mini"]:
            return False
        if split.samples is None:
            return True
        sizes = split.samples["subset"][split.get_sample_hops(split.samples).notna()].value_counts()
        return all(self.subset_sizes.get(str(subset)) == size for subset, size in sizes.items())


@cache
def _load_pinned_hashes() -> dict[str, dict[str, str]]:
    hashes, _ = read_manifest(
        get_package_data_dir("splits") / "hashes.json", HASHES_FORMAT_VERSION, "an intact installation"
    )
    return hashes
