"""Readers for the three descriptions of iNat2021: annotation files, a category table and the image directories."""

import mmap
import re
import tarfile
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from osrbench.data.download import wrap_archive_errors
from osrbench.data.image_folder import list_class_images
from osrbench.errors import DataFormatError, format_list
from osrbench.utils.arrays import Array
from osrbench.utils.table_reader import as_non_negative_integers, read_table

RANKS = ("kingdom", "phylum", "class", "order", "family", "genus")
CATEGORY_DIRECTORY_PATTERN = re.compile(r"[0-9]{5}(_[^_]+){7}")
MAX_ANNOTATION_BYTES = 8_000_000_000  # The largest official file has 1.1 GB.
READ_CHUNK_BYTES = 1 << 24


class Annotations(NamedTuple):
    """One part of the dataset.

    Attributes:
        categories: The columns `id`, `name` and `RANKS`.
        images: The columns `id` and `class_id`.
        is_official_order: Whether `images` is in the order of the official annotation file.
    """

    categories: pd.DataFrame
    images: pd.DataFrame
    is_official_order: bool = True


class _ImageEntry(msgspec.Struct, gc=False):
    id: int
    file_name: str


class _AnnotationEntry(msgspec.Struct, gc=False):
    image_id: int
    category_id: int


class _AnnotationFile(msgspec.Struct):
    images: list[_ImageEntry]
    annotations: list[_AnnotationEntry]
    categories: list[dict[str, object]]


def read_annotations(path: Path) -> Annotations:
    """Read an official JSON file or its archive, decoding only the fields that a split needs."""
    try:
        content = msgspec.json.decode(_read_json_bytes(path), type=_AnnotationFile)
    except msgspec.DecodeError as error:
        raise DataFormatError(
            f"{path} is truncated or is not an iNat2021 annotation file ({error}); download it again."
        ) from error

    categories = pd.DataFrame(content.categories).reindex(columns=["id", "name", *RANKS])
    categories = categories.sort_values("id", ignore_index=True)
    labels = pd.Series(
        _collect_field(content.annotations, "category_id", np.int64),
        index=_collect_field(content.annotations, "image_id", np.int64),
    )
    is_valid = labels.index.is_unique and categories["id"].is_unique
    if is_valid:
        labels = labels.reindex(_collect_field(content.images, "id", np.int64))
        is_valid = bool(labels.isin(categories["id"]).all())
    if not is_valid:
        raise DataFormatError(f"{path} does not give each image exactly one of its categories; download it again.")
    # dtype=object avoids a second copy of 2.7 million strings.
    file_names = pd.Series(_collect_field(content.images, "file_name", object), dtype=object)
    return Annotations(categories, pd.DataFrame({"id": file_names, "class_id": labels.to_numpy(np.int64)}))


def read_image_directories(root: Path, directory: str, part: str) -> Annotations:
    """Derive annotations from the category directories in `root/directory`. Sample ids start with `part`."""
    files = list_class_images(root, directory).files
    category_names = list(dict.fromkeys(name for _, name in files))
    for name in category_names:
        if not CATEGORY_DIRECTORY_PATTERN.fullmatch(name):
            raise DataFormatError(
                f"{root / directory / name} is not named like an iNat2021 category; use make-splits folder."
            )
    rows = [(part + path.removeprefix(directory), int(name[:5])) for path, name in files]
    images = pd.DataFrame(rows, columns=["id", "class_id"])
    return Annotations(parse_category_directories(category_names), images, is_official_order=False)


def parse_category_directories(names: list[str]) -> pd.DataFrame:
    """Parse the id and lineage in each category directory's name. Other names are ignored."""
    rows = []
    for name in filter(CATEGORY_DIRECTORY_PATTERN.fullmatch, names):
        category_id, *lineage, epithet = name.split("_")
        rows.append((int(category_id), f"{lineage[-1]} {epithet}", *lineage))
    return pd.DataFrame(rows, columns=["id", "name", *RANKS])


def read_category_table(path: Path) -> pd.DataFrame:
    """Read a CSV table of the categories, with each one's number of training images as `n_train`."""
    integer_columns = ("id", "n_train")
    required_columns = (*integer_columns, *RANKS)
    table = read_table(
        path,
        is_selected=lambda name: name in (*required_columns, "name"),
        expected_columns=format_list(required_columns),
        is_numeric=lambda name: name in integer_columns,
    )
    missing_columns = [name for name in required_columns if name not in table]
    if missing_columns:
        raise DataFormatError(f"{path} lacks the column {format_list(missing_columns)}; add it.")
    table = table.assign(**{name: as_non_negative_integers(table[name], path) for name in integer_columns})
    duplicate_ids = table["id"][table.duplicated("id", keep=False)]
    if len(duplicate_ids):
        rows = format_list(duplicate_ids.index[duplicate_ids == duplicate_ids.iloc[0]])
        raise DataFormatError(f"{path} has the same id in rows {rows}; keep one.")
    return table.sort_values("id")


def _collect_field(entries: Sequence[msgspec.Struct], name: str, dtype: type) -> Array:
    return np.fromiter(map(attrgetter(name), entries), dtype, len(entries))


def _read_json_bytes(path: Path) -> bytes | bytearray | mmap.mmap:
    if path.suffix == ".json":
        size = path.stat().st_size
        _check_annotation_size(path, size)
        with path.open("rb") as file:  # A memory map avoids copying a gigabyte.
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
    json_name = path.name.removesuffix(".tar.gz")
    with wrap_archive_errors(path), tarfile.open(path) as archive:
        for member in archive:
            if Path(member.name).name == json_name and member.isfile() and (stream := archive.extractfile(member)):
                _check_annotation_size(path, member.size)
                content = bytearray(member.size)
                for start in range(0, member.size, READ_CHUNK_BYTES):  # A single read would need twice the memory.
                    content[start : start + READ_CHUNK_BYTES] = stream.read(READ_CHUNK_BYTES)
                return content
    raise DataFormatError(f"{path} does not hold {json_name}; download it again.")


def _check_annotation_size(path: Path, size: int) -> None:
    if size > MAX_ANNOTATION_BYTES:
        raise DataFormatError(
            f"{path} holds {size / 1e9:.0f} GB, far more than any iNat2021 annotation file; check it."
        )
