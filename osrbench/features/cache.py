"""An on-disk cache of per-image network outputs, keyed by image and shared by all splits."""

import logging
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from tqdm import tqdm

from osrbench.errors import ConfigError
from osrbench.utils.arrays import Array, group_indices
from osrbench.utils.filesystem import atomic_file, check_writable, get_cache_dir, remove_temp_files
from osrbench.utils.progress import get_progress_options

FORMAT_VERSION = 1
SHARD_SIZE = 1024  # An interrupted pass loses at most this many images.
KEY_FIELD = "images"
SILENT_WAIT_SECONDS = 2

logger = logging.getLogger(__name__)

# Takes indices into the requested keys, and yields their arrays one batch at a time.
ComputeFn = Callable[[Array], Iterable[Mapping[str, Array]]]


class CacheLocations(NamedTuple):
    """Where each requested image is stored.

    Attributes:
        shards: The shard files, which are structured NumPy arrays.
        shard_indices: Each image's index in `shards`, or -1 if it is missing.
        rows: Each image's row in its shard.
    """

    shards: list[Path]
    shard_indices: Array
    rows: Array


class FeatureCache:
    """The cache of one network and preprocessing: a directory of shards that are written atomically and never changed.

    Args:
        key: The directory's name, which identifies the network and preprocessing.
        shard_size: The number of images in a new shard.
    """

    def __init__(self, key: str, shard_size: int | None = None) -> None:
        self.directory = get_cache_dir() / f"outputs-{FORMAT_VERSION}" / key
        self._shard_size = shard_size or SHARD_SIZE

    def get_or_compute(self, image_keys: Sequence[str], compute: ComputeFn, description: str) -> dict[str, Array]:
        """Return the arrays for `image_keys`, computing and storing those that are missing."""
        locations = self.locate_or_compute(image_keys, compute, description)
        arrays: dict[str, Array] = {}
        for indices in group_indices(locations.shard_indices):
            shard = np.load(locations.shards[locations.shard_indices[indices[0]]], mmap_mode="r")
            for name in shard.dtype.names:
                if name == KEY_FIELD:
                    continue
                if name not in arrays:
                    arrays[name] = np.empty((len(image_keys), *shard[name].shape[1:]), shard[name].dtype)
                arrays[name][indices] = shard[name][locations.rows[indices]]
        return arrays

    def locate_or_compute(self, image_keys: Sequence[str], compute: ComputeFn, description: str) -> CacheLocations:
        """Return where the arrays for `image_keys` are stored, computing those that are missing."""
        key_indices, unique_keys = pd.factorize(pd.Index(image_keys))
        locations = CacheLocations([], np.full(len(unique_keys), -1), np.zeros(len(unique_keys), np.int64))
        self._scan_shards(unique_keys, locations)
        if (locations.shard_indices < 0).any():
            check_writable(self.directory, "set OSRBENCH_CACHE to another directory")
            with self._lock():
                remove_temp_files(self.directory)
                self._scan_shards(unique_keys, locations)
                first_occurrences = np.unique(key_indices, return_index=True)[1]
                missing = np.flatnonzero(locations.shard_indices < 0)
                with tqdm(total=len(missing), **get_progress_options(description, "image")) as progress_bar:
                    for start in range(0, len(missing), self._shard_size):
                        indices = missing[start : start + self._shard_size]
                        batches = compute(first_occurrences[indices])
                        path = self._write_shard(unique_keys[indices].to_numpy(str), batches, progress_bar.update)
                        _add_shard(locations, path, indices, np.arange(len(indices)))
        return CacheLocations(locations.shards, locations.shard_indices[key_indices], locations.rows[key_indices])

    def count_missing(self, image_keys: Sequence[str]) -> int:
        """Return the number of distinct `image_keys` that are not cached."""
        unique_keys = pd.Index(image_keys).unique()
        locations = CacheLocations([], np.full(len(unique_keys), -1), np.zeros(len(unique_keys), np.int64))
        self._scan_shards(unique_keys, locations)
        return int((locations.shard_indices < 0).sum())

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Runs that share the cache wait for each other's results."""
        lock = FileLock(self.directory / ".lock")
        try:
            lock.acquire(timeout=SILENT_WAIT_SECONDS)
        except Timeout:
            logger.info("Waiting for another process, which is filling the same cache.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _scan_shards(self, keys: "pd.Index[str]", locations: CacheLocations) -> None:
        for path in sorted(set(self.directory.glob("*.npy")) - set(locations.shards)):
            with suppress(OSError, ValueError, EOFError):  # The images of a corrupt shard are computed again.
                indices = keys.get_indexer(pd.Index(np.load(path, mmap_mode="r")[KEY_FIELD]))
                rows = np.flatnonzero((indices >= 0) & (locations.shard_indices[indices] < 0))
                _add_shard(locations, path, indices[rows], rows)

    def _write_shard(
        self, keys: Array, batches: Iterable[Mapping[str, Array]], on_batch_end: Callable[[int], object]
    ) -> Path:
        shard = None
        row_count = 0
        for batch in batches:
            if shard is None:
                fields = [(name, values.dtype, values.shape[1:]) for name, values in batch.items()]
                shard = np.empty(len(keys), [(KEY_FIELD, keys.dtype), *fields])
                shard[KEY_FIELD] = keys
            batch_size = len(next(iter(batch.values())))
            for name, values in batch.items():
                shard[name][row_count : row_count + batch_size] = values
            row_count += batch_size
            on_batch_end(batch_size)
        assert shard is not None
        path = self.directory / f"{uuid.uuid4().hex}.npy"
        with _wrap_write_errors(), atomic_file(path) as temp_path, temp_path.open("wb") as file:
            np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(shard))
            file.write(shard.view(np.uint8).data)  # Unlike np.save, this names the cause of a short write.
        return path


def get_free_cache_bytes() -> int:
    """Return the free space on the cache's disk."""
    with _wrap_write_errors():
        get_cache_dir().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(get_cache_dir()).free


@contextmanager
def _wrap_write_errors() -> Iterator[None]:
    """Convert a failure to write to the cache to an error that names the cache."""
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"The cache {get_cache_dir()} cannot be written ({error.strerror}); free some space, or set OSRBENCH_CACHE "
            "to another directory."
        ) from error


def _add_shard(locations: CacheLocations, path: Path, indices: Array, rows: Array) -> None:
    locations.shard_indices[indices] = len(locations.shards)
    locations.rows[indices] = rows
    locations.shards.append(path)
