"""Evaluating one seed, and aggregating seeds into a record. Nothing here reads or writes files."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from osrbench.errors import DataFormatError, RuleNotApplicableError, format_count
from osrbench.evaluation.alignment import (
    AlignedOutputs,
    SubsetMismatchError,
    align_outputs,
    check_has_subset,
    normalize_sample_ids,
)
from osrbench.evaluation.class_predictions import predict_classes, read_clusters
from osrbench.evaluation.consistency import check_fit_classes, check_truth_columns
from osrbench.evaluation.derived_split import DERIVED_SPLIT_TASK, align_without_split
from osrbench.evaluation.detector import DetectionResult
from osrbench.evaluation.ground_truth import GroundTruth, get_ground_truth
from osrbench.evaluation.members import EnsembleMember, create_member, get_available_inputs
from osrbench.evaluation.metric_estimates import NO_RULE, MetricEstimates, compute_metrics
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.evaluation.outputs import ModelOutputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.predictions import (
    EVALUATION_SUBSET,
    UNLABELLED_SUBSET,
    Predictions,
    SeedPredictions,
    SubsetPredictions,
)
from osrbench.evaluation.record import Provenance, Record
from osrbench.evaluation.results import build_mean_results, build_seed_results
from osrbench.evaluation.rule_selection import make_left_out_notes
from osrbench.evaluation.thresholds import MODEL_DECISION
from osrbench.splits import Split
from osrbench.splits.inferred_samples import add_inferred_test_samples
from osrbench.splits.label_space import LabelSpace


@dataclass(frozen=True)
class SeedResult:
    """The evaluation of one seed's model or ensemble.

    Attributes:
        seed: The seed, or None for outputs that have neither a split nor a stated seed.
        split: The split, with its test samples listed.
        member_count: The ensemble's size.
        detection: The detector's result.
        predictions: The ground truth and predictions by subset.
        metrics: The estimates of every metric.
        notes: Remarks, except those on rules that were left out.
        collapse: The sign that a trained network has collapsed, if there is one.
    """

    seed: int | None
    split: Split | None
    member_count: int
    detection: DetectionResult
    predictions: SeedPredictions
    metrics: MetricEstimates
    notes: Sequence[Note]
    collapse: str | None = None


def evaluate_seed(plan: EvaluationPlan, seed: int | None, models: Sequence[ModelOutputs]) -> SeedResult:
    """Align, score and measure one seed's model, or the members of its ensemble.

    Raises:
        InputError: If the outputs do not match the split, or a requested rule or threshold cannot be applied.
    """
    split = None if seed is None else plan.splits.get(seed)
    notes: list[Note] = []
    if split is None:
        task = DERIVED_SPLIT_TASK
        ground_truth, label_space, aligned_models = align_without_split(models)
    else:
        task = split.task_spec
        lists_samples = split.samples is not None
        split, ground_truth, aligned_models = _align_with_split(plan, split, models)
        label_space = LabelSpace.from_split(split, plan.config.rank)
        if ground_truth.is_balanced:
            notes.append(_make_balancing_note(lists_samples=lists_samples))
    notes += aligned_models[0].notes
    members = [create_member(aligned, label_space, ground_truth, plan.backend) for aligned in aligned_models]
    if len(members) > 1 and {"prediction", "cluster"} & set(models[0].outputs.rows):
        message = "An ensemble predicts by its mean softmax; the members' own predictions and clusters are not read."
        notes.append(Note(NoteCode.IGNORED_INPUT, message))

    available = get_available_inputs(members)
    plan = plan.with_output_defaults(available, has_fit_outputs=models[0].fit_outputs is not None)
    evaluated = [member.evaluated for member in members]
    classes, details = predict_classes(evaluated, ground_truth, label_space)
    training = [member.training for member in members]
    detector = plan.fit_detector(training, available, task, has_model_decision="open" in classes)
    detection = detector.predict_outputs(evaluated)
    if detection.threshold_rule != MODEL_DECISION:
        classes.pop("open", None)
    if detection.left_out and not detection.scores_by_rule and not classes:
        reasons = " ".join(note.message for note in make_left_out_notes(detection.left_out))
        raise RuleNotApplicableError(f"No rule can run on these outputs. {reasons}")

    predictions = Predictions(
        detection.scores_by_rule, detection.thresholds, classes, detection.threshold_rule, details
    )
    subsets = {EVALUATION_SUBSET: SubsetPredictions(ground_truth, predictions)}
    if split and task.evaluates_clusters and plan.config.on == "test":
        if "cluster" in classes and "unlabelled" in members[0].training.subsets:
            subsets[UNLABELLED_SUBSET] = _get_unlabelled_predictions(split, members[0])
            notes += _get_cluster_count_notes(subsets[UNLABELLED_SUBSET])
        else:
            message = "No accuracy on the unlabelled training images: it needs the unlabelled subset's clusters."
            notes.append(Note(NoteCode.METRIC_LEFT_OUT, message))
    metrics = compute_metrics(subsets, plan.config.bootstrap)
    return SeedResult(
        seed, split, len(members), detection, subsets, metrics, [*notes, *detection.notes, *metrics.notes]
    )


def aggregate_results(
    plan: EvaluationPlan, results: Sequence[SeedResult], provenance: Provenance, seconds: float
) -> Record:
    """Combine the seeds into a record. A rule that failed on any seed is left out, with the reason."""
    first = results[0]
    left_out: dict[str, str] = {}
    for result in reversed(results):
        left_out |= result.detection.left_out
    estimates_by_seed = [
        {key: estimate for key, estimate in result.metrics.estimates.items() if key[0] not in left_out}
        for result in results
    ]
    rows = []
    for result, estimates in zip(results, estimates_by_seed, strict=True):
        if result.seed is not None:
            rows += build_seed_results(estimates, result.seed)
    collapsed = {str(result.seed): result.collapse for result in results if result.collapse}
    notes = [Note(NoteCode.COLLAPSE, f"Seed {seed} has collapsed: {reason}.") for seed, reason in collapsed.items()]
    notes += [*make_left_out_notes(left_out), *(note for result in results for note in result.notes)]
    rules = {name: params for name, params in first.detection.rule_params.items() if name not in left_out}
    return Record(
        **asdict(provenance),
        protocol=plan.protocol.name if plan.protocol else None,
        protocol_version=plan.protocol.version if plan.protocol else None,
        evaluated_on=plan.config.on,
        split_hashes={str(result.seed): result.split.hash for result in results if result.split},
        members=first.member_count,
        rank=plan.config.rank,
        balanced=first.predictions[EVALUATION_SUBSET].ground_truth.is_balanced,
        bootstrap=plan.config.bootstrap,
        primary_rule=next(iter(rules), NO_RULE),
        rules=rules,
        left_out=left_out,
        threshold_rule=first.detection.threshold_rule,
        thresholds={
            str(result.seed or 0): {
                name: threshold for name, threshold in result.detection.usual_thresholds.items() if name not in left_out
            }
            for result in results
        },
        counts=first.metrics.counts,
        collapsed=collapsed,
        seconds=round(seconds, 3),
        notes=list(dict.fromkeys(note.message for note in notes)),
        results=rows + build_mean_results(estimates_by_seed),
    )


def _align_with_split(
    plan: EvaluationPlan, split: Split, models: Sequence[ModelOutputs]
) -> tuple[Split, GroundTruth, list[AlignedOutputs]]:
    models = [normalize_sample_ids(model, split) for model in models]
    lists_samples = split.samples is not None
    if not lists_samples:
        outputs = models[0].outputs
        check_has_subset(outputs, "test")
        split = add_inferred_test_samples(split, outputs.rows["id"][outputs.rows["subset"] == "test"], outputs.name)
    ground_truth = plan.get_ground_truth(split)
    try:
        aligned_models = [align_outputs(model, split, ground_truth, plan.config.on) for model in models]
    except SubsetMismatchError as error:
        seed = _find_seed_with_labelled(plan, split, error.sample_ids)
        if seed is None:
            raise
        raise DataFormatError(f"{error} Its rows are labelled with `seed={seed}`.") from error

    labelled_ids = np.unique(split.subset("labelled")["class_id"]) if lists_samples else split.class_ids("known")
    labelled_names = split.get_class_names()[labelled_ids].to_dict()
    may_be_coarse = plan.config.rank is not None
    for evaluated, training, _ in aligned_models:
        check_truth_columns(evaluated, ground_truth.class_ids, split, may_be_coarse=may_be_coarse)
        if training.class_ids is not None:
            labelled = training.subsets["labelled"]
            check_truth_columns(labelled, training.class_ids, split, may_be_coarse=may_be_coarse)
            check_fit_classes(labelled.outputs, training.class_ids, labelled_names)
    return split, ground_truth, aligned_models


def _find_seed_with_labelled(plan: EvaluationPlan, split: Split, sample_ids: Collection[str]) -> int | None:
    """Return a seed for which the protocol labels all of `sample_ids`, if its split depends on the seed."""
    protocol = plan.protocol
    if protocol is None or protocol.has_fixed_split or not len(sample_ids):
        return None
    for seed in protocol.seeds:
        labelled_ids = protocol.split(seed, split.location.get("data")).subset("labelled")["id"]
        if seed not in plan.splits and set(sample_ids) <= set(labelled_ids):
            return seed
    return None


def _make_balancing_note(*, lists_samples: bool) -> Note:
    message = "At each hop, the known and unknown samples are subsampled to equal size."
    if not lists_samples:
        message += " These are not the published draws, which need the split with its image lists."
    return Note(NoteCode.BALANCED_HOPS, message)


def _get_cluster_count_notes(subset: SubsetPredictions) -> list[Note]:
    cluster_count = len(np.unique(subset.predictions.classes["cluster"]))
    class_count = len(np.unique(subset.ground_truth.class_ids))
    if cluster_count == class_count:
        return []
    message = f"The unlabelled images of {class_count:,} classes are in {format_count(cluster_count, 'cluster')}."
    return [Note(NoteCode.CLUSTER_COUNT, message)]


def _get_unlabelled_predictions(split: Split, member: EnsembleMember) -> SubsetPredictions:
    clusters = read_clusters(member.training.subsets["unlabelled"])
    return SubsetPredictions(get_ground_truth(split, "unlabelled"), Predictions({}, {}, {"cluster": clusters}))
