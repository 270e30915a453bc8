"""What `flag` compares new photos with: a model and a fitted detector, from a directory of photos or from a run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from osrbench import scores
from osrbench.data import SOURCES, Source
from osrbench.data.image_reader import ImageReader
from osrbench.data.sources.folder import ImageFolderSource
from osrbench.data.taxonomy_table import read_taxonomy_table
from osrbench.errors import ConfigError, DataFormatError, make_unknown_name_error
from osrbench.evaluation import OpenSetDetector, Outputs, Record
from osrbench.evaluation.alignment import AlignedOutputs, AlignedTrainingOutputs, align_training_outputs
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.members import TrainingOutputs, create_member, get_available_inputs
from osrbench.evaluation.outputs import OutputsSlice
from osrbench.evaluation.outputs_io import read_outputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.predictions import EVALUATION_SUBSET, SubsetPredictions
from osrbench.evaluation.record import EXTERNAL_BUDGET
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.thresholds import CROSS_FITTED, NO_THRESHOLD, OTSU_ON_TEST, get_threshold_option
from osrbench.features.exported_model import find_exported_model
from osrbench.features.loaded_model import ModelRequest, Transform
from osrbench.features.model_loading import is_data_only_name, load_requested_model
from osrbench.inference.model_runner import ModelRunner
from osrbench.scores import Rule
from osrbench.settings import ConfigOverrides
from osrbench.splits import Split
from osrbench.splits.builders.task import VALIDATION_FRACTION
from osrbench.splits.label_space import LabelSpace
from osrbench.splits.split import build_sample_table
from osrbench.splits.stratify import stratified_group_holdout
from osrbench.tasks import OSR
from osrbench.utils.filesystem import PathLike

DEFAULT_MODEL = "timm:vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224
DEFAULT_RULE = "plda"
FALLBACK_RULE = "msp"  # For a trained method whose own score needs more than its exported network.
CHECKED_SAMPLE_COUNT = 64
MAX_SCORE_DRIFT = 0.05  # How far scores may move between machines, in standard deviations.


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """The arguments of `flag` that decide what is learned. It documents them."""

    rule: str | None = None
    threshold: str | float | None = None
    all_known: bool | None = None
    data: PathLike | None = None
    model: PathLike | nn.Module | None = None
    transform: Transform | None = None
    image_size: int | None = None
    taxonomy: PathLike | None = None
    ranks: str | None = None
    group_by: str | None = None
    metadata: PathLike | None = None


@dataclass(frozen=True)
class Reference:
    """A model, and a detector that is fitted on its outputs for the photos of the known classes.

    Attributes:
        split: Lists those photos as labelled.
        source: Their images.
        label_space: The known classes.
        runner: Runs the model.
        aligned: The model's outputs for the training samples.
        training: The same in the label space's order.
        detector: The fitted detector.
        record: The run's record, if there is a run.
        has_run_threshold: Whether the rule and the threshold are the run's, so that its results apply.
    """

    split: Split
    source: Source
    label_space: LabelSpace
    runner: ModelRunner
    aligned: AlignedTrainingOutputs
    training: TrainingOutputs
    detector: OpenSetDetector
    record: Record | None = None
    has_run_threshold: bool = False

    def compute_outputs(self, reader: ImageReader, sample_ids: Sequence[str]) -> OutputsSlice:
        """Compute the outputs for any images, in the label space's order."""
        outputs = Outputs.from_columns(self.runner.compute_arrays(reader, sample_ids), "The model")
        aligned = AlignedOutputs(OutputsSlice.from_all_rows(outputs), self.aligned)
        return create_member(aligned, self.label_space, None).evaluated


def load_reference(path: Path, options: ReferenceOptions, device: torch.device) -> Reference:
    """Learn the classes of a directory of photos, or restore the model of the run at `path`.

    Raises:
        InputError: If an option does not apply, or the run's model or images have changed.
    """
    if RunDirectory(path).is_finished:
        return _load_run(path, options, device)
    if options.all_known is False or options.data:
        raise ConfigError(f"{path} is not a run, so all of its classes are learned; remove `all_known` and `data`.")
    source_options = {name: getattr(options, name) for name in ("taxonomy", "ranks", "group_by", "metadata")}
    overrides = ConfigOverrides({"data": path} | {name: value for name, value in source_options.items() if value})
    source = overrides.apply(ImageFolderSource())
    index = source.load_index(source.default_task)
    samples = index.samples.assign(group=index.samples["leakage_group"])
    split = Split(
        task=source.default_task.name,
        source=SOURCES.get_name(type(source)),
        classes=index.classes.assign(role="known", hop=0),
        samples=build_sample_table(labelled=samples),
        parameters={"ranks": list(index.ranks)},
        notes=index.notes,
        left_out=index.skipped,
    )
    image_size = options.image_size or (None if options.model else DEFAULT_IMAGE_SIZE)
    request = ModelRequest(model=options.model or DEFAULT_MODEL, transform=options.transform, image_size=image_size)
    label_space = LabelSpace.from_split(split)
    runner = ModelRunner(load_requested_model(request), split, source, label_space, device, probe=True)
    return _fit_reference(split, source, label_space, runner, options.rule or DEFAULT_RULE, options.threshold)


def _fit_reference(
    split: Split,
    source: Source,
    label_space: LabelSpace,
    runner: ModelRunner,
    rule: str | Mapping[str, Rule],
    threshold: str | float | None,
    outputs: Outputs | None = None,
) -> Reference:
    plan = EvaluationPlan(EvaluationConfig(rules=rule, threshold=threshold), None, {0: split})
    if outputs is None:
        subsets = plan.get_fit_subsets(split, needs_labelled=True)
        needs_logits = plan.needs_logits() or "val" in subsets
        outputs = runner.compute_split_outputs(subsets, needs_logits=needs_logits)
    aligned = align_training_outputs(outputs, outputs.rows[outputs.rows["subset"] != "test"], split, "test")
    member = create_member(AlignedOutputs(OutputsSlice.from_all_rows(outputs), aligned), label_space, None)
    available = get_available_inputs([member])._replace(score_columns=())
    detector = plan.fit_detector([member.training], available, split.task_spec)
    return Reference(split, source, label_space, runner, aligned, member.training, detector)


def _load_run(path: Path, options: ReferenceOptions, device: torch.device) -> Reference:
    if options.image_size or options.group_by or options.metadata:
        raise ConfigError(f"{path} is a run, which sets its own `image_size` and groups; remove those.")
    run_directory = RunDirectory(path)
    record = run_directory.load_record()
    seed = record.seeds[0]
    is_training_run = record.budget != EXTERNAL_BUDGET
    if not is_training_run and "fingerprint" not in record.settings:
        raise ConfigError(f"{path} holds no model to run on images; give that of eval --model or of eval --method.")
    split = run_directory.load_split(seed)
    if options.taxonomy:
        lineages, _ = read_taxonomy_table(Path(options.taxonomy), split.get_class_names().tolist(), options.ranks)
        classes = split.classes.drop(columns=split.ranks, errors="ignore").join(lineages)
        split = replace(split, classes=classes, parameters={**split.parameters, "ranks": list(lineages.columns)})
    source = split.open(options.data or record.settings.get("data"))
    label_space = LabelSpace.from_split(split, record.rank)
    model = load_requested_model(_get_model_request(path, record, options))
    probe = bool(record.settings.get("probe"))
    runner = ModelRunner(
        model, split, source, label_space, device, probe=probe, logit_classes=record.settings.get("classes")
    )

    rule_name, rule = _select_run_rule(record, options.rule)
    run_thresholds = {} if record.threshold_rule == OTSU_ON_TEST else record.thresholds[str(seed)]
    has_run_threshold = options.threshold is None and rule_name in run_thresholds and record.members == 1
    all_known = probe if options.all_known is None else options.all_known
    threshold = NO_THRESHOLD if has_run_threshold or all_known else options.threshold
    stored_outputs = read_outputs(run_directory.get_outputs_path(seed)) if is_training_run else None
    reference = _fit_reference(split, source, label_space, runner, {rule_name: rule}, threshold, stored_outputs)
    stored = run_directory.load_predictions(seed)[EVALUATION_SUBSET]
    if not is_training_run:
        _check_scores_unchanged(reference, stored, rule_name, path)
    if not all_known:
        if has_run_threshold:
            reference.detector.set_threshold(rule_name, stored.predictions.thresholds[rule_name], record.threshold_rule)
        return replace(reference, record=record, has_run_threshold=has_run_threshold)

    split = _make_all_classes_known(split, keeps_val=model.is_trained)
    label_space = LabelSpace.from_split(split, record.rank)
    if not probe:
        model = load_requested_model(_get_model_request(path, record, options))
    runner = ModelRunner(model, split, source, label_space, device, probe=True)
    threshold = options.threshold
    if threshold is None and record.threshold_rule.startswith(("accept-", "fixed-")):
        threshold = re.sub(rf"-(val|labelled|{CROSS_FITTED})$", "", get_threshold_option(record.threshold_rule))
    return replace(_fit_reference(split, source, label_space, runner, rule_name, threshold), record=record)


def _get_model_request(path: Path, record: Record, options: ReferenceOptions) -> ModelRequest:
    if record.budget != EXTERNAL_BUDGET:
        return ModelRequest(model=find_exported_model(path, None))
    if options.model is None and not is_data_only_name(str(record.method)):
        raise ConfigError(
            f"{path} ran your own code ({record.method}), which is never imported on a file's word; name it again with "
            "`model` and, for a module, its transform."
        )
    settings = record.settings
    return ModelRequest(
        model=options.model or str(record.method),
        checkpoint=settings["checkpoint"],
        checkpoint_key=settings.get("checkpoint_key"),
        transform=options.transform,
        image_size=settings["image_size"],
        seed=record.seeds[0],
    )


def _select_run_rule(record: Record, requested: str | None) -> tuple[str, Rule]:
    """Return a rule with the settings that it had in the run. A rule of the user's own must be requested by name."""
    name = requested or record.primary_rule
    if requested is None and (name.partition(":")[0] not in scores.RULES or record.members > 1):
        if record.budget == EXTERNAL_BUDGET:
            raise ConfigError(
                f"The run's rule {name} is your own code, which is imported only if you name it with `rule`."
            )
        name = FALLBACK_RULE
    if name not in record.rules and record.budget == EXTERNAL_BUDGET:
        raise make_unknown_name_error("rule in the run named", name, record.rules)
    settings = record.rules.get(name, {}).get("settings", {})
    return name, ConfigOverrides({key: value for key, value in settings.items() if value is not None}).apply(
        scores.parse(name)
    )


def _check_scores_unchanged(reference: Reference, stored: SubsetPredictions, rule: str, path: Path) -> None:
    indices = np.unique(np.linspace(0, len(stored.ground_truth) - 1, CHECKED_SAMPLE_COUNT).astype(int))
    outputs = reference.compute_outputs(reference.source, stored.ground_truth.ids.iloc[indices].tolist())
    stored_scores = stored.predictions.scores[rule]
    errors = reference.detector.predict_outputs([outputs]).scores - stored_scores[indices]
    if np.abs(errors).mean() > MAX_SCORE_DRIFT * stored_scores.std():
        raise DataFormatError(f"The model or the training images have changed since {path} was made; run eval again.")


def _make_all_classes_known(split: Split, *, keeps_val: bool) -> Split:
    """Label every image. With `keeps_val`, the val subset stays, and a tenth of the other classes' images joins it."""
    assert split.samples is not None
    classes = split.classes[split.classes["role"] != "omitted"].assign(role="known", hop=0)
    samples = split.samples[split.samples["class_id"].isin(classes["id"])].drop_duplicates("id").reset_index(drop=True)
    is_val = np.zeros(len(samples), bool)
    if keeps_val:
        is_unseen = (samples["subset"] == "test").to_numpy()
        unseen = samples[is_unseen].rename(columns={"group": "leakage_group"})
        is_val[is_unseen] = stratified_group_holdout(unseen, VALIDATION_FRACTION, seed=0)
        is_val |= (samples["subset"] == "val").to_numpy()
    classes = classes[classes["id"].isin(samples["class_id"][~is_val])]
    samples = samples.assign(subset=np.where(is_val, "val", "labelled"))
    return replace(split, task=OSR.name, classes=classes, samples=samples[samples["class_id"].isin(classes["id"])])
