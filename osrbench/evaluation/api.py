"""Evaluating the outputs of a model that was trained elsewhere."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from osrbench.errors import ConfigError, format_count
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.outputs import ANY_TRAINING, ModelOutputs, Outputs, as_string_series
from osrbench.evaluation.outputs_io import read_outputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.record import Provenance, Record
from osrbench.evaluation.rule_selection import RuleSpecs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.seed_result import SeedResult, aggregate_results, evaluate_seed
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT
from osrbench.splits import Split
from osrbench.utils.arrays import ArrayLike
from osrbench.utils.filesystem import PathLike

OutputsSource = PathLike | pd.DataFrame | Mapping[str, ArrayLike]


def evaluate(
    outputs: OutputsSource | Sequence[OutputsSource],
    *,
    fit_outputs: OutputsSource | Sequence[OutputsSource] | None = None,
    protocol: str | None = None,
    split: Split | PathLike | None = None,
    seed: int | None = None,
    data: PathLike | None = None,
    logit_classes: ArrayLike | None = None,
    rules: RuleSpecs = (),
    on: str = "test",
    higher_is: str = "known",
    threshold: str | float | None = None,
    rank: str | None = None,
    balance: bool | None = None,
    bootstrap: int = DEFAULT_RESAMPLE_COUNT,
    device: str | None = None,
    out: PathLike | None = None,
) -> Record:
    """Evaluate a model's outputs, as `osrbench eval --outputs` does.

    Args:
        outputs: A Parquet, NPZ or CSV file, a DataFrame or a dictionary of arrays. A list of them is an ensemble.
        fit_outputs: The outputs for labelled training samples, on which rules are fitted; one for each member.
        protocol: A protocol's name. Without it and `split`, the `known` and `label` columns are the ground truth.
        split: A split or its directory.
        seed: The seed of the protocol's split. The default is 0.
        data: Where the protocol's dataset is.
        logit_classes: The id or name of each logit column's class, if they are not the known classes in ascending
            order of id.
        rules: Rule names with settings, rule objects or functions, or "all".
        on: The subset to evaluate: "test", or "val" for tuning.
        higher_is: What a high value in a score column means: "known" or "unknown".
        threshold: "accept-95" or another percentage, "otsu", "otsu-test", "none", or a number.
        rank: The taxonomic rank that a coarse model predicts.
        balance: Whether to subsample each hop to equally many known and unknown samples. The default is as published.
        bootstrap: The maximum number of jackknife replicates behind the intervals, or 0 for no intervals.
        device: "cuda" or "cuda:N" runs the rules' matrix products on a GPU. The default is the CPU, without PyTorch.
        out: A new directory for the run, or one that holds the same run. Nothing is written without it.

    Returns:
        The run's record.

    Raises:
        InputError: If an argument is invalid, or the outputs are malformed or do not match the split.
    """
    start_time = time.perf_counter()
    config = EvaluationConfig(
        rules=rules, on=on, higher_is=higher_is, threshold=threshold, rank=rank, balance=balance, bootstrap=bootstrap
    )
    member_sources = _as_list(outputs)
    fit_sources = _as_list(fit_outputs)
    if not member_sources or len(fit_sources) not in (0, len(member_sources)):
        raise ConfigError(
            f"There are {format_count(len(member_sources), 'set')} of outputs and {len(fit_sources)} of fit outputs; "
            "give each member its own `fit_outputs`, in the same order."
        )
    if data is not None and protocol is None:
        raise ConfigError("With `outputs`, `data` only serves to build the split of a `protocol`; remove it.")
    plan = EvaluationPlan.create(config, protocol, split, None if seed is None else [seed], data, device)
    if out is not None:
        RunDirectory(Path(out)).check_can_save()

    models = [
        _load_model_outputs(source, fit, logit_classes) for source, fit in zip_longest(member_sources, fit_sources)
    ]
    result = evaluate_seed(plan, next(iter(plan.splits), seed), models)
    return finish_run(plan, result, Provenance(settings={"higher_is": higher_is}), start_time, out)


def finish_run(
    plan: EvaluationPlan, result: SeedResult, provenance: Provenance, start_time: float, out: PathLike | None
) -> Record:
    """Build the record of a single-seed run, and write the run to `out` if it is given."""
    record = aggregate_results(plan, [result], provenance, time.perf_counter() - start_time)
    if out is None:
        return record
    RunDirectory(Path(out)).save_run([result], record)
    return replace(record, directory=Path(out))


def _as_list(sources: Any) -> list[OutputsSource]:
    if sources is None:
        return []
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def _load_model_outputs(
    source: OutputsSource, fit_source: OutputsSource | None, logit_classes: ArrayLike | None
) -> ModelOutputs:
    outputs = _load_table(source, "The table", "test")
    model = ModelOutputs(
        outputs, None if fit_source is None else _load_table(fit_source, "The fit table", ANY_TRAINING)
    )
    if logit_classes is None:
        return model
    if not any("logits" in table.matrices or table.head for table in model.get_tables()):
        raise ConfigError(f"{outputs.name} has no logits; remove `logit_classes`.")
    return model._replace(
        outputs=replace(outputs, logit_classes=as_string_series(logit_classes, "logit_classes").tolist())
    )


def _load_table(source: OutputsSource, name: str, default_subset: str) -> Outputs:
    if isinstance(source, str | os.PathLike):
        return read_outputs(source, default_subset)
    return Outputs.from_columns(source, name, default_subset)
