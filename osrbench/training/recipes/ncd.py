"""The recipes for novel class discovery."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from typing_extensions import override

from osrbench.augment.crops import Crop, GaussianBlur, RandomResizedCrop, Resize
from osrbench.augment.transforms import ColorJitter
from osrbench.errors import ConfigError
from osrbench.methods.discovery import CONTRASTIVE_VIEWS, ProjectorSettings
from osrbench.methods.nscl import NSCLSettings
from osrbench.settings import bounded
from osrbench.tasks import NCD
from osrbench.training.data.dataset import EVAL_VIEW
from osrbench.training.data.images import ImageInputConfig
from osrbench.training.recipes import inputs
from osrbench.training.recipes.base import (
    ANY_SOURCE,
    Recipe,
    make_frozen_recipe,
    make_pretrained_recipes,
    register_recipes,
)
from osrbench.training.recipes.inputs import ImageKind

MIN_SUBSET_BATCH_SIZE = 2


@dataclass(frozen=True, kw_only=True)
class NCDRecipe(Recipe):
    """A cosine schedule, with each batch divided between the subsets by their sizes. The defaults are NSCL's."""

    epochs: int = bounded(1200, 1)
    warmup_epochs: int = bounded(10, 0)
    batch_size: int = bounded(512, 2 * MIN_SUBSET_BATCH_SIZE)
    learning_rate: float = bounded(0.06, 0, strict=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_epochs >= self.epochs:
            raise ConfigError(
                f"warmup_epochs must be less than epochs={self.epochs}, got warmup_epochs={self.warmup_epochs}."
            )

    @override
    def get_batch_sizes(self, subset_sizes: Mapping[str, int]) -> dict[str, int]:
        sample_count = sum(subset_sizes.values())
        # An image that is twice in a batch would be its own negative.
        batch_size = max(2 * MIN_SUBSET_BATCH_SIZE, min(self.batch_size, sample_count))
        labelled_size = batch_size * subset_sizes["labelled"] // sample_count
        labelled_size = min(max(MIN_SUBSET_BATCH_SIZE, labelled_size), batch_size - MIN_SUBSET_BATCH_SIZE)
        return {"labelled": labelled_size, "unlabelled": batch_size - labelled_size}

    @override
    def get_steps_per_epoch(self, subset_sizes: Mapping[str, int]) -> int:
        return max(1, subset_sizes["labelled"] // self.get_batch_sizes(subset_sizes)["labelled"])

    @override
    def get_learning_rate(self, step: int) -> float:
        """Warm up linearly, then decay along half a period of a cosine."""
        warmup_steps = self.warmup_epochs * self.total_steps // self.epochs
        if step < warmup_steps:
            return self.learning_rate * step / max(1, warmup_steps - 1)
        return (
            self.learning_rate * (1 + math.cos(math.pi * (step - warmup_steps) / (self.total_steps - warmup_steps))) / 2
        )


_CIFAR_VIEW = (RandomResizedCrop(32, min_area=0.2), inputs.RANDOM_FLIP, ColorJitter())
_CIFAR_IMAGES = ImageInputConfig(
    32, {EVAL_VIEW: (Resize(36), Crop(32, center=True)), **dict.fromkeys(CONTRASTIVE_VIEWS, _CIFAR_VIEW)}
)
_LARGE_VIEW = (RandomResizedCrop(224, min_area=0.2), inputs.RANDOM_FLIP, ColorJitter(), GaussianBlur())
_LARGE_IMAGES = ImageInputConfig(
    256, {EVAL_VIEW: (Crop(224, center=True),), **dict.fromkeys(CONTRASTIVE_VIEWS, _LARGE_VIEW)}, eval_resize="center"
)
SMALL_PROJECTORS = (
    ProjectorSettings(hidden_width=256, projection_width=128),
    NSCLSettings(hidden_width=256, projection_width=128),
)

_CPU = NCDRecipe(presets=SMALL_PROJECTORS, steps=600, batch_size=224)
_CIFAR_PAPER = NCDRecipe(network=inputs.CIFAR_RESNET_18, inputs=_CIFAR_IMAGES)
_CIFAR_SHORT = replace(_CIFAR_PAPER, steps=5000, epochs=100)
_DIGITS = replace(_CPU, network=inputs.SMALL_CNN, inputs=inputs.DIGITS_IMAGES, batch_size=128)
_LAST_BLOCK = NCDRecipe(presets=SMALL_PROJECTORS, steps=400, epochs=100, batch_size=192, backbone_rate=0.1)
_FINETUNE = NCDRecipe(epochs=50, warmup_epochs=2, batch_size=128, learning_rate=0.01, backbone_rate=0.1)


def _make_recipes(kind: ImageKind, cpu: Recipe = _CPU) -> dict[str, Recipe]:
    return {"cpu": make_frozen_recipe(kind, cpu), **make_pretrained_recipes(kind, _LAST_BLOCK, _FINETUNE)}


register_recipes(NCD, "digits", _make_recipes(inputs.DIGITS, _DIGITS))
for _source in ("cifar10", "cifar100"):
    register_recipes(NCD, _source, _make_recipes(inputs.CIFAR) | {"short": _CIFAR_SHORT, "paper": _CIFAR_PAPER})
_LARGE_PAPER = NCDRecipe(network=inputs.RESNET_18, inputs=_LARGE_IMAGES)
register_recipes(NCD, ANY_SOURCE, _make_recipes(inputs.PHOTOS) | {"paper": _LARGE_PAPER})
