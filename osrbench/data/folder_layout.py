"""Inferring how a directory of images is laid out: its partitions, and where each one's labels are."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from osrbench.data.image_folder import (
    ClassImages,
    has_image_extension,
    infer_split_directories,
    list_class_images,
    list_images,
    list_visible_entries,
)
from osrbench.errors import DataFormatError, format_list
from osrbench.utils.filesystem import wrap_decode_errors
from osrbench.utils.table_reader import normalize_column_name, read_text_table

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")  # Of the Hugging Face imagefolder format.
TINY_IMAGENET_LABELS = "val_annotations.txt"
DEFAULT_LABEL_COLUMN = "label"


class Partition(NamedTuple):
    """One directory of labelled images.

    Attributes:
        directory: Its path relative to the root, which is empty for the root itself.
        part: "train", "val" or "test".
        label_file: The table of its images' labels, or None if they are in class directories.
    """

    directory: str
    part: str
    label_file: Path | None = None


class FolderLayout(NamedTuple):
    """The partitions of a dataset, and the reason for each directory that is not used, by path."""

    partitions: list[Partition]
    skipped: dict[str, str]

    def describe(self) -> str | None:
        """State the layout, unless it is just a directory for each class."""
        descriptions = []
        for directory, part, label_file in self.partitions:
            origin = f", labelled by {label_file.name}" if label_file else ""
            if directory or label_file:
                descriptions.append(f"{directory or '.'}/ as {part}{origin}")
        return f"Layout: {'; '.join(descriptions)}." if descriptions else None


def infer_layout(
    root: Path, label_column: str | None = None, allowed_directories: Sequence[str] | None = None
) -> FolderLayout:
    """Decide whether the directories of `root` are partitions or classes, one of which may be called "train".

    Raises:
        DataFormatError: If they are named like partitions, but nothing gives the training images' classes.
    """
    directories = [entry.name for entry in list_visible_entries(root) if entry.is_dir()]
    if allowed_directories is not None:
        directories = [name for name in directories if name in allowed_directories]
    parts = infer_split_directories(directories)
    label_files = {name: _find_label_file(root / name, label_column) for name in parts}
    labelled_names = [name for name in parts if label_files[name] or _holds_class_directories(root / name)]
    are_all_partitions = bool(parts) and len(parts) == len(directories)
    has_labelled_training = any(parts[name] == "train" for name in labelled_names)
    if are_all_partitions and not has_labelled_training:
        raise DataFormatError(
            f"{root} holds {format_list(f'{name}/' for name in parts)}, but no classes for training; put the images in "
            f"a directory for each class, or add a {METADATA_NAMES[0]} with file_name and "
            f"{label_column or DEFAULT_LABEL_COLUMN}."
        )
    if not has_labelled_training or (len(parts) == 1 and not are_all_partitions):
        return FolderLayout([Partition("", "train", _find_label_file(root, label_column))], {})

    skipped = {
        f"{name}/": "its images have no labels" if name in parts else "it is neither for training nor for testing"
        for name in directories
        if name not in labelled_names
    }
    labelled_parts = infer_split_directories(labelled_names)
    return FolderLayout([Partition(name, part, label_files[name]) for name, part in labelled_parts.items()], skipped)


def list_partition_images(root: Path, partition: Partition, label_column: str | None = None) -> ClassImages:
    """List one partition's images with their classes."""
    if partition.label_file is None:
        return list_class_images(root, partition.directory)
    prefix = f"{partition.directory}/" if partition.directory else ""
    table = _read_label_table(partition.label_file, label_column)
    assert table is not None
    table = table.dropna().drop_duplicates()
    repeated_names = table["file_name"][table["file_name"].duplicated()]
    if len(repeated_names):
        raise DataFormatError(f"{partition.label_file} gives {repeated_names.iloc[0]} more than one label; keep one.")
    label_by_path = dict(zip(prefix + table["file_name"], table["label"], strict=True))
    skipped: dict[str, str] = {}
    paths = list(list_images(str(root / partition.directory), prefix, skipped))
    skipped.pop(prefix + partition.label_file.name, None)
    skipped |= {path: f"{partition.label_file.name} has no label for it" for path in paths if path not in label_by_path}
    skipped |= dict.fromkeys(
        sorted(label_by_path.keys() - set(paths) - skipped.keys()), "it is listed, but does not exist"
    )
    return ClassImages([(path, label_by_path[path]) for path in paths if path in label_by_path], skipped)


def _holds_class_directories(directory: Path) -> bool:
    entries = list_visible_entries(directory)
    subdirectories = [entry.name for entry in entries if entry.is_dir()]
    is_flat = subdirectories == ["images"]
    return not is_flat and len(subdirectories) > sum(has_image_extension(entry.name) for entry in entries)


def _find_label_file(directory: Path, label_column: str | None) -> Path | None:
    """Return the table of labels in `directory`. Class directories take precedence, unless `label_column` is named."""
    if label_column is None and _holds_class_directories(directory):
        return None
    paths = (directory / name for name in (TINY_IMAGENET_LABELS, *METADATA_NAMES))
    return next((path for path in paths if path.is_file() and _read_label_table(path, label_column) is not None), None)


def _read_label_table(path: Path, label_column: str | None) -> pd.DataFrame | None:
    """Return the columns `file_name` and `label`, or None if the file lacks one."""
    column = normalize_column_name(label_column or DEFAULT_LABEL_COLUMN)
    with wrap_decode_errors(path):
        if path.name == TINY_IMAGENET_LABELS:
            table = pd.read_csv(path, sep="\t", header=None, usecols=[0, 1], names=["file_name", column], dtype=str)
            table["file_name"] = "images/" + table["file_name"]
        elif path.suffix == ".jsonl":
            table = pd.read_json(path, lines=True).rename(columns=normalize_column_name).convert_dtypes()
        else:
            table = read_text_table(path, ("file_name", column))
    if not {"file_name", column} <= set(table.columns):
        return None
    file_names = table["file_name"].astype("string").str.replace("\\", "/").str.removeprefix("./")
    return pd.DataFrame({"file_name": file_names, "label": table[column].astype("string")})
