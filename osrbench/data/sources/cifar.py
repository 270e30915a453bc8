"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), from the official files or from the hub's Parquet."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.array_source import ArrayDataset, ArraySource, ArraySubset
from osrbench.data.download import RemoteFile, download_file, extract_archive
from osrbench.data.huggingface import find_image_column, get_cell_image, is_hub_data, load_splits
from osrbench.data.image_io import DECODE_ERRORS, decode_image
from osrbench.data.source import DatasetIndex, register
from osrbench.data.sources.outlier_sets import load_outliers, parse_outlier_sets
from osrbench.errors import ConfigError, DataFormatError
from osrbench.tasks import TaskSpec
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import get_cache_dir
from osrbench.utils.parallel import map_in_threads

SUBSET_SIZES = {"train": 50_000, "test": 10_000}
OUTLIER_SET_PREFIX = "outliers-"  # Each outlier set is one class, whose name starts with this.
CIFAR10_ANIMALS_FIRST = (2, 3, 4, 5, 6, 7, 0, 1, 8, 9)

# The fine labels of each superclass, in the official coarse order.
CIFAR100_SUPERCLASSES = {
    "aquatic_mammals": (4, 30, 55, 72, 95),
    "fish": (1, 32, 67, 73, 91),
    "flowers": (54, 62, 70, 82, 92),
    "food_containers": (9, 10, 16, 28, 61),
    "fruit_and_vegetables": (0, 51, 53, 57, 83),
    "household_electrical_devices": (22, 39, 40, 86, 87),
    "household_furniture": (5, 20, 25, 84, 94),
    "insects": (6, 7, 14, 18, 24),
    "large_carnivores": (3, 42, 43, 88, 97),
    "large_man-made_outdoor_things": (12, 17, 37, 68, 76),
    "large_natural_outdoor_scenes": (23, 33, 49, 60, 71),
    "large_omnivores_and_herbivores": (15, 19, 21, 31, 38),
    "medium_mammals": (34, 63, 64, 66, 75),
    "non-insect_invertebrates": (26, 45, 77, 79, 99),
    "people": (2, 11, 35, 46, 98),
    "reptiles": (27, 29, 44, 78, 93),
    "small_mammals": (36, 50, 65, 74, 80),
    "trees": (47, 52, 56, 59, 96),
    "vehicles_1": (8, 13, 48, 58, 90),
    "vehicles_2": (41, 69, 81, 85, 89),
}


class Checksums(NamedTuple):
    """SHA-256 of one subset's uint8 labels and channels-last images, in the official order."""

    labels: str
    images: str


@dataclass(frozen=True)
class Cifar(ArraySource):
    """Base class of CIFAR-10 and CIFAR-100.

    Attributes:
        data: The official files' directory, Parquet files or a hub id. The default is a download to the cache.
        outliers: Comma-separated outlier sets to add to the test subset.
        torchvision_name: The name of torchvision's dataset class.
        hub_label_column: The hub dataset's label column.
        first_class_names: The first class names, which identify a copy on the hub.
        hub_batch_order: Where the hub stores each of the equal-sized official training batches.
        checksums: The checksums of each subset.
    """

    data: Path | None = None
    outliers: str | None = None
    location_fields: ClassVar = ("data", "outliers")

    torchvision_name: ClassVar[str]
    hub_label_column: ClassVar[str]
    first_class_names: ClassVar[list[str]]
    hub_batch_order: ClassVar[tuple[int, ...]] = (0,)
    checksums: ClassVar[Mapping[str, Checksums]]

    @override
    def load_dataset(self) -> ArrayDataset:
        class_names, subsets = _load_official_dataset(type(self)(self.data))
        if not self.outliers:
            return ArrayDataset(class_names, subsets)
        for outlier_set in parse_outlier_sets(self.outliers):
            name = OUTLIER_SET_PREFIX + Path(outlier_set).name
            if name in subsets:
                raise ConfigError(f"`outliers` has two sets named {Path(outlier_set).name}; remove or rename one.")
            images, positions = load_outliers(outlier_set, self.data)
            subsets = {**subsets, name: ArraySubset(images, np.full(len(images), len(class_names)), positions)}
            class_names = [*class_names, name]
        return ArrayDataset(class_names, subsets)

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        if self.outliers and not task.supports_outlier_sets:
            raise ConfigError(f"`outliers` has no effect on {task.name} splits; remove it.")
        return super().load_index(task)

    @override
    def get_location(self) -> dict[str, str]:
        location = super().get_location()
        if self.outliers:
            location["outliers"] = ",".join(parse_outlier_sets(self.outliers))
        return location

    @staticmethod
    @override
    def get_class_categories(classes: pd.DataFrame) -> dict[str, list[int]]:
        outlier_sets = classes[classes["name"].str.startswith(OUTLIER_SET_PREFIX)]
        return {name: [class_id] for name, class_id in zip(outlier_sets["name"], outlier_sets["id"], strict=True)}

    def matches_hub_splits(self, splits: Mapping[str, Any]) -> bool:
        """Return whether hub splits have this dataset's sizes and class names."""
        if {name: len(split) for name, split in splits.items()} != SUBSET_SIZES:
            return False
        class_names = getattr(splits["train"].features.get(self.hub_label_column), "names", [])
        return class_names[: len(self.first_class_names)] == self.first_class_names

    def load_from_hub(self, data: Path) -> ArrayDataset:
        """Load a hub copy, and restore the official order."""
        splits = load_splits(data)
        if not self.matches_hub_splits(splits):
            raise DataFormatError(
                f"{data} does not have the sizes and classes of {self.torchvision_name}; check `data`."
            )
        subsets = {}
        for name, checksums in self.checksums.items():
            subset = self._restore_official_order(splits[name], checksums)
            if subset is None:
                raise DataFormatError(
                    f"The {name} rows of {data} are not {self.torchvision_name}'s in any order that can be identified, "
                    "so their ids are unknown; use the official files."
                )
            subsets[name] = subset
        hub_names = splits["train"].features[self.hub_label_column].names
        return ArrayDataset(["crab" if name == "cra" else name for name in hub_names], subsets)  # A typo on the hub.

    def load_from_torchvision(self) -> ArrayDataset:
        """Load the official files. torchvision checks each file's MD5 before it unpickles it."""
        from torchvision import datasets

        dataset_class = getattr(datasets, self.torchvision_name)
        directory_name = dataset_class.base_folder
        root = self.data or get_cache_dir()
        if root.name == directory_name:
            root = root.parent
        may_extract = self.data is None or (root / dataset_class.filename).exists()
        if may_extract and not (root / directory_name).exists():
            hub_id = f"uoft-cs/{self.torchvision_name.lower()}"
            alternative = (
                f"This host can take an hour; `data={hub_id}` reads the same images from the Hugging Face hub."
            )
            archive = download_file(
                RemoteFile(dataset_class.url, f"md5:{dataset_class.tgz_md5}", None, alternative), root
            )
            extract_archive(archive, root, directory_name)
        try:
            splits = {name: dataset_class(root, train=name == "train") for name in SUBSET_SIZES}
        except (RuntimeError, OSError) as error:
            hint = "correct `data`, or remove it" if self.data else "delete that directory"
            raise DataFormatError(f"{root} holds no intact {directory_name}; {hint} to download the data.") from error
        subsets = {
            name: ArraySubset(split.data.transpose(0, 3, 1, 2), np.array(split.targets), np.arange(len(split)))
            for name, split in splits.items()
        }
        return ArrayDataset(splits["train"].classes, subsets)

    def _restore_official_order(self, split: Any, checksums: Checksums) -> ArraySubset | None:
        labels = np.asarray(split.data.column(self.hub_label_column), np.int64)
        positions = np.arange(len(labels))
        batch_order = positions.reshape(len(self.hub_batch_order), -1)[list(self.hub_batch_order)].ravel()
        for order in (positions, batch_order):
            if _hash_uint8(labels[order]) == checksums.labels:
                images = _decode_rows(split, order)
                if images is None or _hash_uint8(images) != checksums.images:
                    return None
                return ArraySubset(images.transpose(0, 3, 1, 2), labels[order], positions)
        return None


@register("cifar10")
@dataclass(frozen=True)
class Cifar10(Cifar):
    """CIFAR-10 (Krizhevsky, 2009)."""

    torchvision_name: ClassVar = "CIFAR10"
    hub_label_column: ClassVar = "label"
    first_class_names: ClassVar = ["airplane", "automobile", "bird"]
    hub_batch_order: ClassVar = (4, 2, 1, 0, 3)
    checksums: ClassVar = {
        "train": Checksums(
            "2b7cd2f24487317614016b72ffd53071c3062f592f0eb300c18a770d41ae1253",
            "47af8b02cfcfb6cdf3dbbd1969ad7f1b70f4413f6f80f437b020ee4e5bc8304a",
        ),
        "test": Checksums(
            "cec8a24a1e92aa2ecaa0bbd3dbfa86bf6cd8759fbd209a832824c8cf0afca9d5",
            "f9b1e2130bab680db56eb06d886f7f1ad0f1183907ceff4659d1735c890f5b04",
        ),
    }

    @override
    def get_semi_supervised_classes(self, count: int | None, correlated: bool) -> list[int] | None:
        order = range(10) if correlated else CIFAR10_ANIMALS_FIRST
        return sorted(order[: count or 6])

    @override
    def get_discovery_classes(self, count: int | None) -> list[int] | None:
        return list(range(count or 5))

    @override
    def order_unknown_classes(self, class_ids: list[int]) -> list[int]:
        return [8, 9, 6, 7] if class_ids == [6, 7, 8, 9] else class_ids  # CPython's iteration order of that set.


@register("cifar100")
@dataclass(frozen=True)
class Cifar100(Cifar):
    """CIFAR-100 (Krizhevsky, 2009), with its 20 superclasses."""

    torchvision_name: ClassVar = "CIFAR100"
    hub_label_column: ClassVar = "fine_label"
    first_class_names: ClassVar = ["apple", "aquarium_fish", "baby"]
    checksums: ClassVar = {
        "train": Checksums(
            "9f11b9f97aad759ba6df0a33e3218b01d8deaf4ed3a14aa1185d69b9ad7ebcb3",
            "4e457917601a66aed021f5fa37957b56c6319557c0a8ed5484de3c390af45430",
        ),
        "test": Checksums(
            "4dad7d09c7c97d33f6cb928d705cf4196221316fd6e31bdd978a08ed9103ee0b",
            "4cb8e5d9309da489bf6b19cc10cd96c3ae6f8daf225380b605aaee4c0d6aee19",
        ),
    }

    @override
    def get_lineages(self) -> Mapping[str, Sequence[str]]:
        superclasses = {label: name for name, labels in CIFAR100_SUPERCLASSES.items() for label in labels}
        return {"superclass": [superclasses[label] for label in sorted(superclasses)]}

    @override
    def get_semi_supervised_classes(self, count: int | None, correlated: bool) -> list[int] | None:
        count = count or 20
        labels = np.array(list(CIFAR100_SUPERCLASSES.values()))  # (superclass, class)
        if correlated:
            labels = labels.T
        multiple = labels.shape[1]
        if count % multiple:
            unit = "equally many classes of each superclass" if correlated else "whole superclasses"
            raise ConfigError(
                f"CIFAR-100 takes {unit} as known, so `known` must be a multiple of {multiple}, got `known={count}`."
            )
        return sorted(labels.ravel()[:count].tolist())

    @override
    def get_discovery_classes(self, count: int | None) -> list[int] | None:
        return list(range(count or 80))


@lru_cache(maxsize=1)
def _load_official_dataset(source: Cifar) -> ArrayDataset:
    """Load the data once for all seeds. Checksums pin the content, so the cached value cannot go stale."""
    data = source.data
    if data and not any(data.glob("cifar-10*")) and is_hub_data(data):
        return source.load_from_hub(data)
    return source.load_from_torchvision()


def _hash_uint8(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values, np.uint8).data).hexdigest()


def _decode_rows(split: Any, rows: Array) -> Array | None:
    cells = split.data.column(find_image_column(split)).take(rows)
    try:
        return np.stack(map_in_threads(lambda cell: np.asarray(decode_image(get_cell_image(cell))), cells, "decoding"))
    except DECODE_ERRORS:
        return None
