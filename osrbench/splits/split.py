"""A split, its hash and its directory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from osrbench.data import SOURCES, Source
from osrbench.errors import ConfigError, DataFormatError, format_list
from osrbench.settings import ConfigOverrides
from osrbench.tasks import TaskSpec, get_task
from osrbench.utils.arrays import Array
from osrbench.utils.csv_io import read_csv_records, write_dataframe
from osrbench.utils.filesystem import (
    PathLike,
    atomic_directory,
    atomic_file,
    read_manifest,
    wrap_decode_errors,
    write_json,
)
from osrbench.utils.hashing import hash_table

FORMAT_VERSION = 1
ROLES = ("known", "unknown", "omitted")
SUBSETS = ("labelled", "unlabelled", "val", "test")
TRAINING_SUBSETS = ("labelled", "unlabelled")
SAMPLE_COLUMNS = ["id", "subset", "class_id", "position", "repeats"]
MANIFEST_FIELDS = ("task", "source", "parameters", "location", "notes", "left_out")


@dataclass(frozen=True, eq=False)
class Split:
    """Which classes are known, and which samples are in which subset. Treat the tables as read-only.

    Attributes:
        task: The task's name.
        source: The source's name.
        classes: The columns `id`, `role`, `hop` (0 if known, missing if omitted), and any name and lineage.
        samples: The columns `SAMPLE_COLUMNS`, with a row for each sample and subset. None if only classes are listed.
        parameters: The builder's options.
        location: Where the images were when the split was built.
        notes: Messages from the source.
        left_out: The reason for each file that is not used, by path.
    """

    task: str
    source: str
    classes: pd.DataFrame = field(repr=False)
    samples: pd.DataFrame | None = field(repr=False)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    location: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[str] = ()
    left_out: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def task_spec(self) -> TaskSpec:
        """The properties of the split's task."""
        return get_task(self.task)

    @property
    def ranks(self) -> list[str]:
        """The taxonomic ranks above the classes, from coarse to fine."""
        return list(self.parameters.get("ranks", ()))

    @property
    def validation_classes(self) -> list[int]:
        """The classes that are unknown in the val subset and absent from the test subset."""
        return list(self.parameters.get("validation_classes", ()))

    @cached_property
    def classes_hash(self) -> str:
        """The hash that this split would have without its samples."""
        table = self.classes.assign(hop=self.classes["hop"].fillna(-1))[["id", "role", "hop"]]
        return hash_table(table, self.task, self.source)

    @cached_property
    def hash(self) -> str:
        """The SHA-256 of the content. Names, parameters, paths and library versions do not affect it."""
        if self.samples is None:
            return self.classes_hash
        return hash_table(self.samples[SAMPLE_COLUMNS], self.classes_hash)

    def class_ids(self, role: str) -> Array:
        """Return the ids of the classes with `role`, ascending. For "known", this is the order of a model's logits."""
        return self.classes.loc[self.classes["role"] == role, "id"].sort_values().to_numpy()

    def get_class_names(self) -> "pd.Series[str]":
        """Return each class's name, or its id where it has none, indexed by id."""
        classes = self.classes.set_index("id", drop=False)
        id_strings = classes["id"].astype(str)
        return classes.get("name", id_strings).replace("", None).fillna(id_strings).astype(str)

    def get_unknown_categories(self) -> dict[str, Array]:
        """Return the ids of the unknown classes by the categories for which results are reported separately."""
        unknown_ids = self.class_ids("unknown")
        categories = {}
        if self.task_spec.has_unlabelled_subset and self.samples is not None:
            is_seen = np.isin(unknown_ids, self.samples["class_id"][self.samples["subset"] == "unlabelled"])
            categories = {"seen-outliers": unknown_ids[is_seen], "unseen-outliers": unknown_ids[~is_seen]}
        for name, class_ids in SOURCES[self.source].get_class_categories(self.classes).items():
            categories[name] = np.intersect1d(class_ids, unknown_ids)
        return categories

    def subset(self, name: str) -> pd.DataFrame:
        """Return the rows of `samples` in one subset.

        Args:
            name: "labelled", "unlabelled", "val" or "test".

        Returns:
            The rows, with a new index. The table is empty if the split has no such subset.

        Raises:
            DataFormatError: If the split lists classes only.
        """
        if self.samples is None:
            raise DataFormatError(f"This {self.source} split lists classes only, so it has no {name} samples.")
        return self.samples[self.samples["subset"] == name].reset_index(drop=True)

    def balanced(self, hop: int) -> pd.DataFrame:
        """Return the known test samples and one hop's, subsampled to equal size as in Lang et al. (2024).

        Args:
            hop: The hop of the unknown samples, from 1.

        Returns:
            Rows of `samples`, the known ones first.

        Raises:
            ConfigError: If no test sample lies at `hop`.
        """
        test = self.subset("test").sort_values("position", kind="stable")
        indices = subsample_balanced_indices(self.get_sample_hops(test).fillna(-1).to_numpy(), hop)
        return test.iloc[np.concatenate(indices)].reset_index(drop=True)

    def get_sample_hops(self, samples: pd.DataFrame) -> "pd.Series[int]":
        """Return the hop of each sample's class, which is missing for an omitted class."""
        return samples["class_id"].map(self.classes.set_index("id")["hop"])

    def open(self, data: PathLike | None = None) -> Source:
        """Return the source of the images, at `data` or else where they were when the split was built."""
        source_class = SOURCES[self.source]
        options: dict[str, object] = {
            name: value for name, value in self.location.items() if name in source_class.location_fields
        }
        if data is not None:
            options["data"] = data
        overrides = ConfigOverrides(options)
        source = overrides.apply(source_class())
        if overrides.get_unused_keys():
            raise ConfigError(f"{self.source} takes no `data`; remove it.")
        return source

    def counts(self) -> dict[str, dict[str, int]]:
        """Count the classes by role, the unknown classes by hop, and the samples by subset."""
        unknown_hops = self.classes["hop"][self.classes["role"] == "unknown"]
        subsets = pd.Series([]) if self.samples is None else self.samples["subset"]
        return {
            "classes": _count_values(self.classes["role"], ROLES),
            "unknown_classes_by_hop": _count_values(unknown_hops, sorted(unknown_hops.unique())),
            "samples": _count_values(subsets, SUBSETS),
        }

    def save(self, directory: PathLike) -> None:
        """Write the split to a directory.

        Args:
            directory: A new or empty directory. If it holds this split already, only missing class names and a changed
                location are updated.

        Raises:
            ConfigError: If the directory holds anything else.
        """
        directory = Path(directory)
        stored = Split.load(directory) if (directory / "split.json").is_file() else None
        if stored and self._is_same_split(stored):
            new_columns = [column for column in self.classes if column not in stored.classes]
            if new_columns:
                _write_classes(directory, stored.classes.join(self.classes[new_columns]))
            if self.location and self.location != stored.location:
                replace(stored, location=self.location)._write_manifest(directory)
            return
        with atomic_directory(directory) as temp_path:
            _write_classes(temp_path, self.classes)
            if self.samples is not None:
                self.samples.to_parquet(temp_path / "samples.parquet", index=False, compression="zstd")
            self._write_manifest(temp_path)

    @classmethod
    def load(cls, directory: PathLike) -> "Split":
        """Read a split, and verify its hash.

        Args:
            directory: A directory that `save` or `osrbench make-splits` wrote.

        Returns:
            The split.

        Raises:
            DataFormatError: If the directory is not a split, or was edited.
        """
        split, is_intact = cls.load_unverified(directory)
        if not is_intact:
            raise DataFormatError(f"{directory} does not match its hash, so it was edited; create the split again.")
        return split

    @classmethod
    def load_unverified(cls, directory: PathLike) -> tuple["Split", bool]:
        """Read a split, and return it with whether it matches its hash."""
        directory = Path(directory)
        manifest, _ = read_manifest(directory / "split.json", FORMAT_VERSION, "a directory that make-splits wrote")
        with wrap_decode_errors(directory):
            classes = pd.DataFrame(read_csv_records(directory / "classes.csv"))
            hops = [int(hop) if hop else None for hop in classes["hop"].tolist()]
            classes = classes.assign(id=classes["id"].astype("int64"), hop=pd.array(hops, dtype="Int64"))
            samples = pd.read_parquet(directory / "samples.parquet") if manifest["counts"]["samples"] else None
            split = cls(classes=classes, samples=samples, **{name: manifest[name] for name in MANIFEST_FIELDS})
            return split, split.hash == manifest["hash"]

    def _is_same_split(self, other: "Split") -> bool:
        # Without samples, only the parameters identify the training set.
        return other.hash == self.hash and (self.samples is not None or other.parameters == self.parameters)

    def _write_manifest(self, directory: Path) -> None:
        fields = {name: getattr(self, name) for name in MANIFEST_FIELDS}
        manifest = {"format_version": FORMAT_VERSION, **fields, "counts": self.counts(), "hash": self.hash}
        write_json(directory / "split.json", manifest)


def as_split(split: Split | PathLike) -> Split:
    """Return `split`, loading it first if it is a path."""
    return split if isinstance(split, Split) else Split.load(split)


def subsample_balanced_indices(hops: Array, hop: int) -> tuple[Array, Array]:
    """Return equally many indices of known samples and of samples at `hop`. `hops` is in the source's order."""
    known_indices = np.flatnonzero(hops == 0)
    unknown_indices = np.flatnonzero(hops == hop)
    size = min(len(known_indices), len(unknown_indices))
    if hop < 1 or not size:
        raise ConfigError(f"The split has no unknown test samples at hop {hop}; choose another hop.")

    def subsample(indices: Array) -> Array:
        return np.random.RandomState(0).choice(indices, size, replace=False) if len(indices) > size else indices

    return subsample(known_indices), subsample(unknown_indices)


def get_roles(hops: "pd.Series[int]") -> "pd.Series[str]":
    """Return each class's role: known at hop 0, unknown above it, and omitted where the hop is missing."""
    return hops.clip(upper=1).map({0: "known", 1: "unknown"}).fillna("omitted")


def build_class_table(classes: pd.DataFrame, hop_by_id: Mapping[int, int]) -> pd.DataFrame:
    """Add `role` and `hop` to a source's classes. A class that is absent from `hop_by_id` is omitted."""
    hops = classes["id"].map(hop_by_id).astype("Int64")
    roles = get_roles(hops)
    if not {"known", "unknown"} <= set(roles):
        raise ConfigError(f"A split needs both known and unknown classes, but all are {format_list(set(roles))}.")
    table = pd.concat([classes["id"], roles.rename("role"), hops.rename("hop"), classes.drop(columns="id")], axis=1)
    return table.reset_index(drop=True)


def build_sample_table(**subsets: pd.DataFrame) -> pd.DataFrame:
    """Build a split's sample table from the source's rows for each subset."""
    tables = [rows.assign(subset=name, repeats=rows.get("repeats", 1)) for name, rows in subsets.items()]
    samples = pd.concat(tables, ignore_index=True).astype({"id": str})
    return samples[[*SAMPLE_COLUMNS, "group"] if "group" in samples else SAMPLE_COLUMNS]


def _count_values(values: "pd.Series[Any]", order: Iterable[Any]) -> dict[str, int]:
    counts = values.value_counts()
    return {str(key): int(counts[key]) for key in order if key in counts}


def _write_classes(directory: Path, classes: pd.DataFrame) -> None:
    with atomic_file(directory / "classes.csv") as temp_path, temp_path.open("w", encoding="utf-8", newline="") as file:
        write_dataframe(file, classes)
