"""Random augmentations of whole batches on any device.

An augmentation holds no generator. It receives uniform random values for each image, so an image's view does not depend
on the rest of its batch, and choices are made on the host without synchronizing the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from osrbench.augment import functional
from osrbench.runtime.devices import to_device
from osrbench.utils.arrays import Array

Operation = Callable[[Tensor, Tensor], Tensor]


class RangedOperation(NamedTuple):
    """An operation, or None for the identity, and the range of its magnitude."""

    function: Operation | None
    low: float = 0
    high: float = 0


class FixedOperation(NamedTuple):
    """An operation, its magnitude, and whether that gets a random sign."""

    function: Operation
    magnitude: float = 0
    is_signed: bool = False


# As in the released open-set semi-supervised code.
RAND_AUGMENT_OPERATIONS = (
    RangedOperation(None),
    RangedOperation(functional.autocontrast),
    RangedOperation(functional.equalize),
    RangedOperation(functional.brightness, 0.05, 0.95),
    RangedOperation(functional.saturation, 0.05, 0.95),
    RangedOperation(functional.contrast, 0.05, 0.95),
    RangedOperation(functional.sharpness, 0.05, 0.95),
    RangedOperation(functional.posterize, 4, 8),
    RangedOperation(functional.solarize, 0, 256),
    RangedOperation(functional.rotate, -30, 30),
    RangedOperation(functional.shear_x, -0.3, 0.3),
    RangedOperation(functional.shear_y, -0.3, 0.3),
    RangedOperation(functional.translate_x, -0.3, 0.3),
    RangedOperation(functional.translate_y, -0.3, 0.3),
)
# As in Lang et al. (2024) at magnitude 6 of 30, with lengths relative to a 500-pixel image.
FIXED_OPERATIONS = (
    FixedOperation(functional.autocontrast),
    FixedOperation(functional.equalize),
    FixedOperation(functional.solarize, 0),  # Inverts the image.
    FixedOperation(functional.rotate, 6, is_signed=True),
    FixedOperation(functional.posterize, 1),
    FixedOperation(functional.solarize, 51.2),
    FixedOperation(functional.solarize_add, 22),
    FixedOperation(functional.saturation, 0.46),
    FixedOperation(functional.contrast, 0.46),
    FixedOperation(functional.brightness, 0.46),
    FixedOperation(functional.sharpness, 0.46),
    FixedOperation(functional.shear_x, 0.06, is_signed=True),
    FixedOperation(functional.shear_y, 0.06, is_signed=True),
    FixedOperation(functional.translate_x, 20 / 500, is_signed=True),
    FixedOperation(functional.translate_y, 20 / 500, is_signed=True),
)
FIXED_CUTOUT_FRACTION = 8 / 500
CUTOUT_GRAY = (125, 123, 114)


@dataclass(frozen=True)
class Augmentation(ABC):
    """Base class of augmentations.

    Attributes:
        type_name: The name under which stored files and cache keys describe it. It never changes.
    """

    type_name: ClassVar[str]

    @property
    @abstractmethod
    def random_value_count(self) -> int:
        """The number of random values needed for each image."""

    @abstractmethod
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        """Augment a batch.

        Args:
            images: uint8, shape (N, C, H, W). They are not modified.
            random_values: Uniform in [0, 1), shape (N, random_value_count).

        Returns:
            uint8 images, shape (N, C, H_out, W_out).
        """

    def to_dict(self) -> dict[str, Any]:
        """Describe the augmentation as JSON-serializable data."""
        return {"type": self.type_name, **asdict(self)}


@dataclass(frozen=True)
class RandomCropFlip(Augmentation):
    """A random crop of the padded image at its original size, with an optional random horizontal flip.

    Attributes:
        padding: The padding on each side, in pixels.
        flip: Whether to flip half of the images.
        reflect: Whether the padding is reflected instead of black.
    """

    padding: int
    flip: bool
    reflect: bool = True
    type_name: ClassVar = "random_crop_flip"
    random_value_count = 3

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        rows = self._sample_indices(images.shape[2], random_values[:, 0])
        columns = self._sample_indices(images.shape[3], random_values[:, 1])
        if self.flip:
            columns = np.where(random_values[:, 2:] < 0.5, columns[:, ::-1], columns)
        if not self.reflect:
            images = pad(images, (self.padding,) * 4)
        return functional.gather_pixels(
            images,
            to_device(rows[:, None, :, None], images.device),
            to_device(columns[:, None, None, :], images.device),
        )

    def _sample_indices(self, size: int, random_values: Array) -> Array:
        if self.reflect:
            padded_indices = np.pad(np.arange(size), self.padding, mode="reflect")
        else:
            padded_indices = np.arange(size + 2 * self.padding)
        offsets = (random_values * (2 * self.padding + 1)).astype(np.int64)
        return np.asarray(padded_indices[offsets[:, None] + np.arange(size)])


@dataclass(frozen=True)
class RandAugment(Augmentation):
    """`operation_count` of `RAND_AUGMENT_OPERATIONS`, sampled with replacement, each with a uniform magnitude."""

    operation_count: int
    type_name: ClassVar = "rand_augment"

    @property
    @override
    def random_value_count(self) -> int:
        return 2 * self.operation_count

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        images = images.clone()
        for selectors, levels in zip(random_values.T[::2], random_values.T[1::2], strict=True):
            operation_indices = (selectors * len(RAND_AUGMENT_OPERATIONS)).astype(np.int64)
            for index, (function, low, high) in enumerate(RAND_AUGMENT_OPERATIONS):
                if function:
                    _apply_in_place(images, function, operation_indices == index, low + levels * (high - low))
        return images


@dataclass(frozen=True)
class FixedMagnitudeRandAugment(Augmentation):
    """One of `FIXED_OPERATIONS`, or a small cutout."""

    type_name: ClassVar = "fixed_magnitude_rand_augment"
    random_value_count = 4

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        images = images.clone()
        operation_indices = (random_values[:, 0] * (len(FIXED_OPERATIONS) + 1)).astype(np.int64)
        is_negated = random_values[:, 1] < 0.5
        for index, (function, magnitude, is_signed) in enumerate(FIXED_OPERATIONS):
            magnitudes = np.where(is_signed & is_negated, -magnitude, magnitude)
            _apply_in_place(images, function, operation_indices == index, magnitudes)
        cutout_rows = np.flatnonzero(operation_indices == len(FIXED_OPERATIONS))
        if len(cutout_rows):
            rows = to_device(cutout_rows, images.device)
            size_values = np.full(len(cutout_rows), 2 * FIXED_CUTOUT_FRACTION)
            cutout_values = np.column_stack([size_values, random_values[cutout_rows, 2:]])
            images.index_copy_(0, rows, Cutout(CUTOUT_GRAY)(images.index_select(0, rows), cutout_values))
        return images


@dataclass(frozen=True)
class ColorJitter(Augmentation):
    """Brightness, contrast, saturation and hue in random order with probability 0.8; then grayscale with 0.2."""

    type_name: ClassVar = "color_jitter"
    random_value_count = 10

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        images = images.clone()
        functions = (functional.brightness, functional.contrast, functional.saturation, functional.hue)
        magnitudes = random_values[:, :4] * (0.8, 0.8, 0.8, 0.2) + (0.6, 0.6, 0.6, -0.1)
        orders = random_values[:, 4:8].argsort(axis=1)
        is_jittered = random_values[:, 8] < 0.8
        is_grayscale = random_values[:, 9] < 0.2
        for function_indices in orders.T:
            for index, function in enumerate(functions):
                _apply_in_place(images, function, is_jittered & (function_indices == index), magnitudes[:, index])
        _apply_in_place(images, functional.saturation, is_grayscale, np.zeros(len(images)))
        return images


@dataclass(frozen=True)
class Cutout(Augmentation):
    """Fills a square of up to half the width. It is shifted inward at the top and left, and clipped elsewhere."""

    fill: tuple[int, ...]
    type_name: ClassVar = "cutout"
    random_value_count = 3

    @override
    def __call__(self, images: Tensor, random_values: Array) -> Tensor:
        lengths = random_values[:, :1] * 0.5 * images.shape[3]

        def compute_axis_mask(size: int, position_values: Array) -> Tensor:
            starts = np.floor(np.maximum(0, size - position_values * (size - 1) - lengths / 2))
            return to_device((np.arange(size) >= starts) & (np.arange(size) <= starts + lengths), images.device)

        row_mask = compute_axis_mask(images.shape[2], random_values[:, 1:2])
        column_mask = compute_axis_mask(images.shape[3], random_values[:, 2:])
        fill = to_device(np.array(self.fill, np.uint8).reshape(-1, 1, 1), images.device)
        return torch.where(row_mask[:, None, :, None] & column_mask[:, None, None, :], fill, images)


def apply_augmentations(images: Tensor, augmentations: Sequence[Augmentation], random_values: Array) -> Tensor:
    """Apply augmentations in order, each with its own columns of `random_values`."""
    for augmentation in augmentations:
        images = augmentation(images, random_values[:, : augmentation.random_value_count])
        random_values = random_values[:, augmentation.random_value_count :]
    return images


def _apply_in_place(images: Tensor, function: Operation, mask: Array, magnitudes: Array) -> None:
    selected_rows = np.flatnonzero(mask)
    if not len(selected_rows):
        return
    rows = to_device(selected_rows, images.device)
    selected_magnitudes = to_device(magnitudes[selected_rows].astype(np.float32).reshape(-1, 1, 1, 1), images.device)
    images.index_copy_(0, rows, function(images.index_select(0, rows), selected_magnitudes))
