"""A recipe: the network, inputs, optimizer and schedule that a budget fixes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from osrbench.errors import ConfigError, format_list
from osrbench.models.architectures import FROZEN_FEATURE_MLP, LAST_BLOCK, WHOLE_BACKBONE, NetworkSpec
from osrbench.models.pretrained import get_backbone_info
from osrbench.registry import Registry
from osrbench.settings import Settings, bounded
from osrbench.tasks import TaskSpec
from osrbench.training.data.dataset import InputConfig
from osrbench.training.data.images import ImageInputConfig
from osrbench.training.recipes.inputs import FROZEN_BACKBONE, BackboneOption, ImageKind
from osrbench.training.recipes.learning_rates import get_tuned_learning_rates
from osrbench.utils.text import normalize_name

RUNNING_AVERAGE_DIVISOR = 20  # A running average spans at most a twentieth of the run.
# At a ResNet's rate, SGD on all of DINOv2 destroys its features within twenty steps.
TRANSFORMER_RATE_FACTOR = 0.01
ANY_SOURCE = "*"
CPU_BUDGET = "cpu"
LAST_BLOCK_BUDGET = "last-block"
# A recipe for a pretrained backbone has these until `with_backbone` is called, so declaring it does not import timm.
NO_NETWORK = NetworkSpec("")
NO_INPUTS = ImageInputConfig(0, {})


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings, ABC):
    """SGD with momentum. A subclass for each task defines its batches and its schedule.

    Attributes:
        network: The architecture. `with_backbone` sets it if the recipe has a `backbone`.
        inputs: What it is fed, likewise.
        backbone: How a pretrained backbone is used. With a `network` too, it is used only if the user names one.
        learning_rates: The methods' own learning rates, by name, where they were tuned for this recipe.
        presets: The methods' settings that differ from their defaults under this budget. The first of a type applies.
        steps: The number of steps. The default is `epochs` passes over the labelled images.
        epochs: The number of equal periods into which the steps are divided.
        batch_size: The number of labelled samples in a step.
        learning_rate: The peak learning rate.
        backbone_rate: The factor on it for the network's body.
        momentum: SGD's momentum.
        weight_decay: SGD's weight decay.
        nesterov: Whether the momentum is Nesterov's.
        decay_bias_and_norm: Whether weight decay also applies to biases and normalization layers.
    """

    network: NetworkSpec = NO_NETWORK
    inputs: InputConfig = NO_INPUTS
    backbone: BackboneOption | None = None
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    presets: tuple[Settings, ...] = ()
    steps: int | None = bounded(None, 1)
    epochs: int = bounded(100, 1)
    batch_size: int = bounded(64, 2)
    learning_rate: float = bounded(0.03, 0, strict=True)
    backbone_rate: float = bounded(1.0, 0)
    momentum: float = bounded(0.9, 0, 1)
    weight_decay: float = bounded(5e-4, 0)
    nesterov: ClassVar[bool] = False
    decay_bias_and_norm: ClassVar[bool] = True
    field_scopes: ClassVar = dict.fromkeys(("learning_rate", "backbone_rate", "momentum", "weight_decay"), "optimizer")

    @abstractmethod
    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`."""

    @property
    def total_steps(self) -> int:
        """The number of steps, after `resolve_steps`."""
        assert self.steps is not None, "resolve_steps has not been called"
        return self.steps

    @property
    def pretraining(self) -> str:
        """The pretrained weights that the network starts from or is fed by."""
        if self.network.name == FROZEN_FEATURE_MLP:
            return f"frozen {self.network.backbone}"
        return self.network.backbone or "none"

    @property
    def uses_separate_passes(self) -> bool:
        """Whether each view gets a forward pass of its own."""
        return False

    def with_backbone(self, backbone: str | None = None, image_size: int | None = None) -> Self:
        """Return a copy with `network` and `inputs` for a timm model and its input size, or for the defaults."""
        if self.backbone is None or (self.network != NO_NETWORK and backbone is None and image_size is None):
            return self
        network, inputs = self.backbone.configure(backbone, image_size)
        backbone_rate = self.backbone_rate
        if network.name == WHOLE_BACKBONE and get_backbone_info(network.backbone).patch_size > 1:
            backbone_rate *= TRANSFORMER_RATE_FACTOR
        return replace(self, network=network, inputs=inputs, backbone_rate=backbone_rate)

    def get_batch_sizes(self, subset_sizes: Mapping[str, int]) -> dict[str, int]:
        """Return the number of samples of each subset in one step."""
        return {"labelled": self.batch_size}

    def get_steps_per_epoch(self, subset_sizes: Mapping[str, int]) -> int:
        """Return the number of steps in one pass over the labelled images."""
        return (subset_sizes["labelled"] + self.batch_size - 1) // self.batch_size

    def resolve_steps(self, subset_sizes: Mapping[str, int]) -> Self:
        """Return a copy with `steps` set for subsets of these sizes."""
        return replace(self, steps=self.steps or self.epochs * self.get_steps_per_epoch(subset_sizes))

    def get_epoch(self, step: int) -> int:
        """Return the epoch of `step`. Epochs are equal fractions of the run, so their schedules scale with `steps`."""
        return step * self.epochs // self.total_steps

    def get_min_running_momentum(self) -> float:
        """Return the weight that a running average must give each step to forget its initial value early in the run."""
        return min(1.0, RUNNING_AVERAGE_DIVISOR / self.total_steps)

    def get_ema_decay(self) -> float:
        """Return the decay of the weights' moving average. At 0, the last weights are evaluated."""
        return 0.0

    def to_record_dict(self) -> dict[str, Any]:
        """Describe the recipe as JSON-serializable data."""
        return self.to_dict() | {
            "network": self.network.name,
            "inputs": json.loads(json.dumps(self.inputs.to_dict())),  # Tuples become lists, as in a stored record.
            "ema_decay": self.get_ema_decay(),
        }


RECIPES: Registry[Recipe] = Registry("recipe", "osrbench.training.recipes")  # Named TASK/SOURCE/BUDGET.


def register_recipes(task: TaskSpec, source: str, recipes: Mapping[str, Recipe]) -> None:
    """Register a source's recipes for a task, by budget."""
    for budget, recipe in recipes.items():
        if budget == LAST_BLOCK_BUDGET and recipe.backbone:
            recipe = replace(recipe, learning_rates=get_tuned_learning_rates(task.name, recipe.backbone.kind.name))
        RECIPES.register(f"{task.name}/{source}/{budget}")(recipe)


def make_pretrained_recipes(kind: ImageKind, last_block: Recipe, finetune: Recipe) -> dict[str, Recipe]:
    """Return the two budgets that train a pretrained backbone, for one kind of image."""
    return {
        LAST_BLOCK_BUDGET: replace(last_block, backbone=BackboneOption(LAST_BLOCK, kind)),
        "finetune": replace(finetune, backbone=BackboneOption(WHOLE_BACKBONE, kind)),
    }


def make_frozen_recipe(kind: ImageKind, recipe: Recipe) -> Recipe:
    """Return `recipe` on the features of a frozen backbone."""
    return replace(recipe, backbone=BackboneOption(FROZEN_FEATURE_MLP, kind, FROZEN_BACKBONE))


def select_recipe(task: TaskSpec, source: str, budget: str | None) -> tuple[str, Recipe]:
    """Return a budget's normalized name and its recipe. `budget` is optional where `cpu` trains from scratch."""
    recipes = _get_recipes(task, source) or _get_recipes(task, ANY_SOURCE)
    if not budget and recipes[CPU_BUDGET].network == NO_NETWORK:
        raise ConfigError(
            f"Training on {source} takes long, so choose a `budget`: {format_list(recipes)} (last-block and cpu train "
            "on a pretrained network's cached outputs, on any machine; the others need a GPU)."
        )
    budget = (normalize_name(budget) or CPU_BUDGET).replace(" ", "-")
    if budget not in recipes:
        raise ConfigError(
            f"There is no budget {budget!r} for {task.name} on {source}; choose from {format_list(recipes)}."
        )
    return budget, recipes[budget]


def _get_recipes(task: TaskSpec, source: str) -> dict[str, Recipe]:
    prefix = f"{task.name}/{source}/"
    return {name.removeprefix(prefix): RECIPES[name] for name in RECIPES.get_names() if name.startswith(prefix)}
