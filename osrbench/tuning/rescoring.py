"""Adding rules to a finished run, without training it again."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from osrbench.errors import ConfigError, DataFormatError
from osrbench.evaluation import Record
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.outputs import ModelOutputs
from osrbench.evaluation.outputs_io import read_outputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.predictions import EVALUATION_SUBSET, SeedPredictions, SubsetPredictions
from osrbench.evaluation.record import EXTERNAL_BUDGET, Provenance
from osrbench.evaluation.rule_selection import RuleSpecs, parse_rule_specs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.seed_result import SeedResult, aggregate_results, evaluate_seed
from osrbench.evaluation.thresholds import get_threshold_option
from osrbench.utils.filesystem import PathLike, atomic_directory

RuleEvaluation = tuple[Record, dict[int, SeedPredictions]]


def rescore(run: PathLike, rules: RuleSpecs, *, out: PathLike | None = None) -> Record:
    """Evaluate more rules on every seed of a finished run, as `osrbench rescore` does.

    The run's provenance, primary rule, threshold policy and earlier results stay as they are, and `run` is not changed.

    Args:
        run: A run of `train` or `evaluate_model`, as its directory or its record.
        rules: As in `evaluate`. A rule that the run has already is evaluated again.
        out: A new directory for the extended run, or one that holds it already. Nothing is written without it.

    Returns:
        The extended run's record.

    Raises:
        InputError: If the run kept neither its outputs nor its model, or a rule cannot be applied.
    """
    if not parse_rule_specs(rules):
        raise ConfigError("`rules` is empty; name at least one rule.")
    run_directory = RunDirectory(Path(run))
    record = run_directory.load_record()
    if out is not None:
        RunDirectory(Path(out)).check_can_save()
    if record.budget == EXTERNAL_BUDGET:
        added_record, added_predictions = _evaluate_stored_model(run_directory, record, rules)
    else:
        added_record, added_predictions = _evaluate_stored_outputs(run_directory, record, rules)
    merged_record = _merge_records(record, added_record)
    if out is None:
        return merged_record

    output_directory = RunDirectory(Path(out))
    if not output_directory.holds_record(merged_record):
        with atomic_directory(output_directory.path) as temp_path:
            for seed in record.seeds:
                temp_directory = RunDirectory(temp_path)
                shutil.copytree(run_directory.get_seed_path(seed), temp_directory.get_seed_path(seed))
                predictions = _merge_predictions(run_directory.load_predictions(seed), added_predictions[seed])
                temp_directory.replace_predictions(seed, predictions)
            merged_record.save(temp_path)
    return replace(merged_record, directory=output_directory.path)


def _get_evaluation_options(record: Record, rules: RuleSpecs) -> dict[str, Any]:
    """Return the keyword arguments that evaluate `rules` with the options of `record`."""
    return {
        "rules": rules,
        "on": record.evaluated_on,
        "threshold": get_threshold_option(record.threshold_rule),
        "rank": record.rank,
        "balance": record.balanced,
        "bootstrap": record.bootstrap,
    }


def _evaluate_stored_outputs(run_directory: RunDirectory, record: Record, rules: RuleSpecs) -> RuleEvaluation:
    config = EvaluationConfig(**_get_evaluation_options(record, rules))
    plan = EvaluationPlan(config, None, {seed: run_directory.load_split(seed) for seed in record.seeds})
    results: dict[int, SeedResult] = {}
    for seed in record.seeds:
        paths = [run_directory.get_outputs_path(seed, member) for member in range(record.members)]
        models = [ModelOutputs(replace(read_outputs(path), is_in_split_order=True)) for path in paths]
        results[seed] = evaluate_seed(plan, seed, models)
    added_record = aggregate_results(plan, list(results.values()), Provenance(), seconds=0)
    return added_record, {seed: result.predictions for seed, result in results.items()}


def _evaluate_stored_model(run_directory: RunDirectory, record: Record, rules: RuleSpecs) -> RuleEvaluation:
    settings = record.settings
    if "fingerprint" not in settings:
        raise ConfigError(
            f"{run_directory.path} evaluated a file of outputs, of which it keeps no copy; repeat that eval with more "
            "`rules`."
        )

    from osrbench.features.model_loading import is_data_only_name
    from osrbench.inference import evaluate_model

    if not is_data_only_name(str(record.method)):
        raise ConfigError(
            f"{run_directory.path} ran your own code ({record.method}), which is not imported because a file names "
            "it; repeat that eval with more `rules`. Its features are cached."
        )
    (seed,) = record.seeds
    with tempfile.TemporaryDirectory() as temp_path:
        added_record = evaluate_model(
            str(record.method),
            split=run_directory.load_split(seed),
            seed=seed,
            data=settings.get("data"),
            checkpoint=settings["checkpoint"],
            checkpoint_key=settings.get("checkpoint_key"),
            image_size=settings["image_size"],
            probe=settings["probe"],
            logit_classes=settings.get("classes"),
            precision=settings.get("precision", "float32"),
            out=temp_path,
            **_get_evaluation_options(record, rules),
        )
        if added_record.settings["fingerprint"] != settings["fingerprint"]:
            raise DataFormatError(
                f"The model no longer computes what it did for {run_directory.path}; repeat that eval with more "
                "`rules`."
            )
        return added_record, {seed: RunDirectory(Path(temp_path)).load_predictions(seed)}


def _merge_records(record: Record, added: Record) -> Record:
    rules = record.rules | added.rules
    results = [result for result in record.results if result.rule not in added.rules] + added.results
    rule_order = {rule: index for index, rule in enumerate(dict.fromkeys([record.primary_rule, *rules]))}
    return replace(
        record,
        directory=None,
        rules=rules,
        left_out={name: reason for name, reason in (record.left_out | added.left_out).items() if name not in rules},
        thresholds={seed: thresholds | added.thresholds[seed] for seed, thresholds in record.thresholds.items()},
        notes=list(dict.fromkeys([*record.notes, *added.notes])),
        results=sorted(results, key=lambda result: rule_order.get(result.rule, len(rule_order))),
    )


def _merge_predictions(stored: SeedPredictions, added: SeedPredictions) -> SeedPredictions:
    ground_truth, predictions = stored[EVALUATION_SUBSET]
    added_predictions = added[EVALUATION_SUBSET].predictions
    predictions = replace(
        predictions,
        scores={**predictions.scores, **added_predictions.scores},
        thresholds={**predictions.thresholds, **added_predictions.thresholds},
    )
    return {**stored, EVALUATION_SUBSET: SubsetPredictions(ground_truth, predictions)}
