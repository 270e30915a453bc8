"""Searching a grid of settings on validation unknowns. No output for a test sample is computed or scored."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from osrbench.errors import ConfigError, TrainingError
from osrbench.evaluation import Record, evaluate
from osrbench.metrics import MINIMIZED_METRICS
from osrbench.splits import Split
from osrbench.splits.split import as_split
from osrbench.tuning.grid import Combination, SearchGrid
from osrbench.tuning.rescoring import rescore
from osrbench.tuning.result import Trial, TuningResult
from osrbench.utils.filesystem import PathLike, check_output_directory, write_json
from osrbench.utils.hashing import hash_json

RESULT_FILE = "tuning.json"
TRIALS_DIRECTORY = "trials"
RULE_METRIC = "auroc"


def tune(
    grid: Mapping[str, Sequence[object]],
    *,
    split: Split | PathLike,
    out: PathLike,
    outputs: Any = None,
    model: Any = None,
    method: Any = None,
    rules: str | None = None,
    metric: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> TuningResult:
    """Find the best settings of a rule or a method on the validation set, as `osrbench tune` does.

    Args:
        grid: The values of each setting. A key is a setting of the rule, optionally as `RULE.KEY`, or one of
            the `settings` of `train`.
        split: A split that was built with `validation`, or its directory.
        out: A new directory, or that of an earlier search, whose finished trainings are reused.
        outputs: As in `evaluate`, with rows for the val subset. Give one of `outputs`, `model` and `method`.
        model: As in `evaluate_model`.
        method: As in `train`.
        rules: The one rule to evaluate. The default is the rule that the keys imply, or else the method's own.
        metric: What to optimize, over all validation unknowns. The default is the task's primary metric if a method's
            setting varies, and AUROC otherwise.
        options: Other arguments of `evaluate`, `evaluate_model` or `train`, such as `fit_outputs` or `budget`.

    Returns:
        The trials, and the command that evaluates the best one.

    Raises:
        InputError: If the split has no validation unknowns, or a setting or an argument is invalid.
        TrainingError: If every trial fails.
    """
    targets = {"outputs": outputs, "model": model, "method": method}
    modes = [name for name, target in targets.items() if target is not None]
    if len(modes) != 1:
        raise ConfigError("Give one of `outputs`, `model` and `method`.")
    options = dict(options or {})
    if reserved_keys := options.keys() & {"on", "protocol", "split", "rules", "out", "bootstrap"}:
        raise ConfigError(f"tune sets `{min(reserved_keys)}` itself; remove it from `options`.")
    loaded_split = as_split(split)
    if not loaded_split.validation_classes:
        raise ConfigError("tune needs unknown classes in val, so give a `split` that was built with `validation`.")
    search_grid = SearchGrid.create(grid, rules, has_method=method is not None)
    metric = metric or (loaded_split.task_spec.primary_metric if search_grid.method_values else RULE_METRIC)
    trials_directory = Path(out, TRIALS_DIRECTORY)
    if not trials_directory.is_dir():
        check_output_directory(Path(out))

    if method is not None:
        trials = list(_iter_method_trials(method, loaded_split, search_grid, metric, options, trials_directory))
    else:
        rule_names = list(search_grid.get_rule_candidates())
        evaluate_function: Any = evaluate
        if model is not None:
            from osrbench.inference import evaluate_model as evaluate_function
        record = evaluate_function(
            targets[modes[0]], split=loaded_split, rules=rule_names, on="val", bootstrap=0, **options
        )
        trials = list(_iter_record_trials(record, search_grid, {}, metric))

    sign = 1 if metric in MINIMIZED_METRICS else -1
    trials.sort(key=lambda trial: (trial.value is None, sign * (trial.value or 0)))
    if trials[0].value is None:
        raise TrainingError(f"Every trial failed. The first: {trials[0].failure}")
    command = _format_eval_command({modes[0]: targets[modes[0]], "split": split, **options}, search_grid, trials[0])
    result = TuningResult(metric, trials, command)
    trials_directory.mkdir(parents=True, exist_ok=True)
    write_json(Path(out, RESULT_FILE), result.to_dict())
    return result


def _iter_method_trials(
    method: Any, split: Split, grid: SearchGrid, metric: str, options: Mapping[str, Any], trials_directory: Path
) -> Iterator[Trial]:
    """Train once for each combination of the method's settings, and score every rule on the stored outputs."""
    from osrbench.training import train
    from osrbench.training.plan import TrainingPlan

    fixed_settings = options.get("settings", {})
    if repeated_keys := fixed_settings.keys() & grid.method_values.keys():
        raise ConfigError(f"{min(repeated_keys)} is both in `grid` and a fixed setting; remove one.")
    plan_options = {name: options.get(name) for name in ("rank", "backbone", "image_size")}
    plans = [  # An invalid setting is refused before anything is trained.
        TrainingPlan.create(
            method, split.task_spec, split.source, options.get("budget"), fixed_settings | values, **plan_options
        )
        for values in grid.get_method_candidates()
    ]
    run_options = {name: str(options.get(name)) for name in ("seeds", "members", "threshold", "balance")}
    for values, plan in zip(grid.get_method_candidates(), plans, strict=True):
        identity = [split.hash, plan.method.base, plan.budget, sorted(plan.changed.items()), run_options]
        run_path = trials_directory / f"{plan.method.name.rpartition(':')[2]}-{hash_json(identity)[:12]}"
        train_options = {**options, "settings": fixed_settings | values}
        try:
            record = train(method, split=split, on="val", bootstrap=0, out=run_path, **train_options)
        except TrainingError as error:
            yield Trial(values, grid.rule, values, None, str(error))
            continue
        if grid.rule:
            record = rescore(run_path, list(grid.get_rule_candidates()))
        yield from _iter_record_trials(record, grid, values, metric)


def _iter_record_trials(record: Record, grid: SearchGrid, method_values: Combination, metric: str) -> Iterator[Trial]:
    for rule, rule_values in (grid.get_rule_candidates() or {record.primary_rule: {}}).items():
        yield Trial(method_values | rule_values, rule, method_values, record.value(metric, rule))


def _format_eval_command(options: Mapping[str, Any], grid: SearchGrid, best: Trial) -> str | None:
    """Return the command for the best trial, or None if an input is a Python object."""
    options = {**options, "rules": best.rule if grid.rule else None}
    settings = {**options.get("settings", {}), **best.method_settings}
    arguments = ["osrbench", "eval"]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        values = list(value) if isinstance(value, list | tuple) else [value]
        if value is None or value is False or name in ("settings", "progress", "callbacks"):
            continue
        if not all(isinstance(item, str | int | float | os.PathLike) for item in values):
            return None
        if value is True:
            arguments.append(flag)
        elif name in ("seeds", "logit_classes"):
            arguments += [flag, ",".join(map(str, values))]
        else:
            for item in values:
                arguments += [flag, str(item)]
    for key, value in settings.items():
        arguments += ["--set", f"{key}={value}"]
    return shlex.join(arguments)
