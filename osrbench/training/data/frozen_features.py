"""A frozen, pretrained backbone's pooled features as a network's input."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from osrbench.data import Source
from osrbench.features.cache import FeatureCache
from osrbench.features.extraction import compute_image_keys
from osrbench.models.pretrained import load_frozen_backbone
from osrbench.runtime.devices import to_device
from osrbench.training.data.cached_views import CachedInputConfig, CachedViewStore, ViewCopy
from osrbench.training.data.dataset import SampleStore
from osrbench.utils.arrays import Array
from osrbench.utils.hashing import hash_parts

CACHE_VERSION = 1  # Increment it when an augmentation's code changes, which the cache key cannot detect.


@dataclass(frozen=True)
class FrozenFeatureConfig(CachedInputConfig):
    """The cached features of a few augmented copies of each image."""

    type_name: ClassVar = "frozen_features"

    @override
    def load_store(
        self, source: Source, sample_ids: Sequence[str], views: Collection[str], device: torch.device
    ) -> SampleStore:
        store = FeatureStore(self.views, views)
        image_keys = self.compute_image_keys(source, sample_ids)

        def encode(images: Tensor) -> dict[str, Array]:
            return {"features": load_frozen_backbone(self.backbone, self.size, device)(images).half().cpu().numpy()}

        features = []
        for copy in store.copies:
            compute = partial(self.iter_encoded_batches, source, sample_ids, copy, encode, device)
            features.append(self.get_cache(copy).get_or_compute(image_keys, compute, f"caching {copy.view} features"))
        store.set_features(torch.from_numpy(np.stack([arrays["features"] for arrays in features])).to(device))
        return store

    @override
    def get_cache(self, copy: ViewCopy) -> FeatureCache:
        return FeatureCache(f"frozen-{self.hash_copy(copy, CACHE_VERSION)}")

    @override
    def compute_image_keys(self, source: Source, sample_ids: Sequence[str]) -> list[str]:
        return compute_image_keys(source, sample_ids)

    @override
    def get_draw_key(self, source: Source, sample_id: str) -> str:
        return hash_parts([source.get_fingerprint(sample_id)])

    @override
    def measure_copy_bytes(self, backbone: Any, image: Tensor) -> int:
        return 2 * int(backbone(image).numel())


class FeatureStore(CachedViewStore):
    """Keeps the features of all copies on the device."""

    def set_features(self, features: Tensor) -> None:
        """Set the features, shape (len(copies), n_samples, feature_dim)."""
        _, self._sample_count, self.elements_per_sample = features.shape
        self._features = features.flatten(0, 1)

    @override
    def get_view(self, view: str, indices: Array, random_values: Array) -> Tensor:
        rows = self.sample_copies(view, random_values) * self._sample_count + indices
        return self._features.index_select(0, to_device(rows, self._features.device)).float()
