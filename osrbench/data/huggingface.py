"""Loading Hugging Face datasets, by hub id or from local Parquet files."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from osrbench.data.image_folder import TEST_NAMES, TRAIN_NAMES, VALIDATION_NAMES
from osrbench.data.image_io import ImageFile
from osrbench.errors import ConfigError, DataFormatError, InputError, format_cause, format_list
from osrbench.utils.filesystem import get_cache_dir
from osrbench.utils.hashing import hash_parts

ZIP_SCHEME = "zip://"
HASHED_IMAGE_COUNT = 256
MAX_PARQUET_DEPTH = 2  # The hub has a directory for each configuration, sometimes with one for each split inside.


def is_hub_data(data: Path) -> bool:
    """Return whether `data` holds Parquet files, or is not a local path and has the form `owner/name`."""
    if data.exists():
        return bool(_list_parquet_files(data))
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data.as_posix()) is not None


def resolve_revision(hub_id: Path, revision: str | None) -> str | None:
    """Return the commit that `revision` names now, or `revision` itself if it is one or the hub cannot be reached."""
    from huggingface_hub import HfApi

    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    try:
        return HfApi().dataset_info(hub_id.as_posix(), revision=revision).sha
    except Exception:  # Loading then either uses a cached copy, or reports the cause.
        return revision


def load_splits(data: Path, config: str | None = None, revision: str | None = None) -> dict[str, Any]:
    """Load each split as a `datasets.Dataset`, by name."""
    import datasets

    if not is_hub_data(data):
        cause = "holds no Parquet files" if data.exists() else "does not exist"
        raise DataFormatError(f"{data} {cause}; give Parquet files, or a hub id of the form OWNER/NAME.")
    try:
        if not data.exists():
            return dict(datasets.load_dataset(data.as_posix(), config, revision=revision))
        cache_directory = str(get_cache_dir() / "datasets")
        files_by_split = _group_files_by_split(data / config if config else data)
        return {
            name: datasets.Dataset.from_parquet(files, cache_dir=cache_directory)
            for name, files in files_by_split.items()
        }
    except InputError:
        raise
    except Exception as error:  # The library passes on whatever its network and file layers raise.
        if config is None and isinstance(error, ValueError) and not data.exists():
            with suppress(OSError, ValueError):
                config_names = datasets.get_dataset_config_names(data.as_posix(), revision=revision)
                if len(config_names) > 1:
                    error = _make_config_error(data, config_names)
            if isinstance(error, ConfigError):
                raise error from None
        cause = format_cause(error.__cause__ or error)
        raise DataFormatError(f"{data} could not be loaded ({cause}); check the id or the files.") from error


def find_image_column(dataset: Any) -> str:
    """Return the name of the column that holds encoded images."""
    import pyarrow as pa

    def is_image_type(data_type: Any) -> bool:
        if pa.types.is_struct(data_type):
            return "bytes" in data_type.names
        return data_type in (pa.binary(), pa.large_binary())

    columns = [column.name for column in dataset.data.schema if is_image_type(column.type)]
    candidates = [name for name in columns if name.lower() in ("image", "img")] or columns
    if len(candidates) != 1:
        raise DataFormatError(
            f"The data needs one column of images, or one named image; it has {format_list(dataset.column_names)}."
        )
    return str(candidates[0])


def get_cell_image(cell: Any) -> ImageFile:
    """Return the encoded image, or the path, in one Arrow cell of an image column."""
    value = cell.as_py()
    if not isinstance(value, dict):
        return value or b""
    if not value["bytes"] and value.get("path"):
        return _read_zip_member(value["path"]) if value["path"].startswith(ZIP_SCHEME) else Path(value["path"])
    return value["bytes"] or b""


def hash_image_columns(columns: Mapping[str, Any]) -> str:
    """Hash each split's order of images: every image's size or file name, and the content of some of them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    parts = []
    for name, column in sorted(columns.items()):
        is_struct = pa.types.is_struct(column.type)
        contents = pc.struct_field(column, "bytes") if is_struct else column
        parts += [name.encode(), np.asarray(pc.binary_length(contents).fill_null(0), "<i8").tobytes()]
        parts += [
            contents[row].as_py() or b"" for row in range(0, len(column), max(1, len(column) // HASHED_IMAGE_COUNT))
        ]
        if is_struct and "path" in column.type.names:
            paths = pc.struct_field(column, "path").filter(contents.is_null()).to_pylist()
            parts.append("\0".join(Path(str(path).partition("::")[0]).name for path in paths).encode())
    return hash_parts(parts)


def _make_config_error(data: Path, names: Iterable[str]) -> ConfigError:
    return ConfigError(f"{data} has several configurations ({format_list(names, 20)}); choose one with `config`.")


def _read_zip_member(path: str) -> bytes:
    """Read `zip://MEMBER::ARCHIVE`. An image that cannot be read is returned as no bytes."""
    member, _, archive = path.removeprefix(ZIP_SCHEME).partition("::")
    try:
        return _open_zip(archive, os.getpid()).read(member)
    except (OSError, KeyError, zipfile.BadZipFile):
        return b""


@lru_cache(maxsize=64)
def _open_zip(archive: str, _process_id: int) -> zipfile.ZipFile:
    """Open a local archive or one on the hub, once in each process, because a forked file shares its position."""
    if archive.startswith("hf://"):
        from huggingface_hub import HfFileSystem, hf_hub_download

        file: Any = HfFileSystem().resolve_path(archive)
        archive = str(
            hf_hub_download(file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision)
        )
    return zipfile.ZipFile(archive)


def _list_parquet_files(data: Path) -> list[Path]:
    if data.is_file():
        return [data] if data.suffix.lower() == ".parquet" else []
    patterns = ["*/" * depth + "[!.]*.parquet" for depth in range(MAX_PARQUET_DEPTH + 1)]
    return sorted(file for pattern in patterns for file in data.glob(pattern))


def _group_files_by_split(data: Path) -> dict[str, list[str]]:
    files_by_split = defaultdict(list)
    for file in _list_parquet_files(data):
        words = re.split(r"[^a-z]+", "/".join(file.relative_to(data).parts).lower())
        split_words = [word for word in words if word in TRAIN_NAMES + VALIDATION_NAMES + TEST_NAMES]
        files_by_split[split_words[-1] if split_words else "train"].append(file)
    top_directories = {file.relative_to(data).parts[0] for file in _list_parquet_files(data) if data.is_dir()}
    spans_directories = any(len({file.parent for file in files}) > 1 for files in files_by_split.values())
    if spans_directories and len(top_directories) > 1:
        raise _make_config_error(data, sorted(top_directories))
    if not files_by_split or spans_directories:
        raise DataFormatError(
            f"{data} must hold the Parquet files of exactly one dataset; give that dataset's directory."
        )
    return {name: [str(file) for file in files] for name, files in files_by_split.items()}
