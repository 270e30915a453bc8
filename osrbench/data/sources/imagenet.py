"""ImageNet (Russakovsky et al., 2015) and its subsets, from a local folder."""

import gzip
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.download import RemoteFile, download_file
from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, Source, check_data_directory, get_image_path, register
from osrbench.data.sources.folder import scan_image_folder
from osrbench.errors import DataFormatError
from osrbench.tasks import TaskSpec
from osrbench.utils.filesystem import get_cache_dir

CLASS_COUNT = 1000

_LISTS_URL = "https://raw.githubusercontent.com/nukezil/IOMatch/e7999f18a9855510de9dafa1d4c4a4c45499a491/data/imagenet30/filelist"
FILE_LISTS = {
    name: RemoteFile(f"{_LISTS_URL}/{name}.txt", f"sha256:{digest}")
    for name, digest in {
        "train_labeled_p1": "f8272a9298a175d6de22d2ef051473ec48aa140883c829d456c239071ddd102c",
        "train_labeled_p5": "624dd47c1d67db6e33d368f76d28dab030422866c5627162053d584851312761",
        "train_unlabeled_full": "61b988ee4f789b4989ad94300025c76b4c8ffa11b8e962905c684276fff3876b",
        "test": "406318ba787797ad7f423a1ac318d4c6227c333737e9d3147e25acd0905db957",
    }.items()
}


@register("imagenet1k")
@dataclass(frozen=True)
class ImageNet1k(Source):
    """ImageNet-1k, from train/ and val/ with a directory for each class. Its validation set is the test set."""

    data: Path | None = None

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        index = scan_image_folder(check_data_directory(self.data), allowed_directories=("train", "val"))
        if not index.has_test_set or len(index.classes) != CLASS_COUNT:
            raise DataFormatError(
                f"{self.data} must hold train/ and val/, each with a directory for all {CLASS_COUNT:,} classes; "
                "arrange the images that way, or use make-splits folder."
            )
        return index

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        return get_image_path(self.data, sample_id)


@register("imagenet100")
@dataclass(frozen=True)
class ImageNet100(ImageNet1k):
    """The 100 ImageNet classes of generalized category discovery (Vaze et al., 2022); the first 50 are known."""

    @staticmethod
    def get_class_ids() -> list[int]:
        """Return the published subset of ImageNet-1k's class ids."""
        return sorted(np.random.RandomState(0).choice(CLASS_COUNT, 100, replace=False).tolist())

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        index = super().load_index(task)
        class_ids = self.get_class_ids()
        classes = index.classes.iloc[class_ids]
        samples = index.samples[index.samples["class_id"].isin(class_ids)]
        return replace(index, classes=classes.reset_index(drop=True), samples=samples.reset_index(drop=True))

    @override
    def get_default_known_classes(self, count: int | None) -> list[int] | None:
        return self.get_class_ids()[: count or 50]


@register("imagenet30")
@dataclass(frozen=True)
class ImageNet30(Source):
    """ImageNet-30 (Hendrycks et al., 2019), by IOMatch's published file lists; the first 20 classes are known.

    Attributes:
        data: The directory that holds `one_class_train` and `one_class_test`.
        metadata: The directory that holds the file lists. By default they are read from `data`, or downloaded.
    """

    data: Path | None = None
    metadata: Path | None = None

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        parts = {"train": self.read_file_list("train_unlabeled_full"), "test": self.read_file_list("test")}
        tables = [table.assign(part=part, position=table.index) for part, table in parts.items()]
        samples = pd.concat(tables, ignore_index=True)
        example_paths = samples.groupby("class_id")["id"].first()
        classes = pd.DataFrame({"id": example_paths.index, "name": [path.split("/")[1] for path in example_paths]})
        return DatasetIndex(classes, samples)

    @override
    def get_default_known_classes(self, count: int | None) -> list[int] | None:
        return list(range(count or 20))

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        return get_image_path(self.data, sample_id)

    def read_file_list(self, name: str) -> pd.DataFrame:
        """Read the `id` and `class_id` on each line of one of `FILE_LISTS`."""
        path = self._find_file_list(name)
        open_file = gzip.open if path.suffix == ".gz" else open
        try:
            with open_file(path, "rt", encoding="utf-8-sig") as stream:
                lines = pd.Series(stream.read().splitlines(), dtype=str).str.strip()
        except (UnicodeDecodeError, EOFError, gzip.BadGzipFile) as error:
            raise DataFormatError(f"{path} is truncated or is not UTF-8 text; fetch it again.") from error
        fields = lines[lines != ""].str.extract(r"(?P<id>one_class_(?:train|test)/.+/.+?)\s+(?P<class_id>\d+)$")
        invalid_lines = fields.index[fields["id"].isna()]
        if len(invalid_lines) or fields.empty:
            line_number = invalid_lines[0] + 1 if len(invalid_lines) else 1
            raise DataFormatError(f"Line {line_number} of {path} is not an ImageNet-30 path and label; fix it.")
        return fields.astype({"class_id": "int64"}).reset_index(drop=True)

    def _find_file_list(self, name: str) -> Path:
        if self.metadata or self.data:
            root = self.metadata or check_data_directory(self.data)
            for directory in (root, root / "filelist"):
                for path in (directory / f"{name}.txt", directory / f"{name}.txt.gz"):
                    if path.is_file():
                        return path
        if self.metadata:
            raise DataFormatError(
                f"{self.metadata} has no {name}.txt; add it, or remove `metadata` to download the lists."
            )
        return download_file(FILE_LISTS[name], get_cache_dir() / "imagenet30")
