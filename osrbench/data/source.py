"""The interface between a dataset and the split builders, loaders and trainer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from osrbench.data.download import RemoteFile
from osrbench.data.image_reader import ImageReader
from osrbench.errors import ConfigError, DataFormatError
from osrbench.registry import Registry
from osrbench.settings import Settings
from osrbench.tasks import OSSL, TaskSpec


@dataclass(frozen=True)
class DatasetIndex:
    """The classes and samples of a dataset.

    Attributes:
        classes: The columns `id` (ascending), `name`, and one for each of `ranks`.
        samples: The columns `id`, `class_id` and `position` (the index in the source's own order). Optional columns
            are `part` ("train", "val" or "test"), `group` (as the user named it) and `leakage_group` (equal for
            samples that must stay in one subset).
        ranks: The taxonomic ranks above the classes, from coarse to fine.
        notes: Messages to show with the split.
        skipped: The reason for each file that is not used, by path.
    """

    classes: pd.DataFrame
    samples: pd.DataFrame
    ranks: tuple[str, ...] = ()
    notes: Sequence[str] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_test_set(self) -> bool:
        """Whether the samples are partitioned into a training and a test part."""
        return "part" in self.samples


@dataclass(frozen=True)
class Source(Settings, ImageReader):
    """A dataset. Subclasses implement `load_index` and `get_image_file`; their fields are options of `make-splits`.

    Attributes:
        default_task: The task of a split that names none.
        is_published: Whether the dataset's flaws are kept, so that results stay comparable with published ones.
        balances_hops: Whether its paper subsamples known and unknown test samples to equal size at each hop.
        location_fields: The fields needed to find the images again.
        archives: The image archives that `osrbench download` fetches, by directory name.
        requires_data: Whether the images have to be supplied with `data`.
        test_samples_per_class: The size of each test class, if a split can list classes without samples.
        id_example: An official sample id, for error messages.
    """

    default_task: ClassVar[TaskSpec] = OSSL
    is_published: ClassVar[bool] = True
    balances_hops: ClassVar[bool] = False
    location_fields: ClassVar[tuple[str, ...]] = ("data",)
    archives: ClassVar[Mapping[str, RemoteFile]] = {}
    requires_data: ClassVar[bool] = True
    test_samples_per_class: ClassVar[int | None] = None
    id_example: ClassVar[str] = ""

    @abstractmethod
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        """List the dataset's classes and samples.

        Args:
            task: The task of the split being built.

        Returns:
            The index, which must not depend on the machine or on library versions.

        Raises:
            InputError: If the data is missing or malformed.
        """

    def get_semi_supervised_classes(self, count: int | None, correlated: bool) -> list[int] | None:
        """Return the conventional known classes for semi-supervised learning, or None to draw them by seed."""
        if correlated:
            raise ConfigError(f"`correlated` is not defined for {SOURCES.get_name(type(self))}; remove it.")
        return self.get_default_known_classes(count)

    def get_discovery_classes(self, count: int | None) -> list[int] | None:
        """Return the conventional known classes for class discovery, or None to draw them by seed."""
        return self.get_default_known_classes(count)

    def get_generalized_discovery_classes(self, count: int | None) -> list[int] | None:
        """Return the conventional known classes for generalized category discovery, or None to draw them by seed."""
        return self.get_discovery_classes(count)

    @property
    def has_published_training_set(self) -> bool:
        """Whether open-set recognition trains on every image of a known class, with none held out as val."""
        return False

    def get_default_known_classes(self, count: int | None) -> list[int] | None:
        """Return the conventional known classes for every task, or None to draw them by seed."""
        return None

    def order_unknown_classes(self, class_ids: list[int]) -> list[int]:
        """Return the unknown classes in the order in which the published code samples from them."""
        return class_ids

    def resolve_canonical_source(self) -> "Source":
        """Return the published source of which this one is a copy, or else this source."""
        return self

    def get_location(self) -> dict[str, str]:
        """Return the options that open the same images from any working directory."""
        location = {}
        for name in self.location_fields:
            value = getattr(self, name, None)
            if value is not None:
                location[name] = resolve_location(value) if isinstance(value, Path) else value
        return location

    @staticmethod
    def normalize_ids(sample_ids: "pd.Series[str]") -> "pd.Series[str]":
        """Convert ids from another layout of the same files to the ids that splits use."""
        return sample_ids

    @staticmethod
    def infer_class_ids(sample_ids: "pd.Series[str]", part: str) -> "pd.Series[float]":
        """Return the class id that each sample id of `part` ("train" or "test") encodes, or NaN."""
        return pd.Series(np.nan, sample_ids.index)

    @staticmethod
    def infer_classes(sample_ids: "pd.Series[str]") -> pd.DataFrame:
        """Return the ids, names and lineages of the classes, as far as the sample ids encode them."""
        return pd.DataFrame({"id": []})

    @staticmethod
    def get_class_categories(classes: pd.DataFrame) -> dict[str, list[int]]:
        """Return the ids of a split's `classes` by the categories that are reported separately."""
        return {}

    @staticmethod
    def abbreviate_class_name(name: str) -> str:
        """Shorten a class name in this dataset's naming scheme for a figure. Other names are unchanged."""
        return name


def resolve_location(path: Path) -> str:
    """Make an existing path absolute. Any other value may be a hub id, and is unchanged."""
    return str(path.resolve()) if path.exists() else path.as_posix()


def check_data_directory(data: Path | None) -> Path:
    """Return `data` after checking that it is a directory."""
    if data is None:
        raise ConfigError("Name the directory that holds the images with `data`.")
    if not data.is_dir():
        raise ConfigError(f"There is no directory {data}; name the one that holds the images with `data`.")
    return data


def get_image_path(data: Path | None, sample_id: str) -> Path:
    """Return the path of a sample whose id is relative to the directory `data`."""
    if sample_id.startswith("/") or ".." in sample_id.split("/"):
        raise DataFormatError(f"The sample id {sample_id} leads out of the data directory; create the split again.")
    return check_data_directory(data) / sample_id


SOURCES: Registry[type[Source]] = Registry("source", "osrbench.data.sources")
register = SOURCES.register
