"""A method with its settings and its recipe, validated before any data is read."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from osrbench.data import Source
from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.evaluation.record import MODIFIED_SUFFIX, Provenance, get_versions
from osrbench.methods import Method, MethodContext
from osrbench.methods.spec import METHOD_SCOPE, MethodSpec, configure_method, get_method_tasks
from osrbench.models.pretrained import TIMM_PREFIX, parse_backbone_name
from osrbench.runtime import distributed
from osrbench.runtime.devices import get_device_name
from osrbench.runtime.seeding import seed_torch
from osrbench.settings import ConfigOverrides
from osrbench.splits import Split
from osrbench.splits.label_space import LabelSpace
from osrbench.splits.split import TRAINING_SUBSETS
from osrbench.tasks import TaskSpec
from osrbench.training.data.dataset import EVAL_VIEW, SubsetDataset
from osrbench.training.recipes.base import Recipe, select_recipe
from osrbench.training.runtime_config import RuntimeConfig
from osrbench.training.trainer import Trainer

RECIPE_SCOPE = "training"
RUNTIME_SCOPE = "runtime"


@dataclass(frozen=True)
class TrainingPlan:
    """What one run trains, and how.

    Attributes:
        method: The method and its gradient strategy.
        budget: The recipe's name, with a suffix if it was modified.
        recipe: The recipe, with the user's overrides.
        changed: The settings that differ from their defaults, under keys that `create` accepts.
        runtime: The settings that do not affect the budget.
        rank: The taxonomic rank that is trained on instead of the classes, if any.
    """

    method: MethodSpec
    budget: str
    recipe: Recipe
    changed: dict[str, Any]
    runtime: RuntimeConfig
    rank: str | None = None

    @classmethod
    def create(
        cls,
        method: str | type[Method],
        task: TaskSpec,
        source: str,
        budget: str | None,
        settings: Mapping[str, object],
        rank: str | None = None,
        backbone: str | None = None,
        image_size: int | None = None,
    ) -> Self:
        """Select the recipe for a task, a source and a budget, and apply the user's `settings` and `backbone`."""
        method_tasks = get_method_tasks(method)
        method_name = getattr(method, "__name__", method)
        if task not in method_tasks:
            raise ConfigError(
                f"{method_name} is a method for {' and '.join(item.name for item in method_tasks)}, so it cannot train "
                f"on this {task.name} split."
            )
        if rank and not task.uses_hierarchy:
            raise ConfigError(
                f"`rank={rank}` is for open-set recognition, and {method_name} is a method for {task.name}; remove it."
            )
        budget, declared_recipe = select_recipe(task, source, budget)
        if declared_recipe.backbone is None and (backbone or image_size):
            raise ConfigError(
                f"`budget={budget}` trains the paper's network from scratch, so it takes no `backbone` or "
                "`image_size`; use last-block, finetune or cpu."
            )
        default_recipe = declared_recipe.with_backbone(parse_backbone_name(backbone) if backbone else None, image_size)
        overrides = ConfigOverrides(settings)
        spec = configure_method(method, overrides, default_recipe.presets)
        learning_rate = default_recipe.learning_rates.get(spec.base or spec.name, default_recipe.learning_rate)
        default_recipe = replace(default_recipe, learning_rate=learning_rate)
        recipe = overrides.apply(default_recipe, RECIPE_SCOPE)
        runtime = overrides.apply(RuntimeConfig(), RUNTIME_SCOPE)
        overrides.check_all_used(spec.name)

        base_override = {f"{spec.name}.base": spec.base} if spec.base else {}  # The base is not a changed setting.
        default_spec = configure_method(method, ConfigOverrides(base_override), default_recipe.presets)
        changed = _find_changed_settings(
            spec.get_scoped_settings() | recipe.to_scoped_dict(RECIPE_SCOPE),
            default_spec.get_scoped_settings() | default_recipe.to_scoped_dict(RECIPE_SCOPE),
            settings,
        )
        if rank:
            changed["rank"] = rank
        if (backbone or image_size) and recipe.network != declared_recipe.with_backbone().network:
            changed |= {"backbone": TIMM_PREFIX + recipe.network.backbone, "image_size": recipe.network.image_size}
        budget_settings = spec.method_class.budget_settings
        has_other_batches = any(
            getattr(spec.settings, name) != getattr(default_spec.settings, name) for name in budget_settings
        )
        if recipe != default_recipe or has_other_batches:
            budget += MODIFIED_SUFFIX
        return cls(spec, budget, recipe, changed, runtime, rank)

    def resolve_recipe(self, split: Split) -> Recipe:
        """Return the recipe with its number of steps for `split`."""
        return self.recipe.resolve_steps(_get_subset_sizes(split))

    def build_method(self, split: Split, seed: int) -> Method:
        """Build the untrained method on the CPU, so that every device starts from the same weights."""
        seed_torch(seed, "weights")
        label_space = LabelSpace.from_split(split, self.rank)
        num_classes = len(label_space.column_labels)
        if num_classes < 2:
            raise ConfigError(
                f"The known classes share one {self.rank}, so there is nothing to learn; use a finer rank."
            )
        subset_sizes = _get_subset_sizes(split)
        context = MethodContext(
            network=self.recipe.network.build(num_classes),
            num_classes=num_classes,
            subset_sizes=subset_sizes,
            batch_sizes=self.recipe.get_batch_sizes(subset_sizes),
            epochs=self.recipe.epochs,
            ancestor_taxa=label_space.get_ancestor_taxa(),
            num_novel_classes=len(split.class_ids("unknown")),
            separate_passes=self.recipe.uses_separate_passes,
            seed=seed,
            total_steps=self.resolve_recipe(split).total_steps,
            unlabelled_has_known=split.task_spec.unlabelled_has_known,
        )
        method = self.method.method_class(self.method.settings, context)
        self.method.strategy_class(self.method.strategy_settings, method)  # Raises if it cannot be applied.
        self._check_streams(method)
        return method

    def load_dataset(
        self, source: Source, split: Split, subset: str, views: Collection[str], device: torch.device
    ) -> SubsetDataset:
        """Load one subset with the recipe's inputs."""
        label_space = LabelSpace.from_split(split, self.rank)
        return SubsetDataset.load(source, split, subset, self.recipe.inputs, sorted(views), label_space, device)

    def create_trainer(self, source: Source, split: Split, seed: int, device: torch.device) -> Trainer:
        """Create a trainer that holds the training subsets, and nothing of the test subset."""
        method = self.build_method(split, seed).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        datasets = {}
        for subset, size in _get_subset_sizes(split).items():
            if size:
                datasets[subset] = self.load_dataset(source, split, subset, _get_views(method, subset), device)
        recipe = self.resolve_recipe(split)
        strategy = self.method.strategy_class(self.method.strategy_settings, method)
        return Trainer(method, strategy, recipe, datasets, seed, self.runtime.resolve(device, recipe.total_steps))

    def announce_caching(self, source: Source, split: Split, method: Method, device: torch.device) -> None:
        """Log the time and the disk space that the split's cached inputs will take, if any are missing."""
        requests = [
            (split.subset(subset)["id"].tolist(), _get_views(method, subset)) for subset in split.counts()["samples"]
        ]
        self.recipe.inputs.announce_caching(source, requests, device)

    def get_provenance(self, split: Split, method: Method, device: torch.device) -> Provenance:
        """Describe the run for its record. A method's setting is scoped if another setting has the same name."""
        recipe = self.resolve_recipe(split)
        runtime = self.runtime.resolve(device, recipe.total_steps)
        strategy_settings = self.method.strategy_settings.to_dict()
        other_settings = recipe.to_record_dict() | {"precision": runtime.precision}
        views = {view for subset in TRAINING_SUBSETS for view in _get_views(method, subset)}
        if cached_view_count := recipe.inputs.count_cached_copies(views):
            other_settings["cached_views"] = cached_view_count
        method_settings = {
            f"{METHOD_SCOPE}.{name}" if name in other_settings or name in strategy_settings else name: value
            for name, value in self.method.settings.to_dict().items()
        }
        device_description = get_device_name(device)
        if distributed.get_world_size() > 1:
            device_description += f" in {distributed.get_world_size()} processes"
        if runtime.compile:
            device_description += ", compiled"
        return Provenance(
            method=self.method.name,
            base=self.method.base,
            budget=self.budget,
            settings=strategy_settings | method_settings | other_settings,
            changed=self.changed,
            pretraining=recipe.pretraining,
            image_size=recipe.network.image_size or None,
            deterministic=method.is_deterministic,
            checkpoint_rule="last",
            device=device_description,
            versions=get_versions("torch", "torchvision", "scikit-learn"),
        )

    def _check_streams(self, method: Method) -> None:
        """Check that the streams can be supplied, and that every changed setting has an effect on them."""
        name = self.method.name
        streams = method.streams().values()
        context = method.context
        uses_unlabelled_ratio = any(
            stream.subset == "unlabelled" and stream.size == context.batch_sizes.get("unlabelled") for stream in streams
        )
        if "unlabelled_ratio" in self.changed and not uses_unlabelled_ratio:
            raise ConfigError(f"unlabelled_ratio has no effect on {name}; remove it.")
        changed_recipe_keys = [key for key in self.changed if key.rpartition(".")[2] in self.recipe.to_dict()]
        if changed_recipe_keys and not streams:
            raise ConfigError(f"{name} trains nothing, so {changed_recipe_keys[0]} has no effect; remove it.")
        if "passes" in self.changed and len(streams) < 2:
            raise ConfigError(f"passes has no effect on {name}; remove it.")
        for stream in streams:
            if not context.subset_sizes.get(stream.subset):
                raise ConfigError(f"{name} draws from the {stream.subset} subset, which this split does not train on.")
            for view in stream.views:
                if view != EVAL_VIEW and view not in self.recipe.inputs.views:
                    raise make_unknown_name_error("view", view, self.recipe.inputs.views)


def _get_views(method: Method, subset: str) -> set[str]:
    streams = method.streams().values()
    return {view for stream in streams if stream.subset == subset for view in stream.views} - {EVAL_VIEW}


def _get_subset_sizes(split: Split) -> dict[str, int]:
    return {subset: len(split.subset(subset)) for subset in TRAINING_SUBSETS}


def _find_changed_settings(
    values: Mapping[str, Any], defaults: Mapping[str, Any], user_keys: Collection[str]
) -> dict[str, Any]:
    """Return the scoped `values` that differ from `defaults`, in the user's order, with bare keys where unambiguous."""
    names = {key: key.rpartition(".")[2] for key in values}
    name_counts = Counter(names.values())
    changed = {}
    for user_key in user_keys:
        for key, name in names.items():
            if user_key in (key, name) and values[key] != defaults[key]:
                changed[key if name_counts[name] > 1 else name] = values[key]
    return changed
