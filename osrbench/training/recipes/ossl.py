"""The recipes for open-set semi-supervised learning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods.dac import DACSettings
from osrbench.methods.mtc import MTCSettings
from osrbench.methods.openmatch import OpenMatchSettings
from osrbench.methods.safe_student import SafeStudentSettings
from osrbench.methods.softmatch import SoftMatchSettings
from osrbench.methods.uagreg import UAGregSettings
from osrbench.settings import bounded, one_of
from osrbench.tasks import OSSL
from osrbench.training.recipes import inputs
from osrbench.training.recipes.base import (
    ANY_SOURCE,
    Recipe,
    make_frozen_recipe,
    make_pretrained_recipes,
    register_recipes,
)
from osrbench.training.recipes.inputs import ImageKind

MAX_EMA_DECAY = 0.999


@dataclass(frozen=True, kw_only=True)
class OSSLRecipe(Recipe):
    """FixMatch's schedule. The defaults are those that the open-set semi-supervised papers use for CIFAR-10.

    Attributes:
        unlabelled_ratio: The number of unlabelled samples for each labelled one in a step.
        warmup_steps: The length of the linear warm-up.
        ema_decay: The decay of the weights' moving average. The default is 0.999, and less in a short run.
        passes: Whether all views share one forward pass, or each gets its own.
    """

    steps: int | None = bounded(262_144, 1)
    epochs: int = bounded(256, 1)
    unlabelled_ratio: int = bounded(7, 1)
    warmup_steps: int = bounded(0, 0)
    ema_decay: float | None = bounded(None, 0, 1)
    passes: str = one_of("shared", "separate")
    nesterov: ClassVar = True
    decay_bias_and_norm: ClassVar = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_steps >= self.total_steps:
            raise ConfigError(
                f"warmup_steps must be less than steps={self.steps}, got warmup_steps={self.warmup_steps}."
            )

    @property
    @override
    def uses_separate_passes(self) -> bool:
        return self.passes == "separate"

    @override
    def get_batch_sizes(self, subset_sizes: Mapping[str, int]) -> dict[str, int]:
        return {"labelled": self.batch_size, "unlabelled": self.batch_size * self.unlabelled_ratio}

    @override
    def get_learning_rate(self, step: int) -> float:
        """Warm up linearly, then decay along the first 7/16 of a cosine's half period."""
        if step < self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.learning_rate * math.cos(7 * math.pi * progress / 16)

    @override
    def get_ema_decay(self) -> float:
        if self.ema_decay is not None:
            return self.ema_decay
        return min(MAX_EMA_DECAY, 1 - self.get_min_running_momentum())


# A run of a few hundred steps sees each unlabelled image only a few times, so running estimates must adapt quickly,
# and a pass over all of them, which takes longer than a hundred steps, must be rare.
_FEW_STEP_PRESETS = (
    OpenMatchSettings(select_every=32),
    DACSettings(queue_batches=16, memory=0.5),
    SoftMatchSettings(memory=0.96),
    MTCSettings(records="all", history=1, select_every=64),
    SafeStudentSettings(select_every=64),
    UAGregSettings(select_every=64),
)
_SHORT_PRESETS = (
    OpenMatchSettings(select_every=16),
    MTCSettings(records="all", history=1, select_every=16),
    SafeStudentSettings(select_every=16),
    UAGregSettings(select_every=16),
)

_CPU = OSSLRecipe(presets=_FEW_STEP_PRESETS, steps=512, batch_size=16, passes="separate")
_DIGITS = replace(_CPU, network=inputs.SMALL_CNN, inputs=inputs.DIGITS_IMAGES, steps=1024)
# A transformer has no batch norm, so separate passes give the same gradients, and skip those of the targets.
_LAST_BLOCK = OSSLRecipe(
    presets=(OpenMatchSettings(select_every=64), *_FEW_STEP_PRESETS),
    steps=512,
    batch_size=32,
    unlabelled_ratio=3,
    learning_rate=0.01,
    backbone_rate=0.1,
    passes="separate",
)
_FINETUNE = OSSLRecipe(
    presets=_SHORT_PRESETS, steps=4096, batch_size=32, unlabelled_ratio=3, learning_rate=0.01, backbone_rate=0.1
)

_CIFAR10_PAPER = OSSLRecipe(network=inputs.WRN_28_2, inputs=inputs.CIFAR_IMAGES)
_CIFAR100_PAPER = OSSLRecipe(
    network=inputs.WRN_28_2,
    inputs=replace(
        inputs.CIFAR_IMAGES, mean=(129.3 / 255, 124.1 / 255, 112.4 / 255), std=(68.2 / 255, 65.4 / 255, 70.4 / 255)
    ),
    presets=(OpenMatchSettings(consistency_weight=1.0), DACSettings(diversity_weight=0.1)),
    weight_decay=1e-3,
)
_CIFAR10_SHORT = replace(_CIFAR10_PAPER, steps=6144, presets=_SHORT_PRESETS)
_CIFAR100_SHORT = replace(
    _CIFAR100_PAPER,
    steps=6144,
    presets=(
        OpenMatchSettings(consistency_weight=1.0, select_every=16),
        DACSettings(diversity_weight=0.1),
        *_SHORT_PRESETS,
    ),
)
_IMAGENET30_PAPER = OSSLRecipe(
    network=inputs.RESNET_18,
    inputs=inputs.make_large_image_config(256, 224),
    presets=(DACSettings(embedding_width=256),),
    steps=102_400,
    epochs=100,
    unlabelled_ratio=2,
    weight_decay=3e-4,
)


def _make_recipes(kind: ImageKind, cpu: Recipe = _CPU) -> dict[str, Recipe]:
    return {"cpu": make_frozen_recipe(kind, cpu), **make_pretrained_recipes(kind, _LAST_BLOCK, _FINETUNE)}


register_recipes(OSSL, "digits", _make_recipes(inputs.DIGITS, _DIGITS))
register_recipes(OSSL, "cifar10", _make_recipes(inputs.CIFAR) | {"short": _CIFAR10_SHORT, "paper": _CIFAR10_PAPER})
register_recipes(OSSL, "cifar100", _make_recipes(inputs.CIFAR) | {"short": _CIFAR100_SHORT, "paper": _CIFAR100_PAPER})
register_recipes(OSSL, ANY_SOURCE, _make_recipes(inputs.PHOTOS) | {"paper": _IMAGENET30_PAPER})
