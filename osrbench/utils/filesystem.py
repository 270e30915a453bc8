"""Data and cache locations, atomic writes and versioned JSON manifests."""

import json
import os
import platform
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from osrbench.errors import ConfigError, DataFormatError, InputError, format_cause

PathLike = str | os.PathLike[str]

TEMP_PREFIX = ".partial-"
COMPLETE_NAME = ".complete"  # A finished temporary directory whose entries are being moved to its parent.


def get_package_data_dir(name: str) -> Path:
    """Return the shipped `splits` or `leaderboards` directory, inside an installed wheel or in a checkout."""
    package_directory = Path(__file__).parents[1]
    if (package_directory / "packaged").is_dir():
        return package_directory / "packaged" / name
    return package_directory.parent / name


def get_cache_dir() -> Path:
    """Return `$OSRBENCH_CACHE`, or else `osrbench` in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("OSRBENCH_CACHE") or user_cache / "osrbench").expanduser()


def check_file_exists(path: PathLike) -> Path:
    """Return `path` as a `Path` after checking that it is a regular file."""
    file = Path(path)
    if not file.is_file():
        cause = "is a directory, not a file" if file.is_dir() else "does not exist"
        raise DataFormatError(f"{file} {cause}; check the path.")
    return file


def check_writable(directory: Path, hint: str = "choose another path") -> None:
    """Check that `directory`, or its nearest existing parent, can be written to."""
    existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        raise ConfigError(f"{directory} cannot be written ({error.strerror}); {hint}.") from error


def check_output_directory(directory: Path) -> None:
    """Check that `directory` is new or empty, apart from temporary files, and writable."""
    complete_interrupted_write(directory)
    if directory.exists() and (not directory.is_dir() or _list_lasting_entries(directory)):
        raise _make_occupied_error(directory)
    check_writable(directory)


def complete_interrupted_write(directory: Path) -> None:
    """Finish an `atomic_directory` that was killed while it moved its entries, and remove what killed ones left."""
    _move_complete_entries(directory)
    for parent in (directory, directory.parent):
        for path in parent.glob(f"{TEMP_PREFIX}*"):
            if _is_abandoned(path):
                _remove_path(path)


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose content moves to `directory` only if the block succeeds."""
    check_output_directory(directory)
    # An existing directory may be a mount point or a shell's working directory, so it is filled and not replaced.
    fill_existing = directory.exists()
    temp_path = (directory if fill_existing else directory.parent) / _make_temp_name()
    temp_path.mkdir(parents=True)
    try:
        yield temp_path
        try:
            # Renaming onto a directory that has entries fails, so only one of several processes succeeds.
            temp_path.rename(directory / COMPLETE_NAME if fill_existing else directory)
        except OSError as error:
            if not directory.exists():
                raise
            raise _make_occupied_error(directory) from error
        if fill_existing:
            if _list_lasting_entries(directory) != [directory / COMPLETE_NAME]:
                (directory / COMPLETE_NAME).rename(temp_path)
                raise _make_occupied_error(directory)
            _move_complete_entries(directory)
    finally:
        shutil.rmtree(temp_path, ignore_errors=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(_make_temp_name())
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def remove_temp_files(directory: Path) -> None:
    """Delete what killed atomic writes left under `directory`. The caller must be its only writer."""
    for path in list(directory.rglob(f"{TEMP_PREFIX}*")):
        _remove_path(path)


def to_json(content: Mapping[str, Any]) -> str:
    """Serialize `content` as indented, strict JSON."""
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a JSON file atomically."""
    write_text(path, to_json(content))


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic_file(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="")


def read_manifest(path: Path, supported_version: int, expected_directory: str) -> tuple[dict[str, Any], int]:
    """Read the JSON file that describes a directory.

    Args:
        path: The JSON file.
        supported_version: The newest format version that the caller can read.
        expected_directory: What the parent directory should be, for the error message.

    Returns:
        The content without its `format_version`, and that version.

    Raises:
        DataFormatError: If the file is missing, corrupt or too new.
    """
    if not path.is_file():
        cause = f"has no {path.name}" if path.parent.exists() else "does not exist"
        raise DataFormatError(f"{path.parent} {cause}; expected {expected_directory}.")
    with wrap_decode_errors(path):
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        check_format_version(path, version, supported_version)
    return content, version


def check_format_version(path: Path, version: int, supported_version: int) -> None:
    """Check that a stored file is not newer than this release."""
    if version > supported_version:
        raise DataFormatError(f"{path} has format version {version}, newer than this osrbench reads; upgrade it.")


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Convert a failure to decode a file that osrbench wrote to a `DataFormatError`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise DataFormatError(f"{path} is corrupt ({format_cause(error)}); restore it or create it again.") from error


def _make_temp_name() -> str:
    return f"{_get_host_prefix()}{os.getpid()}-{uuid.uuid4().hex[:12]}"


def _get_host_prefix() -> str:
    return f"{TEMP_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"


def _is_abandoned(temp_path: Path) -> bool:
    """Return whether the process that created `temp_path` ran on this host and has ended."""
    process_id = temp_path.name.removeprefix(_get_host_prefix()).partition("-")[0]
    if os.name != "posix" or not process_id.isdecimal():
        return False
    try:
        os.kill(int(process_id), 0)  # Signal 0 only tests whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _list_lasting_entries(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if not path.name.startswith(TEMP_PREFIX)]


def _move_complete_entries(directory: Path) -> None:
    complete_path = directory / COMPLETE_NAME
    if not complete_path.is_dir():
        return
    # Readers look for the JSON manifest, so it is moved last. Another process may be moving the same entries.
    for entry in sorted(complete_path.glob("*"), key=lambda entry: entry.suffix == ".json"):
        if not (directory / entry.name).exists():
            with suppress(FileNotFoundError):
                entry.rename(directory / entry.name)
    _remove_path(complete_path)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _make_occupied_error(directory: Path) -> ConfigError:
    return ConfigError(f"{directory} already holds something else; choose another `out`.")
