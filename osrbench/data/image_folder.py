"""Listing the images in a tree of class directories."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osrbench.data.image_io import IMAGE_EXTENSIONS
from osrbench.errors import DataFormatError, format_list

TRAIN_NAMES = ("train", "training", "train_mini", "2021_train", "2021_train_mini")
VALIDATION_NAMES = ("val", "valid", "validation", "dev", "2021_valid")
TEST_NAMES = ("test", "testing", "eval", "evaluation")
MAX_FILES = 20_000_000

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


class ClassImages(NamedTuple):
    """The content of a tree of class directories.

    Attributes:
        files: Each image's path relative to the root, and the name of its class directory.
        skipped: The reason for each file or directory that is not used, by path.
    """

    files: list[tuple[str, str]]
    skipped: dict[str, str]


def list_visible_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """List a directory in name order, without hidden and system files such as `._image.jpg`."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not _is_hidden(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)


def infer_split_directories(names: list[str]) -> dict[str, str]:
    """Map directory or split names to "train", "val" or "test". Without a test split, the validation split is one."""
    train_names = [name for name in names if name.lower() in TRAIN_NAMES]
    validation_names = [name for name in names if name.lower() in VALIDATION_NAMES]
    test_names = [name for name in names if name.lower() in TEST_NAMES]
    if len(train_names) > 1:
        raise DataFormatError(f"The data has several training sets ({format_list(train_names)}); keep one of them.")
    if not train_names:
        return {}
    validation_parts = dict.fromkeys(validation_names, "val" if test_names else "test")
    return {train_names[0]: "train", **validation_parts, **dict.fromkeys(test_names, "test")}


def list_class_images(root: Path, subdirectory: str = "") -> ClassImages:
    """List the images, at any depth, under each class directory of `root/subdirectory`."""
    files: list[tuple[str, str]] = []
    skipped: dict[str, str] = {}
    prefix = f"{subdirectory}/" if subdirectory else ""
    for entry in list_visible_entries(root / subdirectory):
        if not entry.is_dir():
            if has_image_extension(entry.name):
                skipped[_escape_path(prefix + entry.name)] = "it is in no class directory"
            continue
        paths = list(list_images(entry.path, f"{prefix}{entry.name}/", skipped))
        if not paths:
            skipped[_escape_path(f"{prefix}{entry.name}/")] = "it holds no images"
        files += [(path, entry.name) for path in paths]
        if len(files) > MAX_FILES:
            raise DataFormatError(f"{root} holds more than {MAX_FILES:,} images; use a smaller directory.")
    return ClassImages(files, skipped)


def list_images(
    directory: str, prefix: str, skipped: dict[str, str], ancestors: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Yield the images under `directory`, recursively.

    Args:
        directory: The directory to scan.
        prefix: Prepended to each path relative to `directory`.
        skipped: Receives the reason for every other file, by path.
        ancestors: The real paths of the directories being scanned, to detect symbolic link cycles.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        skipped[prefix] = "it links to a directory above it"
        return
    for entry in list_visible_entries(directory):
        path = prefix + entry.name
        if not path.isascii() and _escape_path(path) != path:
            skipped[_escape_path(path)] = "its name is not valid UTF-8"
        elif entry.is_dir():
            yield from list_images(entry.path, f"{path}/", skipped, ancestors | {real_path})
        elif not has_image_extension(entry.name):
            skipped[path] = "it is not a supported image format"
        elif entry.is_file():
            yield path
        else:
            skipped[path] = "it is a broken link, or not a regular file"


def has_image_extension(name: str) -> bool:
    """Return whether a file name ends in a supported image extension."""
    return name.lower().endswith(IMAGE_EXTENSIONS)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _escape_path(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()
