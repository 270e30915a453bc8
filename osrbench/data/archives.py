"""Downloading a source's image archives, which are too large to fetch without confirmation."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from osrbench.data.download import RemoteFile, download_file, extract_archive
from osrbench.data.source import SOURCES
from osrbench.errors import ConfigError, format_list, make_unknown_name_error
from osrbench.utils.text import format_gigabytes


def find_missing_archives(source: str, parts: Sequence[str], directory: Path) -> dict[str, RemoteFile]:
    """Return the archives of the named `parts` that are not yet extracted in `directory`."""
    archives = SOURCES[source].archives
    if not archives:
        supported = [name for name in SOURCES.get_names() if SOURCES[name].archives]
        raise ConfigError(
            f"download fetches the images of {format_list(supported)} only, got {source!r}; "
            "make-splits fetches small datasets."
        )
    if not parts and len(archives) == 1:
        parts = list(archives)
    if not parts:
        descriptions = [f"{part} ({format_gigabytes(archive.size or 0)})" for part, archive in archives.items()]
        raise ConfigError(f"Name the parts to fetch: {format_list(descriptions)}.")
    for part in parts:
        if part not in archives:
            raise make_unknown_name_error("part", part, archives)
    return {part: archives[part] for part in parts if not (directory / part).exists()}


def download_archives(archives: Mapping[str, RemoteFile], directory: Path) -> None:
    """Download and extract each archive, after checking that there is disk space for both."""
    directory.mkdir(parents=True, exist_ok=True)
    existing_files = [file for archive in archives.values() for file in directory.glob(f"{archive.name}*")]
    required_bytes = 2 * get_total_size(archives) - sum(file.stat().st_size for file in existing_files)
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise ConfigError(
            f"That takes {format_gigabytes(required_bytes)}, but {directory} has {format_gigabytes(free_bytes)} free; "
            "choose another `data`."
        )
    for part, archive in archives.items():
        extract_archive(download_file(archive, directory), directory, part)


def get_total_size(archives: Mapping[str, RemoteFile]) -> int:
    """Return the size of all archives in bytes."""
    return sum(archive.size or 0 for archive in archives.values())
