"""The recipes for generalized category discovery."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from typing_extensions import override

from osrbench.methods.semi_supervised_k_means import SemiSupervisedKMeansSettings
from osrbench.methods.simgcd import SimGCDSettings
from osrbench.models.architectures import LAST_BLOCK
from osrbench.settings import bounded
from osrbench.tasks import GCD
from osrbench.training.data.cached_views import EVAL_COPY, ViewCopy
from osrbench.training.recipes import inputs
from osrbench.training.recipes.base import (
    ANY_SOURCE,
    Recipe,
    make_frozen_recipe,
    make_pretrained_recipes,
    register_recipes,
)
from osrbench.training.recipes.inputs import BackboneOption, ImageKind
from osrbench.training.recipes.ncd import SMALL_PROJECTORS

FINAL_RATE_FACTOR = 1e-3
PAPER_BACKBONE = "vit_base_patch16_224.dino"


@dataclass(frozen=True, kw_only=True)
class GCDRecipe(Recipe):
    """Equally many labelled and unlabelled images, and a cosine schedule by epoch. The defaults are SimGCD's."""

    epochs: int = bounded(200, 1)
    batch_size: int = bounded(128, 4)
    learning_rate: float = bounded(0.1, 0, strict=True)
    weight_decay: float = bounded(5e-5, 0)

    decay_bias_and_norm: ClassVar = False

    @override
    def get_batch_sizes(self, subset_sizes: Mapping[str, int]) -> dict[str, int]:
        return dict.fromkeys(("labelled", "unlabelled"), self.batch_size // 2)

    @override
    def get_steps_per_epoch(self, subset_sizes: Mapping[str, int]) -> int:
        return max(1, sum(subset_sizes.values()) // self.batch_size)

    @override
    def get_learning_rate(self, step: int) -> float:
        """Decay along half a period of a cosine, once an epoch."""
        decay = (1 + math.cos(math.pi * self.get_epoch(step) / self.epochs)) / 2
        return self.learning_rate * (FINAL_RATE_FACTOR + (1 - FINAL_RATE_FACTOR) * decay)


# As published, both views are a crop and a flip, and small images are enlarged first.
_PAPER_KIND = inputs.PHOTOS._replace(
    token_copies={
        "first": [EVAL_COPY, ViewCopy("weak", 1)],
        "second": [ViewCopy("weak", 0), ViewCopy("weak", 2)],
    }
)


def _make_recipes(kind: ImageKind, entropy_weight: float = 1.0) -> dict[str, Recipe]:
    presets = (
        SimGCDSettings(entropy_weight=entropy_weight, hidden_width=512),
        SemiSupervisedKMeansSettings(restarts=10),
        *SMALL_PROJECTORS,
    )
    short_run = GCDRecipe(presets=presets, steps=1000, epochs=100)
    paper = GCDRecipe(
        backbone=BackboneOption(LAST_BLOCK, _PAPER_KIND, PAPER_BACKBONE),
        presets=(SimGCDSettings(entropy_weight=entropy_weight),),
    )
    cpu = (
        replace(short_run, network=inputs.SMALL_CNN, inputs=inputs.DIGITS_IMAGES, steps=600)
        if kind is inputs.DIGITS
        else short_run
    )
    last_block = replace(short_run, backbone_rate=0.1)
    finetune = replace(paper, epochs=50, backbone_rate=0.01)
    recipes = {"cpu": make_frozen_recipe(kind, cpu), **make_pretrained_recipes(kind, last_block, finetune)}
    return recipes if kind is inputs.DIGITS else recipes | {"paper": paper}


register_recipes(GCD, "digits", _make_recipes(inputs.DIGITS))
register_recipes(GCD, "cifar10", _make_recipes(inputs.CIFAR))
register_recipes(GCD, "cifar100", _make_recipes(inputs.CIFAR, entropy_weight=4.0))
register_recipes(GCD, "cub", _make_recipes(inputs.PHOTOS, entropy_weight=2.0))
register_recipes(GCD, ANY_SOURCE, _make_recipes(inputs.PHOTOS))
