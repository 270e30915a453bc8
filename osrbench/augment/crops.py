"""Augmentations that crop or resample the image. Resampling is one weight matrix along each axis."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from typing_extensions import override

from osrbench.augment.functional import gather_pixels, round_to_uint8
from osrbench.augment.transforms import Augmentation
from osrbench.runtime.devices import to_device
from osrbench.utils.arrays import Array

CROP_ATTEMPTS = 10
MAX_ASPECT_RATIO = 4 / 3


@dataclass(frozen=True)
class Crop(Augmentation):
    """A square crop of `size` pixels, at a random position or at the `center`."""

    size: int
    center: bool = False
    type_name: ClassVar = "crop"

    @property
    @override
    def random_value_count(self) -> int:
        return 0 if self.center else 2

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        margins = np.array(images.shape[2:]) - self.size
        if self.center:
            corners = np.tile(margins // 2, (len(images), 1))
        else:
            corners = (random_values * (margins + 1)).astype(np.int64)
        rows, columns = to_device(corners.T[:, :, None] + np.arange(self.size), images.device)
        return gather_pixels(images, rows[:, None, :, None], columns[:, None, None, :])


@dataclass(frozen=True)
class Resize(Augmentation):
    """A bicubic resize to a square of `size` pixels."""

    size: int
    type_name: ClassVar = "resize"
    random_value_count = 0

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        return round_to_uint8(interpolate(images.float(), self.size, mode="bicubic", antialias=True))


@dataclass(frozen=True)
class RandomResizedCrop(Augmentation):
    """A random box of a square image, resized bilinearly to `size`. Its area fraction is at least `min_area`."""

    size: int
    min_area: float
    type_name: ClassVar = "random_resized_crop"
    random_value_count = 2 * CROP_ATTEMPTS + 2

    def sample_boxes(self, image_size: int, random_values: Array) -> tuple[Array, Array]:
        """Return each box's (top, left) and (height, width). If no attempt fits, the box is the whole image."""
        sample_count = len(random_values)
        areas = image_size**2 * (self.min_area + (1 - self.min_area) * random_values[:, :CROP_ATTEMPTS])
        aspect_ratios = np.exp(math.log(MAX_ASPECT_RATIO) * (2 * random_values[:, CROP_ATTEMPTS:-2] - 1))
        attempts = np.rint(np.sqrt(np.stack([areas / aspect_ratios, areas * aspect_ratios], axis=2)))
        attempts = np.concatenate([attempts, np.full((sample_count, 1, 2), image_size)], axis=1)
        first_valid = ((attempts >= 1) & (attempts <= image_size)).all(axis=2).argmax(axis=1)
        extents = attempts[np.arange(sample_count), first_valid]
        return np.floor(random_values[:, -2:] * (image_size - extents + 1)), extents

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        image_size = images.shape[3]
        corners, extents = (  # Each has shape (2, N, 1, 1).
            to_device(values.T.astype(np.float32), images.device)[..., None, None]
            for values in self.sample_boxes(image_size, random_values)
        )
        source_centers = torch.arange(image_size, device=images.device) + 0.5 - corners
        target_centers = (torch.arange(self.size, device=images.device)[:, None] + 0.5) * extents / self.size
        kernel_radii = (extents / self.size).clamp(min=1)
        weights = (1 - (source_centers - target_centers).abs() / kernel_radii).clamp(min=0)
        row_weights, column_weights = weights * ((source_centers > 0) & (source_centers < extents))
        return _resample(images, row_weights, column_weights)


@dataclass(frozen=True)
class GaussianBlur(Augmentation):
    """With probability 0.5, a Gaussian blur whose standard deviation is 0.1 to 2 pixels."""

    type_name: ClassVar = "gaussian_blur"
    random_value_count = 2

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        sigmas = np.where(random_values[:, 0] < 0.5, 0.1 + 1.9 * random_values[:, 1], 0.01).astype(np.float32)
        coordinates = torch.arange(images.shape[3], device=images.device)
        distances = coordinates[:, None] - coordinates
        exponents = (distances / to_device(sigmas, images.device)[:, None, None]).square() / -2
        weights = exponents.exp() * (exponents > -20)  # Subnormal numbers would slow down the matrix products.
        return _resample(images, weights, weights)


def _resample(images: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Apply weights of shape (N, output size, input size), normalized to sum to 1 over the inputs."""
    row_weights = (row_weights / row_weights.sum(2, keepdim=True))[:, None]
    column_weights = (column_weights / column_weights.sum(2, keepdim=True))[:, None]
    return round_to_uint8(row_weights @ images.float() @ column_weights.mT)
