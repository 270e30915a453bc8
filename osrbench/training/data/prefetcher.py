"""Loading large images on worker threads ahead of their use, from a cache of decoded and resized copies."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from osrbench.augment.resize import resize_to_square
from osrbench.data import Source
from osrbench.features.cache import FeatureCache, get_free_cache_bytes
from osrbench.features.extraction import compute_image_keys
from osrbench.features.shard_reader import ShardReader
from osrbench.utils.arrays import Array
from osrbench.utils.parallel import get_cpu_count
from osrbench.utils.text import format_gigabytes

logger = logging.getLogger(__name__)

CACHE_VERSION = 1
PIXELS_FIELD = "pixels"
DECODED_IMAGES_PER_TASK = 8
CACHED_IMAGES_PER_TASK = 32
MAX_PENDING_BATCHES = 6  # The current and the next batch, for each stream of a subset.
MAX_FREE_SPACE_FRACTION = 0.5
MIN_ANNOUNCED_BYTES = 1e9


class ResizeSpec(NamedTuple):
    """How an image becomes a square.

    Attributes:
        mode: "squash" changes its aspect ratio, and "center" crops its central square.
        interpolation: "bilinear" or "bicubic".
        use_cache: Whether all images are decoded once into the cache, if it has room. The pixels are the same.
    """

    mode: str
    interpolation: str = "bilinear"
    use_cache: bool = False


class ImagePrefetcher:
    """Loads images as uint8 squares of shape (N, size, size, 3)."""

    def __init__(self, source: Source, sample_ids: Sequence[str], size: int) -> None:
        self._source = source
        self._sample_ids = sample_ids
        self._size = size
        self._executor = ThreadPoolExecutor(get_cpu_count())
        self._get_cache_reader = cache(self._fill_cache)
        self.prefetch = lru_cache(MAX_PENDING_BATCHES)(self._submit_batch)
        source.load_image(sample_ids[0])  # A wrong directory fails now, and the source loads its data on one thread.

    def load_batch(self, indices: tuple[int, ...], spec: ResizeSpec) -> Array:
        """Return the images at `indices`, waiting for an earlier `prefetch` of the same batch if there was one."""
        images, futures = self.prefetch(indices, spec)
        for future in futures:
            future.result()
        return images

    def _submit_batch(self, indices: tuple[int, ...], spec: ResizeSpec) -> tuple[Array, list[Future[None]]]:
        images = np.empty((len(indices), self._size, self._size, 3), np.uint8)
        reader = self._get_cache_reader(spec) if spec.use_cache else None
        task_size = CACHED_IMAGES_PER_TASK if reader else DECODED_IMAGES_PER_TASK

        def load_rows(start: int) -> None:
            rows = slice(start, start + task_size)
            if reader:
                reader.read_into(images[rows], 0, np.array(indices[rows]))
            else:
                images[rows] = [self._decode_image(spec, index) for index in indices[rows]]

        return images, [self._executor.submit(load_rows, start) for start in range(0, len(indices), task_size)]

    def _decode_image(self, spec: ResizeSpec, index: int) -> Array:
        image = self._source.load_image(self._sample_ids[index], self._size).convert("RGB")
        return np.asarray(resize_to_square(image, self._size, spec.mode, spec.interpolation))

    def _fill_cache(self, spec: ResizeSpec) -> ShardReader | None:
        """Decode the images that the cache lacks, and return its reader, or None if they would not fit."""
        pixel_cache = FeatureCache(f"pixels-{CACHE_VERSION}-{self._size}-{spec.mode}-{spec.interpolation}")
        image_keys = compute_image_keys(self._source, self._sample_ids)
        byte_count = pixel_cache.count_missing(image_keys) * 3 * self._size**2
        if byte_count > MAX_FREE_SPACE_FRACTION * get_free_cache_bytes():
            logger.info(
                "The cache has too little room for %s of decoded images, so each step decodes its own, which is "
                "slower. OSRBENCH_CACHE moves the cache.",
                format_gigabytes(byte_count),
            )
            return None
        if byte_count > MIN_ANNOUNCED_BYTES:
            logger.info("Caching %s of decoded images in %s.", format_gigabytes(byte_count), pixel_cache.directory)

        def decode_images(indices: Array) -> Iterator[dict[str, Array]]:
            for image in self._executor.map(partial(self._decode_image, spec), indices.tolist()):
                yield {PIXELS_FIELD: image[None]}

        return ShardReader([pixel_cache.locate_or_compute(image_keys, decode_images, "decoding")], PIXELS_FIELD)
