"""The recipes for open-set recognition."""

from dataclasses import dataclass, replace

from typing_extensions import override

from osrbench.augment.transforms import FixedMagnitudeRandAugment, RandomCropFlip
from osrbench.methods.hierarchy import AdversarialSettings
from osrbench.settings import bounded
from osrbench.tasks import OSR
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


@dataclass(frozen=True, kw_only=True)
class OSRRecipe(Recipe):
    """A step schedule. The defaults are those of Lang et al. (2024)."""

    learning_rate: float = bounded(0.1, 0, strict=True)
    weight_decay: float = bounded(1e-4, 0)

    @override
    def get_learning_rate(self, step: int) -> float:
        """Divide the learning rate by ten after 30%, 60% and 90% of the run."""
        decay_count = 10 * step // (3 * self.total_steps)
        return self.learning_rate / 10.0**decay_count


_PAPER_IMAGES = ImageInputConfig(
    size=224,
    views={"weak": (FixedMagnitudeRandAugment(), RandomCropFlip(padding=4, flip=True, reflect=False))},
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2023, 0.1994, 0.2010),
)
_SHARED_REVERSAL = (AdversarialSettings(alpha=0.05, reversal="shared"),)

_PAPER = OSRRecipe(network=inputs.RESNET_50, inputs=_PAPER_IMAGES)
_SHORT = OSRRecipe(
    network=inputs.CIFAR_RESNET_18,
    inputs=replace(_PAPER_IMAGES, size=32),
    presets=_SHARED_REVERSAL,
    steps=8000,
    batch_size=128,
    weight_decay=5e-4,
)
_CPU = OSRRecipe(presets=_SHARED_REVERSAL, steps=2000, batch_size=128)
_DIGITS = replace(_CPU, network=inputs.SMALL_CNN, inputs=inputs.DIGITS_IMAGES, steps=1000, batch_size=64)
_LAST_BLOCK = OSRRecipe(presets=_SHARED_REVERSAL, steps=1000, learning_rate=0.01, backbone_rate=0.1)
_FINETUNE = OSRRecipe(presets=_SHARED_REVERSAL, epochs=30, learning_rate=0.01, backbone_rate=0.1)


def _make_recipes(kind: ImageKind, cpu: Recipe = _CPU) -> dict[str, Recipe]:
    return {"cpu": make_frozen_recipe(kind, cpu), **make_pretrained_recipes(kind, _LAST_BLOCK, _FINETUNE)}


register_recipes(OSR, "digits", _make_recipes(inputs.DIGITS, _DIGITS))
for _source in ("cifar10", "cifar100"):
    register_recipes(OSR, _source, _make_recipes(inputs.CIFAR) | {"short": _SHORT, "paper": _PAPER})
register_recipes(OSR, ANY_SOURCE, _make_recipes(inputs.PHOTOS) | {"paper": _PAPER})
