"""The output of a vision transformer's frozen blocks as a network's input. It is read from disk for each batch."""

import math
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from osrbench.data import Source
from osrbench.errors import ConfigError
from osrbench.features.cache import CacheLocations, FeatureCache
from osrbench.features.extraction import compute_image_keys
from osrbench.features.shard_reader import ShardReader
from osrbench.models.last_block import TokenEncoder
from osrbench.models.pretrained import load_frozen_backbone
from osrbench.training.data.cached_views import CachedInputConfig, CachedViewStore, ViewCopy
from osrbench.training.data.dataset import SampleStore
from osrbench.utils.arrays import Array
from osrbench.utils.hashing import hash_parts
from osrbench.utils.parallel import get_cpu_count

CACHE_VERSION = 1  # Increment it when an augmentation's code changes, which the cache key cannot detect.
SHARD_SIZE = 256
TOKENS_FIELD = "tokens"
MIN_BATCH_SIZE = 128  # Below this, the last block's matrix products are limited by reading its weights.


@dataclass(frozen=True)
class TokenConfig(CachedInputConfig):
    """The cached tokens of a few augmented copies of each image, in float16."""

    type_name: ClassVar = "tokens"

    @override
    def load_store(
        self, source: Source, sample_ids: Sequence[str], views: Collection[str], device: torch.device
    ) -> SampleStore:
        store = TokenStore(self.views, views, device)
        image_keys = self.compute_image_keys(source, sample_ids)

        def encode(images: Tensor) -> dict[str, Array]:
            tokens = TokenEncoder(load_frozen_backbone(self.backbone, self.size, device))(images).half()
            if not tokens.isfinite().all():
                raise ConfigError(f"The tokens of {self.backbone} overflow float16; use `budget=finetune`.")
            return {TOKENS_FIELD: tokens.cpu().numpy()}

        locations = []
        for copy in store.copies:
            compute = partial(self.iter_encoded_batches, source, sample_ids, copy, encode, device)
            locations.append(self.get_cache(copy).locate_or_compute(image_keys, compute, f"caching {copy.view} tokens"))
        store.set_locations(locations)
        return store

    @override
    def get_cache(self, copy: ViewCopy) -> FeatureCache:
        return FeatureCache(f"tokens-{self.hash_copy(copy, CACHE_VERSION)}", SHARD_SIZE)

    @override
    def compute_image_keys(self, source: Source, sample_ids: Sequence[str]) -> list[str]:
        return compute_image_keys(source, sample_ids, include_ids=True)

    @override
    def get_draw_key(self, source: Source, sample_id: str) -> str:
        return hash_parts([sample_id.encode()])  # The same on every machine, unlike a file's fingerprint.

    @override
    def measure_copy_bytes(self, backbone: Any, image: Tensor) -> int:
        return 2 * int(TokenEncoder(backbone)(image).numel())


class TokenStore(CachedViewStore):
    """Reads each batch's tokens from the cache."""

    min_batch_size = MIN_BATCH_SIZE

    def __init__(
        self, copies_by_view: Mapping[str, Sequence[ViewCopy]], views: Collection[str], device: torch.device
    ) -> None:
        super().__init__(copies_by_view, views)
        self._device = device

    def set_locations(self, locations: Sequence[CacheLocations]) -> None:
        """Set where the samples of each of `copies` are stored."""
        self._reader = ShardReader(locations, TOKENS_FIELD)
        self.elements_per_sample = math.prod(self._reader.shape)

    @override
    def get_view(self, view: str, indices: Array, random_values: Array) -> Tensor:
        """Return float16 tokens, shape (N, n_tokens + 1, dim)."""
        copies = self.sample_copies(view, random_values)
        shape = (len(indices), *self._reader.shape)
        tokens = torch.empty(shape, dtype=torch.float16, pin_memory=self._device.type == "cuda")
        if self._device.type == "cpu":
            self._reader.read_into(tokens.numpy(), copies, indices)
        else:  # One core cannot copy as fast as an accelerator computes.
            task_count = min(get_cpu_count(), len(indices))
            arguments = (np.array_split(array, task_count) for array in (tokens.numpy(), copies, indices))
            list(self._executor.map(self._reader.read_into, *arguments))
        return tokens.to(self._device, non_blocking=True)

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(get_cpu_count())
