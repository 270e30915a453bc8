"""Reading single rows of a cache's shards. Nothing is mapped, so memory does not grow with the cache."""

from collections.abc import Sequence

import numpy as np

from osrbench.errors import DataFormatError
from osrbench.features.cache import CacheLocations
from osrbench.utils.arrays import Array, group_indices


class ShardReader:
    """Reads one field of the same samples from one or more caches. It may be called from several threads at once.

    Args:
        locations: Where each cache stores the samples.
        field: The field's name.

    Attributes:
        shape: The shape of one sample's value.
    """

    def __init__(self, locations: Sequence[CacheLocations], field: str) -> None:
        self._paths: list[str] = []
        path_indices, offsets = [], []
        for shards, shard_indices, rows in locations:
            starts, strides = np.zeros((2, len(shards)), np.int64)
            for index in np.unique(shard_indices):
                shard = np.load(shards[index], mmap_mode="r")
                field_type, field_offset = shard.dtype.fields[field]
                starts[index], strides[index] = shard.offset + field_offset, shard.dtype.itemsize
                self.shape: tuple[int, ...] = field_type.shape
            path_indices.append(len(self._paths) + shard_indices)
            offsets.append(starts[shard_indices] + rows * strides[shard_indices])
            self._paths += map(str, shards)
        self._path_indices, self._offsets = np.stack(path_indices), np.stack(offsets)

    def read_into(self, out: Array, cache_indices: Array | int, sample_indices: Array) -> None:
        """Fill each row of the contiguous array `out` with one sample from one cache."""
        path_indices = self._path_indices[cache_indices, sample_indices]
        offsets = self._offsets[cache_indices, sample_indices]
        buffers = out.reshape(len(out), -1).view(np.uint8)
        for rows in group_indices(path_indices):
            path = self._paths[path_indices[rows[0]]]
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                for row in rows.tolist():
                    file.seek(offsets[row])
                    if file.readinto(buffers[row].data) != buffers.shape[1]:
                        raise DataFormatError(f"{path} is truncated; delete it, and repeat the command.")
