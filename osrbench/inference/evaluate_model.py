"""Evaluating a model on a split's images."""

import time
from dataclasses import replace
from pathlib import Path

from torch import nn

from osrbench.data.source import resolve_location
from osrbench.errors import ConfigError
from osrbench.evaluation import Record
from osrbench.evaluation.api import finish_run
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.evaluation.outputs import ModelOutputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.record import NOT_STATED, Provenance, get_versions
from osrbench.evaluation.rule_selection import RuleSpecs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.seed_result import evaluate_seed
from osrbench.features.exported_model import find_exported_model
from osrbench.features.loaded_model import ModelRequest, Transform
from osrbench.features.model_loading import is_exported_model_path, load_requested_model
from osrbench.inference.model_runner import ModelRunner
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT
from osrbench.runtime.devices import get_device_name, select_device
from osrbench.runtime.seeding import deterministic_mode
from osrbench.scores.rules.gradients import ODIN
from osrbench.splits import Split
from osrbench.splits.label_space import LabelSpace
from osrbench.splits.split import TRAINING_SUBSETS
from osrbench.utils.arrays import ArrayLike
from osrbench.utils.filesystem import PathLike


def evaluate_model(
    model: PathLike | nn.Module,
    *,
    protocol: str | None = None,
    split: Split | PathLike | None = None,
    seed: int | None = None,
    data: PathLike | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_key: str | None = None,
    transform: Transform | None = None,
    image_size: int | None = None,
    probe: bool = False,
    logit_classes: ArrayLike | None = None,
    device: str | None = None,
    precision: str = "auto",
    rules: RuleSpecs = (),
    on: str = "test",
    threshold: str | float | None = None,
    rank: str | None = None,
    balance: bool | None = None,
    bootstrap: int = DEFAULT_RESAMPLE_COUNT,
    out: PathLike | None = None,
) -> Record:
    """Run a model on a split's images and evaluate its outputs, as `osrbench eval --model` does.

    Args:
        model: `timm:NAME`, `hf:NAME`, `module:name`, a training run's directory, or a torch module, which is copied.
        protocol: A protocol's name. It or `split` is required, unless `model` is a run, whose own split is the default.
        split: A split or its directory.
        seed: The seed of the protocol's split, and of a run's network. The default is 0, or a run's first.
        data: Where the images are.
        checkpoint: The model's weights, as safetensors or a state dict.
        checkpoint_key: Which of the checkpoint's sets of weights to use. The default is the moving average.
        transform: Maps a Pillow image to the model's input. It is required for a torch module.
        image_size: The input size of a timm model, instead of its own.
        probe: Whether to replace the model's head with a linear probe. A model without a head always gets one.
        logit_classes: The class of each logit, if they are not the known classes in ascending order.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
        precision: "float32", "bfloat16", or "auto", which is bfloat16 for a timm or hf model where that is native.
        rules: As in `evaluate`. The default is all rules that the model allows.
        on: As in `evaluate`.
        threshold: As in `evaluate`.
        rank: As in `evaluate`.
        balance: As in `evaluate`.
        bootstrap: As in `evaluate`.
        out: A new directory for the run. Only it and the cache are written to.

    Returns:
        The run's record.

    Raises:
        InputError: If an argument is invalid, an image cannot be read, or the model does not fit the split.
    """
    start_time = time.perf_counter()
    config = EvaluationConfig(rules=rules, on=on, threshold=threshold, rank=rank, balance=balance, bootstrap=bootstrap)
    torch_device = select_device(device, for_inference=True)
    if isinstance(model, Record):
        model = Path(model)
    training_split = None
    if is_exported_model_path(model) and (run_path := Path(str(model))).is_dir():
        seed = Record.load(run_path).seeds[0] if seed is None else seed
        find_exported_model(run_path, seed)  # Raises if the run has no such network.
        training_split = RunDirectory(run_path).load_split(seed)
        split = training_split if protocol is None and split is None else split
    if protocol is None and split is None:
        raise ConfigError("`model` needs images, so give a `split` from make-splits, or a `protocol`.")
    seeds = None if seed is None else [seed]
    plan = EvaluationPlan.create(config, protocol, split, seeds, data, str(torch_device)).with_model_defaults()
    selected_rules = plan.get_network_rules(has_model=True)
    rules_need_labelled = any(rule.uses_training_samples for rule in selected_rules.values())
    ((seed, split),) = plan.splits.items()
    split.subset(on)  # A split without samples fails before any weights are downloaded.
    if training_split:
        _check_not_trained_on(training_split, split, on)
    label_space = LabelSpace.from_split(split, rank)
    source = split.open(data)
    if out is not None:
        RunDirectory(Path(out)).check_can_save()

    with deterministic_mode(torch_device):
        request = ModelRequest(
            model=model,
            checkpoint=checkpoint,
            checkpoint_key=checkpoint_key,
            transform=transform,
            image_size=image_size,
            seed=seed,
        )
        loaded = load_requested_model(request)
        runner = ModelRunner(
            loaded,
            split,
            source,
            label_space,
            torch_device,
            probe=probe,
            logit_classes=logit_classes,
            precision=precision,
        )
        fit_subsets = plan.get_fit_subsets(split, needs_labelled=rules_need_labelled or runner.uses_probe)
        outputs = runner.compute_split_outputs([on, *fit_subsets])
        odin_rules = {name: rule for name, rule in selected_rules.items() if isinstance(rule, ODIN)}
        if odin_rules:
            outputs = runner.add_odin_scores(outputs, odin_rules)
    if runner.uses_probe:
        plan = plan.with_probe_defaults()
    is_pretraining_known = loaded.pretraining != NOT_STATED
    provenance = Provenance(
        method=loaded.name,
        settings={
            "checkpoint": resolve_location(Path(checkpoint)) if checkpoint else None,
            "checkpoint_key": checkpoint_key,
            "weights": loaded.weights.location if loaded.weights else None,
            "precision": "bfloat16" if runner.uses_bfloat16 else "float32",
            "data": resolve_location(Path(data)) if data else None,
            "image_size": image_size,
            "input": list(runner.input_shape),
            "probe": runner.uses_probe,
            "classes": None if logit_classes is None else list(map(str, logit_classes)),
            "fingerprint": runner.cache_key,
        },
        pretraining=loaded.pretraining,
        checkpoint_rule="last" if is_pretraining_known else NOT_STATED,
        deterministic=loaded.is_published,
        image_size=runner.input_shape[-1] if loaded.pretraining not in (NOT_STATED, "none") else None,
        device=get_device_name(torch_device),
        versions=get_versions("torch", "timm"),
    )
    result = evaluate_seed(plan, seed, [ModelOutputs(outputs)])
    if loaded.weights and loaded.weights.alternatives:
        message = (
            f"The checkpoint's {loaded.weights.location} was evaluated; "
            f"`checkpoint_key={loaded.weights.alternatives[0]}` selects its other weights."
        )
        result = replace(result, notes=[Note(NoteCode.IGNORED_INPUT, message), *result.notes])
    return finish_run(plan, result, provenance, start_time, out)


def _check_not_trained_on(training_split: Split, split: Split, evaluated_subset: str) -> None:
    """Check that a run's network has not seen the evaluated images, where both splits are of one source."""
    if training_split.source != split.source or training_split.samples is None:
        return
    trained_ids = training_split.samples["id"][training_split.samples["subset"].isin(TRAINING_SUBSETS)]
    evaluated_ids = split.subset(evaluated_subset)["id"]
    seen_ids = evaluated_ids[evaluated_ids.isin(trained_ids)]
    if len(seen_ids):
        raise ConfigError(
            f"The run trained on {len(seen_ids):,} of this split's {evaluated_subset} images (first: "
            f"{seen_ids.iloc[0]}); evaluate it on its own split, or on other images."
        )
