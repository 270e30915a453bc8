"""CUB-200-2011 (Wah et al., 2011), with a pinned taxonomy and the classes of the Semantic Shift Benchmark."""

import logging
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.download import RemoteFile, download_file, extract_archive
from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, Source, check_data_directory, get_image_path, register
from osrbench.errors import ConfigError, DataFormatError, make_unknown_name_error
from osrbench.tasks import OSR, TaskSpec
from osrbench.utils.csv_io import read_csv_records
from osrbench.utils.filesystem import get_cache_dir, get_package_data_dir
from osrbench.utils.text import format_gigabytes

logger = logging.getLogger(__name__)

ROOT_NAME = "CUB_200_2011"
ARCHIVE = RemoteFile(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "md5:97eceeb196236b17998738112f37df78",
    1_150_585_339,
)
RANKS = ("order", "family", "genus")
LIST_NAMES = ("images.txt", "image_class_labels.txt", "train_test_split.txt")
# The packaged splits. The first lists every image and lineage, and the second the benchmark's classes.
HOPS_SPLIT = "ossl-cub-hops-n5"
SSB_SPLIT = "osr-cub-ssb"


@register("cub")
@dataclass(frozen=True)
class CUB(Source):
    """CUB-200-2011 (Wah et al., 2011): 11,788 photos of 200 birds, for non-commercial research and education.

    A split needs no images, because its ids and labels are packaged.

    Attributes:
        data: `CUB_200_2011` or its parent. The default is a download to the cache, when an image is first needed.
        classes: The known classes: "hops", or "ssb" for those of the Semantic Shift Benchmark (Vaze et al., 2022).
            The default is "hops" and, as published, "ssb" for generalized category discovery.
    """

    data: Path | None = None
    classes: str | None = None

    default_task: ClassVar = OSR
    archives: ClassVar = {ROOT_NAME: ARCHIVE}
    requires_data: ClassVar = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes not in (None, "hops", "ssb"):
            raise make_unknown_name_error("choice of `classes` named", str(self.classes), ("hops", "ssb"))

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        classes = _read_packaged_classes(HOPS_SPLIT)[["id", "name", *RANKS]]
        root = self._find_root() if self.data else None
        if root and all((root / name).is_file() for name in LIST_NAMES):
            samples = read_official_lists(root)
        else:
            samples = _read_packaged_samples()
        if not samples["class_id"].isin(classes["id"]).all():
            raise DataFormatError(f"{root} has labels outside 1 to {len(classes)}, so it is not {ROOT_NAME}.")
        return DatasetIndex(classes[classes["id"].isin(samples["class_id"])].reset_index(drop=True), samples, RANKS)

    @override
    def get_default_known_classes(self, count: int | None) -> list[int] | None:
        if count and self.classes:
            raise ConfigError("Give either `known` or `classes`, and not both.")
        if count:
            return None
        classes = _read_packaged_classes(SSB_SPLIT if self.classes == "ssb" else HOPS_SPLIT)
        return classes["id"][classes["role"] == "known"].tolist()

    @override
    def get_generalized_discovery_classes(self, count: int | None) -> list[int] | None:
        source = self if self.classes or count else replace(self, classes="ssb")
        return source.get_default_known_classes(count)

    @property
    @override
    def has_published_training_set(self) -> bool:
        return self.classes == "ssb"

    @staticmethod
    @override
    def get_class_categories(classes: pd.DataFrame) -> dict[str, list[int]]:
        """Return the benchmark's easy and hard classes, if its known classes are the split's."""
        benchmark = _read_packaged_classes(SSB_SPLIT)
        if set(classes["id"][classes["role"] == "known"]) != set(benchmark["id"][benchmark["role"] == "known"]):
            return {}
        return {name: benchmark["id"][benchmark["difficulty"] == name].tolist() for name in ("easy", "hard")}

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        return get_image_path(self._images_directory, sample_id)

    @cached_property
    def _images_directory(self) -> Path:
        if self.data:
            return self._find_root() / "images"
        cache_directory = get_cache_dir()
        if not (cache_directory / ROOT_NAME).exists():
            logger.info("Fetching %s (%s) to %s.", ROOT_NAME, format_gigabytes(ARCHIVE.size or 0), cache_directory)
            extract_archive(download_file(ARCHIVE, cache_directory), cache_directory, ROOT_NAME)
        return cache_directory / ROOT_NAME / "images"

    def _find_root(self) -> Path:
        directory = check_data_directory(self.data)
        for root in (directory / ROOT_NAME, directory):
            if (root / "images").is_dir() or (root / LIST_NAMES[0]).is_file():
                return root
        raise DataFormatError(
            f"{directory} is neither {ROOT_NAME} nor its parent; correct `data`, or remove it to download the images."
        )


def read_official_lists(root: Path) -> pd.DataFrame:
    """Read the samples from the dataset's three lists, each of which has an image number and a value on each line."""
    columns = []
    for name in LIST_NAMES:
        try:
            dtypes: Any = {0: int, 1: str if name == LIST_NAMES[0] else int}
            columns.append(pd.read_csv(root / name, sep=r"\s+", header=None, dtype=dtypes, index_col=0)[1])
        except (ValueError, KeyError) as error:
            raise DataFormatError(f"{root / name} is not the official list; unpack {ARCHIVE.name} again.") from error
    paths, labels, is_training = columns
    if not (paths.index.equals(labels.index) and paths.index.equals(is_training.index)):
        raise DataFormatError(f"The lists in {root} have different images; unpack {ARCHIVE.name} again.")
    samples = pd.DataFrame({"id": paths, "part": np.where(is_training, "train", "test"), "class_id": labels - 1})
    return samples.reset_index(drop=True).assign(position=lambda table: table.groupby("part").cumcount())


@cache
def _read_packaged_classes(split_name: str) -> pd.DataFrame:
    classes = pd.DataFrame(read_csv_records(get_package_data_dir("splits") / split_name / "classes.csv"))
    return classes.astype({"id": "int64"})


def _read_packaged_samples() -> pd.DataFrame:
    samples = pd.read_parquet(get_package_data_dir("splits") / HOPS_SPLIT / "samples.parquet")
    samples = samples[samples["subset"] != "labelled"]
    parts = np.where(samples["subset"] == "test", "test", "train")
    return samples[["id", "class_id", "position"]].assign(part=parts).reset_index(drop=True)
