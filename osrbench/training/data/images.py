"""Images as a network's input. Small ones stay on the device, and large ones are decoded for each batch."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from osrbench.augment.resize import resize_batch
from osrbench.augment.transforms import Augmentation, apply_augmentations
from osrbench.data import Source
from osrbench.data.array_source import ArraySource
from osrbench.features.exported_model import EvalTransform
from osrbench.runtime import distributed
from osrbench.runtime.devices import to_device
from osrbench.training.data.dataset import EVAL_VIEW, InputConfig, SampleStore
from osrbench.training.data.prefetcher import ImagePrefetcher, ResizeSpec
from osrbench.utils.arrays import Array

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_PRERESIZED_SIZE = 32  # In-memory images are resized once up to this size, and for each batch above it.
CPU_CHUNK_ELEMENTS = 1 << 21  # Augmented at a time on a CPU, so that they fit in its cache.


@dataclass(frozen=True)
class ImageInputConfig(InputConfig):
    """Images that are resized to a square, augmented, scaled to [0, 1] and normalized.

    Attributes:
        size: The side of the square, before augmentation.
        views: The augmentations of each view. `EVAL_VIEW` has none unless it is listed.
        mean: The normalization's mean, by channel.
        std: Its standard deviation, by channel.
        eval_resize: How an image file becomes a square for `EVAL_VIEW`: "squash" or "center".
        train_resize: The same for the other views.
        interpolation: The filter of that resize: "bilinear" or "bicubic".
    """

    size: int
    views: Mapping[str, Sequence[Augmentation]]
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    eval_resize: str = "squash"
    train_resize: str = "squash"
    interpolation: str = "bilinear"

    @override
    def load_store(
        self, source: Source, sample_ids: Sequence[str], views: Collection[str], device: torch.device
    ) -> SampleStore:
        return self.create_store(source, sample_ids, device, for_training=True)

    def create_store(
        self, source: Source, sample_ids: Sequence[str], device: torch.device, *, for_training: bool
    ) -> "ImageStore":
        """Create a store. Only one `for_training` caches resized copies and divides decoding among the processes."""
        if not isinstance(source, ArraySource):
            return LazyImageStore(self, ImagePrefetcher(source, sample_ids, self.size), device, for_training)
        images = torch.from_numpy(source.load_pixels(sample_ids)).contiguous()
        if self.size <= MAX_PRERESIZED_SIZE:
            images = resize_batch(images, self.size)
        return InMemoryImageStore(self, images.to(device))

    @override
    def to_dict(self) -> dict[str, Any]:
        views = {name: [augmentation.to_dict() for augmentation in view] for name, view in self.views.items()}
        return {"type": "images", **vars(self), "views": views}

    @override
    def get_eval_transform(self, source: Source) -> EvalTransform:
        steps = tuple((step.type_name, step.to_dict()["size"]) for step in self.views.get(EVAL_VIEW, ()))
        resize = "tensor" if isinstance(source, ArraySource) else self.eval_resize
        return EvalTransform(self.size, resize, self.interpolation, steps, self.mean, self.std)


class ImageStore(SampleStore):
    """Augments and normalizes the images that a subclass loads."""

    def __init__(self, config: ImageInputConfig) -> None:
        self._config = config
        self._views = {EVAL_VIEW: (), **config.views}
        output_sizes = [getattr(augmentation, "size", 0) for augmentation in self._views[EVAL_VIEW]]
        self.elements_per_sample = len(config.mean) * max([config.size, *output_sizes[-1:]]) ** 2

    @abstractmethod
    def load_images(self, view: str, indices: Array) -> Tensor:
        """Return uint8 images of shape (N, C, size, size), before augmentation."""

    @override
    def get_random_value_count(self, view: str) -> int:
        return sum(augmentation.random_value_count for augmentation in self._views[view])

    @override
    def get_view(self, view: str, indices: Array, random_values: Array) -> Tensor:
        images = self.load_images(view, indices).expand(-1, len(self._config.mean), -1, -1)
        chunk_size = max(1, CPU_CHUNK_ELEMENTS // self.elements_per_sample) if images.is_cpu else len(images)
        chunks = [
            apply_augmentations(
                images[start : start + chunk_size], self._views[view], random_values[start : start + chunk_size]
            )
            for start in range(0, len(images), chunk_size)
        ]
        images = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        mean = to_device(np.array(self._config.mean, np.float32).reshape(-1, 1, 1) * 255, images.device)
        std = to_device(np.array(self._config.std, np.float32).reshape(-1, 1, 1) * 255, images.device)
        return images.to(torch.float32, memory_format=torch.channels_last).sub_(mean).div_(std)


class InMemoryImageStore(ImageStore):
    """Keeps all images on the device."""

    def __init__(self, config: ImageInputConfig, images: Tensor) -> None:
        super().__init__(config)
        self._images = images

    @override
    def load_images(self, view: str, indices: Array) -> Tensor:
        return resize_batch(self._images.index_select(0, to_device(indices, self._images.device)), self._config.size)


class LazyImageStore(ImageStore):
    """Decodes image files for each batch."""

    def __init__(
        self, config: ImageInputConfig, prefetcher: ImagePrefetcher, device: torch.device, for_training: bool
    ) -> None:
        super().__init__(config)
        self._prefetcher = prefetcher
        self._device = device
        self._for_training = for_training

    @override
    def prefetch(self, view: str, indices: Array) -> None:
        self._prefetcher.prefetch(self._get_local_indices(indices), self._get_resize_spec(view))

    @override
    def load_images(self, view: str, indices: Array) -> Tensor:
        pixels = self._prefetcher.load_batch(self._get_local_indices(indices), self._get_resize_spec(view))
        images = to_device(pixels, self._device)
        if self._for_training:
            images = distributed.all_gather_with_grad(images, len(indices))
        return images.permute(0, 3, 1, 2).contiguous()

    def _get_local_indices(self, indices: Array) -> tuple[int, ...]:
        if self._for_training:
            indices = indices[distributed.get_local_slice(len(indices))]
        return tuple(indices.tolist())

    def _get_resize_spec(self, view: str) -> ResizeSpec:
        if view == EVAL_VIEW:
            return ResizeSpec(self._config.eval_resize, self._config.interpolation)
        return ResizeSpec(self._config.train_resize, self._config.interpolation, use_cache=self._for_training)
