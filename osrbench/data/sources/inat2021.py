"""The iNat2021 dataset."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.download import RemoteFile, download_file
from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, Source, check_data_directory, get_image_path, register
from osrbench.data.sources.inat2021_files import (
    CATEGORY_DIRECTORY_PATTERN,
    RANKS,
    Annotations,
    parse_category_directories,
    read_annotations,
    read_category_table,
    read_image_directories,
)
from osrbench.errors import ConfigError, DataFormatError
from osrbench.tasks import OSR, TaskSpec
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import get_cache_dir

TORCHVISION_DIRECTORIES = {"train": "2021_train", "train_mini": "2021_train_mini", "val": "2021_valid"}


def _make_archive(name: str, size: int, digest: str) -> RemoteFile:
    return RemoteFile(
        f"https://ml-inat-competition-datasets.s3.amazonaws.com/2021/{name}.tar.gz", f"sha256:{digest}", size
    )


ANNOTATION_ARCHIVES = {
    "train": _make_archive(
        "train.json", 230_885_383, "96d5f2e5c558c851e1101d8534d5ffaa553cdabd6b2c4c721b323f1be8a61b94"
    ),
    "train_mini": _make_archive(
        "train_mini.json", 46_769_466, "7dffc85ec942b603f828229b20cf89c72072310a29954c74997d107d764c2789"
    ),
    "val": _make_archive("val.json", 9_797_665, "d63dfdb2e5fbc0262373833ed3fd02030787bd4b5cf2bd4ff3caea6d3f4e2970"),
}
IMAGE_ARCHIVES = {
    "train": _make_archive(
        "train", 239_909_164_970, "5a9093b2174ac08538435d79f3c6fa4b5d40c72a49b7d9a7b24b5e48f9e4f5d9"
    ),
    "train_mini": _make_archive(
        "train_mini", 44_636_137_542, "faedb949568676e35cc0088b78090a761ab29e30f53edaa65dcad87940fdc7b5"
    ),
    "val": _make_archive("val", 8_931_661_582, "f162b45fed0f676839f335968990fa0f236433d6123bb07b7591f6732c56455d"),
}


@register("inat2021")
@dataclass(frozen=True)
class INat2021(Source):
    """iNat2021 (Van Horn et al., 2021), for non-commercial research and education under iNaturalist's terms.

    Attributes:
        data: The images, in the official layout or in torchvision's.
        metadata: The annotation files, their directory, or a table of categories.
        download: Whether to download the annotation files.
        mini: Whether to train on train_mini.
    """

    data: Path | None = None
    metadata: Path | None = None
    download: bool = False
    mini: bool = False
    default_task: ClassVar = OSR
    balances_hops: ClassVar = True
    archives: ClassVar = IMAGE_ARCHIVES
    test_samples_per_class: ClassVar = 10
    id_example: ClassVar = "val/03938_Animalia_.../NAME.jpg"

    def __post_init__(self) -> None:
        if self.metadata and self.download:
            raise ConfigError("Give either `metadata` or `download`, and not both.")
        if self.metadata and not self.metadata.exists():
            raise DataFormatError(f"{self.metadata} does not exist; check the path.")

    @property
    def can_list_images(self) -> bool:
        """Whether annotation files or image directories are available."""
        return bool(self.data or self.download or (self.metadata and not self.category_table))

    @property
    def category_table(self) -> Path | None:
        """`metadata`, if it is a table of categories and not an annotation file."""
        if self.metadata and self.metadata.is_file() and ".json" not in self.metadata.name.lower():
            return self.metadata
        return None

    @override
    def load_index(self, task: TaskSpec, training_classes: Array | None = None) -> DatasetIndex:
        """Index the training set, optionally for `training_classes` only, and the validation set as the test set."""
        if not self.can_list_images:
            raise ConfigError("Give the annotation files as `metadata`, or fetch them with `download`.")
        train = self._get_annotations("train_mini" if self.mini else "train")
        test = self._get_annotations("val")
        train_images = train.images
        if training_classes is not None:
            train_images = train_images[np.isin(train_images["class_id"], training_classes)]
        parts = {"train": train_images, "test": test.images}
        tables = [table.assign(part=part, position=table.index) for part, table in parts.items()]
        classes = pd.concat([train.categories, test.categories]).drop_duplicates("id")
        notes = []
        if not (train.is_official_order and test.is_official_order):
            notes.append(
                "The images are listed from their directories, not in the official files' order, so the validation "
                "images and the balanced test sets are not the published ones."
            )
        return DatasetIndex(
            classes.sort_values("id", ignore_index=True), pd.concat(tables, ignore_index=True), RANKS, notes
        )

    def load_category_counts(self) -> pd.DataFrame:
        """Return the categories with `n_train`, their size in the full training set even if `mini` is set."""
        if self.category_table:
            return read_category_table(self.category_table)
        if not self.can_list_images:
            raise ConfigError("This split has to be computed, so give `metadata` or `download`.")
        categories, images, _ = self._get_annotations("train")
        return categories.assign(n_train=categories["id"].map(images["class_id"].value_counts()).fillna(0))

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        part, _, relative_path = sample_id.partition("/")
        return get_image_path(self.data, f"{self._directories.get(part, part)}/{relative_path}")

    @staticmethod
    @override
    def normalize_ids(sample_ids: "pd.Series[str]") -> "pd.Series[str]":
        for part, directory in TORCHVISION_DIRECTORIES.items():
            sample_ids = sample_ids.str.replace(f"^{directory}/", f"{part}/", regex=True)
        return sample_ids

    @staticmethod
    @override
    def infer_class_ids(sample_ids: "pd.Series[str]", part: str) -> "pd.Series[float]":
        directories = "val" if part == "test" else "train|train_mini"
        return sample_ids.str.extract(rf"^(?:{directories})/([0-9]{{5}})_[^/]+/[^/]+$")[0].astype(float)

    @staticmethod
    @override
    def infer_classes(sample_ids: "pd.Series[str]") -> pd.DataFrame:
        return parse_category_directories([sample_id.split("/")[1] for sample_id in sample_ids.tolist()])

    @staticmethod
    @override
    def abbreviate_class_name(name: str) -> str:
        return " ".join(name.split("_")[-2:]) if CATEGORY_DIRECTORY_PATTERN.fullmatch(name) else name

    @cached_property
    def _directories(self) -> dict[str, str]:
        """The directory of each part that `data` has. The official layout takes precedence over torchvision's."""
        root = check_data_directory(self.data)
        directories = {}
        for part, torchvision_name in TORCHVISION_DIRECTORIES.items():
            for name in (torchvision_name, part):
                if (root / name).is_dir():
                    directories[part] = name
        return directories

    @cached_property
    def _annotations_by_part(self) -> dict[str, Annotations]:
        return {}

    def _get_annotations(self, part: str) -> Annotations:
        if part not in self._annotations_by_part:
            self._annotations_by_part[part] = self._read_annotations(part)
        return self._annotations_by_part[part]

    def _read_annotations(self, part: str) -> Annotations:
        if path := self._find_annotation_file(part):
            return read_annotations(path)
        if self.data and part in self._directories:
            return read_image_directories(self.data, self._directories[part], part)
        hint = "add it, or use `download`"
        if part == "train":
            hint += " (its counts determine the classes, even with `mini`)" if self.mini else " or `mini`"
        raise DataFormatError(f"There is no {part}.json, nor its archive, at {self.metadata or self.data}; {hint}.")

    def _find_annotation_file(self, part: str) -> Path | None:
        if self.download:
            return download_file(ANNOTATION_ARCHIVES[part], get_cache_dir() / "inat2021")
        location = self.metadata if self.metadata and not self.category_table else self.data
        if location is None:
            return None
        file_names = (f"{part}.json", f"{part}.json.tar.gz")
        if location.name in file_names:
            return location if location.is_file() else None
        directory = location.parent if location.is_file() else location
        return next((directory / name for name in file_names if (directory / name).is_file()), None)
