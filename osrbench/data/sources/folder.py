"""A user's images in one directory for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from typing_extensions import override

from osrbench.data.custom_dataset import CustomSource
from osrbench.data.folder_layout import infer_layout, list_partition_images
from osrbench.data.group_table import read_group_table
from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, check_data_directory, get_image_path, register
from osrbench.errors import ConfigError
from osrbench.utils.text import normalize_name

DEFAULT_METADATA_NAME = "metadata.csv"


@register("folder")
@dataclass(frozen=True)
class ImageFolderSource(CustomSource):
    """Your own images, with a directory for each class, either directly or inside train/, val/ and test/.

    Attributes:
        metadata: The table that holds the `group_by` column. The default is `metadata.csv` in `data`.
        label_column: The column of classes, where each partition's `metadata.csv` gives them. The default is `label`.
    """

    metadata: Path | None = None
    label_column: str | None = None

    @override
    def scan_dataset(self) -> DatasetIndex:
        root = check_data_directory(self.data)
        if self.metadata and not self.group_by:
            raise ConfigError("`metadata` holds the column for `group_by`; give both or neither.")
        index = scan_image_folder(root, self.label_column)
        if not self.group_by or index.samples.empty:
            return index
        if not self.metadata and not (root / DEFAULT_METADATA_NAME).is_file():
            raise ConfigError(
                f"`group_by` needs a table of the images and their {self.group_by}; give it as `metadata`."
            )
        groups = read_group_table(self.metadata or root / DEFAULT_METADATA_NAME, self.group_by, index.samples["id"])
        return replace(index, samples=index.samples.assign(group=groups))

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        return get_image_path(self.data, sample_id)


def scan_image_folder(
    root: Path, label_column: str | None = None, allowed_directories: Sequence[str] | None = None
) -> DatasetIndex:
    """Index a directory of labelled images. Classes are numbered in the order of their names."""
    layout = infer_layout(root, label_column, allowed_directories)
    if label_column and not any(partition.label_file for partition in layout.partitions):
        raise ConfigError(f"{root} has no metadata.csv with file_name and `label_column={label_column}`; add it.")
    skipped = dict(layout.skipped)
    rows = []
    for partition in layout.partitions:
        class_images = list_partition_images(root, partition, label_column)
        rows += [(path, class_name, partition.part) for path, class_name in class_images.files]
        skipped |= class_images.skipped

    samples = pd.DataFrame(rows, columns=["id", "name", "part"])
    directory_names = samples["name"].unique().tolist()
    # Robin/ and robin/ are one class, which keeps the first spelling.
    spelling_by_key = {normalize_name(name): name for name in reversed(directory_names)}
    class_names = sorted(spelling_by_key.values())
    class_id_by_key = {normalize_name(name): class_id for class_id, name in enumerate(class_names)}
    class_ids = samples["name"].map({name: class_id_by_key[normalize_name(name)] for name in directory_names})
    samples = samples.drop(columns="name").assign(class_id=class_ids, position=samples.index)
    if not (samples["part"] == "test").any():
        samples = samples.drop(columns="part")
    classes = pd.DataFrame({"id": range(len(class_names)), "name": class_names})
    description = layout.describe()
    return DatasetIndex(classes, samples, notes=[description] if description else [], skipped=skipped)
