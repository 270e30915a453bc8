"""Training and evaluating a method. Its outputs go through the same evaluator as anyone's."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from osrbench.errors import ConfigError
from osrbench.evaluation import Record
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.record import Provenance
from osrbench.evaluation.rule_selection import RuleSpecs, load_custom_rules, parse_rule_specs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.seed_result import aggregate_results
from osrbench.methods import Method
from osrbench.methods.spec import get_method_task
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT
from osrbench.runtime import distributed
from osrbench.runtime.devices import select_device, wrap_out_of_memory
from osrbench.runtime.seeding import deterministic_mode
from osrbench.splits import Split, get_protocol
from osrbench.splits.protocols import get_demo_protocol
from osrbench.splits.split import as_split
from osrbench.tasks import TaskSpec
from osrbench.training.callbacks import Callback, ProgressCallback
from osrbench.training.plan import TrainingPlan
from osrbench.training.run_lock import RunLock
from osrbench.training.seed_runner import SeedRunner
from osrbench.utils.code_hash import hash_code
from osrbench.utils.filesystem import PathLike
from osrbench.utils.progress import log_to_stderr

logger = logging.getLogger(__name__)

MAX_MEMBERS = 100


def train(
    method: str | type[Method],
    *,
    protocol: str | None = None,
    split: Split | PathLike | None = None,
    budget: str | None = None,
    seeds: Sequence[int] | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    members: int = 1,
    settings: Mapping[str, object] | None = None,
    data: PathLike | None = None,
    device: str | None = None,
    rules: RuleSpecs = (),
    on: str = "test",
    threshold: str | float | None = None,
    rank: str | None = None,
    balance: bool | None = None,
    bootstrap: int = DEFAULT_RESAMPLE_COUNT,
    out: PathLike | None = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Record:
    """Train and evaluate a method, as `osrbench eval --method` does.

    Args:
        method: A name from `osrbench list methods`, `module:name`, or a subclass of `Method`.
        protocol: A protocol's name. Without it and `split`, the task's demonstration protocol is used.
        split: A split or its directory.
        budget: The recipe to follow. It is required on real data.
        seeds: One training run is made for each. The default is one run, with seed 0.
        backbone: The pretrained model, as `timm:NAME`, under the budgets last-block, finetune and cpu.
        image_size: The side of its input, in pixels.
        members: The number of networks in each seed's deep ensemble.
        settings: Overrides of the method's and the recipe's settings. A key is `scope.name`, with the scope "method",
            "ggr", "optimizer", "training" or "runtime", or a bare name that exists in only one scope.
        data: Where the dataset is.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        rules: As in `evaluate`. The default is the method's own score or rule.
        on: As in `evaluate`.
        threshold: As in `evaluate`.
        rank: A taxonomic rank to train on instead of the classes.
        balance: As in `evaluate`.
        bootstrap: As in `evaluate`.
        out: The run's directory. The same call with the same `out` resumes the run. Only it and the cache are written.
        progress: Whether to show progress on standard error.
        callbacks: Notified during the training of every network.

    Returns:
        The run's record.

    Raises:
        InputError: If an argument or a setting is invalid, or `out` holds another run.
        TrainingError: If the loss is not finite, memory runs out, or a checkpoint cannot be written.
    """
    start_time = time.perf_counter()
    config = EvaluationConfig(rules=rules, on=on, threshold=threshold, rank=rank, balance=balance, bootstrap=bootstrap)
    if protocol is None and split is None:
        protocol = get_demo_protocol(get_method_task(method)).name
        if data is not None:
            raise ConfigError("The demonstration protocol takes no `data`; give `protocol` or `split` as well.")
    split = None if split is None else as_split(split)
    # Invalid arguments are detected before any download.
    definition = split or get_protocol(protocol or "")
    task = definition.task_spec
    plan = TrainingPlan.create(method, task, definition.source, budget, settings or {}, rank, backbone, image_size)
    _check_member_count(members, task)
    torch_device = select_device(device)
    evaluation = EvaluationPlan.create(config, protocol, split, seeds, data, str(torch_device))

    with ExitStack() as stack:
        stack.enter_context(distributed.init_distributed(torch_device))
        stack.enter_context(deterministic_mode(torch_device))
        stack.enter_context(wrap_out_of_memory())
        is_main_process = distributed.get_rank() == 0
        if progress and is_main_process:
            stack.enter_context(log_to_stderr())
        example_method = plan.build_method(evaluation.first_split, seed=0)
        evaluation = evaluation.with_method_defaults(example_method.own_score or example_method.default_rule, members)
        score_columns = [example_method.own_score] if example_method.own_score else []
        needs_labelled = evaluation.fits_on_labelled(score_columns, members) or example_method.fits_on_outputs
        provenance = plan.get_provenance(evaluation.first_split, example_method, torch_device)

        lock = None
        if out is not None:
            lock = RunLock(RunDirectory(Path(out)), _describe_job(plan, provenance, evaluation, members))
            stack.callback(lock.release)
            if finished_record := distributed.run_on_rank_zero(lock.acquire):
                if is_main_process:
                    logger.info("%s holds this run already, finished.", out)
                return finished_record
        total_steps = plan.resolve_recipe(evaluation.first_split).total_steps if example_method.streams() else 0
        if is_main_process:
            target = evaluation.protocol.name if evaluation.protocol else definition.source
            steps_and_budget = f"{total_steps:,} steps (budget {plan.budget})"
            logger.info(
                "Training %s on %s for %s on %s.", provenance.method, target, steps_and_budget, provenance.device
            )
        progress_callback = ProgressCallback(len(evaluation.splits) * members, enabled=progress and is_main_process)
        source = evaluation.first_split.open(data)
        distributed.run_on_rank_zero(
            partial(plan.announce_caching, source, evaluation.first_split, example_method, torch_device)
        )
        runner = SeedRunner(plan, evaluation, source, torch_device, members, lock, progress_callback, callbacks)
        for seed, seed_split in evaluation.splits.items():
            runner.run_seed(seed, evaluation.get_stored_subsets(seed_split, needs_labelled=needs_labelled))

        def finish_run() -> Record:
            seconds = lock.elapsed_seconds if lock else time.perf_counter() - start_time
            record = aggregate_results(evaluation, runner.results, provenance, seconds)
            if lock is None:
                return record
            lock.run_directory.save_record(record)
            return replace(record, directory=lock.run_directory.path)

        return distributed.run_on_rank_zero(finish_run)


def _check_member_count(members: int, task: TaskSpec) -> None:
    if not 1 <= members <= MAX_MEMBERS:
        raise ConfigError(f"`members` must be in [1, {MAX_MEMBERS}], got `members={members}`.")
    if members > 1 and not task.supports_ensembles:
        raise ConfigError(
            f"Task {task.name!r} does not support ensembles, because clusters cannot be averaged; got "
            f"`members={members}`."
        )


def _describe_job(
    plan: TrainingPlan, provenance: Provenance, evaluation: EvaluationPlan, members: int
) -> dict[str, Any]:
    """Describe everything that determines the results."""
    config = evaluation.config
    code_hash = hash_code([plan.method.method_class, plan.method.strategy_class, *load_custom_rules(config.rules)])
    return {
        "code": code_hash,
        "method": provenance.method,
        "budget": provenance.budget,
        **provenance.settings,
        "members": members,
        "seeds": list(evaluation.splits),
        "split": [split.hash[:16] for split in evaluation.splits.values()],
        **vars(config),
        "rules": list(parse_rule_specs(config.rules)),
        "threshold": str(config.threshold),
    }
