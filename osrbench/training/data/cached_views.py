"""The part that cached inputs share: each view draws from a few fixed, augmented copies of an image."""

import logging
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from typing_extensions import override

from osrbench.data import Source
from osrbench.errors import ConfigError
from osrbench.features.cache import FeatureCache, get_free_cache_bytes
from osrbench.features.exported_model import EvalTransform
from osrbench.features.extraction import BATCH_LIMIT
from osrbench.models.pretrained import load_frozen_backbone
from osrbench.training.data.dataset import EVAL_VIEW, InputConfig, SampleStore
from osrbench.training.data.images import ImageInputConfig
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import get_cache_dir
from osrbench.utils.hashing import hash_json
from osrbench.utils.progress import format_duration
from osrbench.utils.text import format_gigabytes

logger = logging.getLogger(__name__)

MIN_ANNOUNCED_COPIES = 200


class ViewCopy(NamedTuple):
    """One cached augmentation of every image: the image view that it applies, and which random draw of that view."""

    view: str
    draw: int


EVAL_COPY = ViewCopy(EVAL_VIEW, 0)


@dataclass(frozen=True)
class CachedInputConfig(InputConfig):
    """Base class of the inputs that a frozen backbone computes from a few augmented copies of each image.

    A copy's random values are derived from the image, so all splits, seeds and tasks share it.

    Attributes:
        backbone: The timm model's name, with the tag of its weights.
        size: The side of the backbone's input.
        images: The image views from which copies are made.
        views: The copies from which each of a method's views draws.
        type_name: The name under which stored files describe the subclass.
    """

    backbone: str
    size: int
    images: ImageInputConfig
    views: Mapping[str, Sequence[ViewCopy]]

    type_name: ClassVar[str]

    @abstractmethod
    def get_cache(self, copy: ViewCopy) -> FeatureCache:
        """Return the cache of one copy."""

    @abstractmethod
    def compute_image_keys(self, source: Source, sample_ids: Sequence[str]) -> list[str]:
        """Return each image's key in the cache."""

    @abstractmethod
    def get_draw_key(self, source: Source, sample_id: str) -> str:
        """Return the hexadecimal number that seeds an image's augmentations."""

    @abstractmethod
    def measure_copy_bytes(self, backbone: Any, image: Tensor) -> int:
        """Encode a batch of one image, and return the size of the result in the cache."""

    @override
    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type_name, **vars(self), "images": self.images.to_dict()}

    @override
    def get_eval_transform(self, source: Source) -> EvalTransform:
        return replace(self.images.get_eval_transform(source), output_size=self.size)

    @override
    def count_cached_copies(self, views: Collection[str]) -> int:
        return len(list_copies(self.views, views))

    @override
    def announce_caching(
        self, source: Source, requests: Iterable[tuple[Sequence[str], Collection[str]]], device: torch.device
    ) -> None:
        keys_by_copy: dict[ViewCopy, list[str]] = defaultdict(list)
        for sample_ids, views in requests:
            image_keys = self.compute_image_keys(source, sample_ids)
            for copy in list_copies(self.views, views):
                keys_by_copy[copy] += image_keys
        missing_count = sum(self.get_cache(copy).count_missing(keys) for copy, keys in keys_by_copy.items())
        if missing_count < MIN_ANNOUNCED_COPIES:
            return
        backbone = load_frozen_backbone(self.backbone, self.size, device)
        images = torch.zeros(self._get_batch_size(device), 3, self.size, self.size, device=device)
        byte_count = missing_count * self.measure_copy_bytes(backbone, images[:1])
        backbone(images).sum().item()  # The first batch includes one-time costs.
        start_time = time.perf_counter()
        backbone(images).sum().item()
        seconds = (time.perf_counter() - start_time) * missing_count / len(images)
        cache_directory = get_cache_dir()
        free_bytes = get_free_cache_bytes()
        if byte_count > free_bytes:
            raise ConfigError(
                f"Caching takes {format_gigabytes(byte_count)}, but {cache_directory} has "
                f"{format_gigabytes(free_bytes)} free; set OSRBENCH_CACHE to another directory, or lower `image_size`."
            )
        logger.info(
            "Caching %s views, once for all runs: at least %s, and %s in %s.",
            f"{missing_count:,}",
            format_duration(seconds),
            format_gigabytes(byte_count),
            cache_directory,
        )

    def hash_copy(self, copy: ViewCopy, cache_version: int) -> str:
        """Hash everything that determines one copy."""
        image_config = self.images.to_dict()
        image_config["views"] = image_config["views"].get(copy.view)
        return hash_json([cache_version, self.backbone, self.size, image_config, copy])

    def iter_encoded_batches(
        self,
        source: Source,
        sample_ids: Sequence[str],
        copy: ViewCopy,
        encode: Callable[[Tensor], dict[str, Array]],
        device: torch.device,
        indices: Array,
    ) -> Iterator[dict[str, Array]]:
        """Augment the samples at `indices`, and yield the result of `encode` for each batch of them."""
        selected_ids = [sample_ids[index] for index in indices]
        store = self.images.create_store(source, selected_ids, device, for_training=False)
        seeds = ([int(self.get_draw_key(source, sample_id), 16), copy.draw] for sample_id in selected_ids)
        value_count = store.get_random_value_count(copy.view)
        random_values = np.array([np.random.default_rng(seed).random(value_count) for seed in seeds])
        batch_size = self._get_batch_size(device)
        batches = np.split(np.arange(len(indices)), range(batch_size, len(indices), batch_size))
        for batch_index, rows in enumerate(batches):
            for upcoming_rows in batches[batch_index : batch_index + 2]:
                store.prefetch(copy.view, upcoming_rows)
            images = store.get_view(copy.view, rows, random_values[rows])
            yield encode(interpolate(images, self.size, mode="bilinear", antialias=True))

    def _get_batch_size(self, device: torch.device) -> int:
        return max(1, BATCH_LIMIT.get_element_count(device) // (3 * self.size**2))


def list_copies(copies_by_view: Mapping[str, Sequence[ViewCopy]], views: Collection[str]) -> list[ViewCopy]:
    """List the distinct copies that `views` and `EVAL_VIEW` draw from."""
    return list(dict.fromkeys([EVAL_COPY, *(copy for view in views for copy in copies_by_view[view])]))


class CachedViewStore(SampleStore):
    """Base class of the stores whose views are chosen among cached copies.

    Args:
        copies_by_view: The copies from which each view draws.
        views: The views that will be requested, in addition to `EVAL_VIEW`.

    Attributes:
        copies: The distinct copies that those views need.
    """

    def __init__(self, copies_by_view: Mapping[str, Sequence[ViewCopy]], views: Collection[str]) -> None:
        requested = {EVAL_VIEW: [EVAL_COPY]} | {view: list(copies_by_view[view]) for view in views}
        self.copies = list_copies(copies_by_view, views)
        self._copy_indices = {
            view: np.array(list(map(self.copies.index, copies))) for view, copies in requested.items()
        }

    @override
    def get_random_value_count(self, view: str) -> int:
        return 0 if view == EVAL_VIEW else 1

    def sample_copies(self, view: str, random_values: Array) -> Array:
        """Return an index into `copies` for each sample."""
        candidates = self._copy_indices[view]
        if view == EVAL_VIEW:
            return np.full(len(random_values), candidates[0])
        return np.asarray(candidates[(random_values[:, 0] * len(candidates)).astype(np.int64)])
