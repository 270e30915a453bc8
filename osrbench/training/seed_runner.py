"""Training or resuming one seed's networks, and passing their outputs to the evaluator."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from osrbench.data import Source
from osrbench.evaluation import Outputs
from osrbench.evaluation.outputs import ModelOutputs
from osrbench.evaluation.outputs_io import read_outputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.run_directory import RunDirectory, TrainedMember
from osrbench.evaluation.seed_result import SeedResult, evaluate_seed
from osrbench.methods.base import Columns
from osrbench.runtime.distributed import get_rank, run_on_rank_zero
from osrbench.splits import Split
from osrbench.splits.datasets import NO_LABEL
from osrbench.splits.label_space import LabelSpace
from osrbench.training.callbacks import Callback, ProgressCallback
from osrbench.training.checkpoint import CheckpointCallback, resume_trainer
from osrbench.training.collapse import find_collapse
from osrbench.training.export import export_model
from osrbench.training.plan import TrainingPlan
from osrbench.training.run_lock import RunLock
from osrbench.training.trainer import Trainer
from osrbench.training.validation import ValidationCallback

logger = logging.getLogger(__name__)

OutputsBySubset = Mapping[str, Columns]


@dataclass(frozen=True)
class SeedRunner:
    """Runs the seeds of one training run.

    Attributes:
        plan: What to train.
        evaluation: How to evaluate it, with each seed's split.
        source: The images.
        device: Where to train.
        member_count: The number of networks for each seed.
        lock: The lock on the run's directory, or None if nothing is stored.
        progress: The progress display.
        callbacks: The user's callbacks.
        results: The finished seeds' results, on rank 0.
    """

    plan: TrainingPlan
    evaluation: EvaluationPlan
    source: Source
    device: torch.device
    member_count: int
    lock: RunLock | None
    progress: ProgressCallback
    callbacks: Sequence[Callback] = ()
    results: list[SeedResult] = field(default_factory=list)

    def run_seed(self, seed: int, subsets: Sequence[str]) -> None:
        """Train and evaluate one seed, with outputs for `subsets`. A seed that is already stored is only evaluated."""
        if self.lock and run_on_rank_zero(self.lock.run_directory.get_seed_path(seed).exists):
            run_on_rank_zero(partial(self._evaluate_stored_seed, seed, self.lock.run_directory))
            self.progress.skip_networks(self.member_count)
            return

        split = self.evaluation.splits[seed]
        label_space = LabelSpace.from_split(split, self.plan.rank)
        members = []
        logs = []
        for member in range(self.member_count):
            trainer = self._train_network(split, seed * self.member_count + member, label_space)
            outputs = self._predict_subsets(trainer, split, subsets)
            model = trainer.get_ema_model()
            if get_rank() == 0:
                outputs, head = model.postprocess_outputs(outputs, trainer.datasets["labelled"].labels.cpu().numpy())
                exported = export_model(model, trainer, outputs, head, label_space, self.source) if self.lock else None
                columns = {**_concatenate_subsets(split, outputs), **head}
                members.append(TrainedMember(columns, trainer.history.to_frame(), exported))
                logs.append(trainer.strategy.get_log())
        run_on_rank_zero(lambda: self._evaluate_new_seed(seed, members, logs[0]))

    def _evaluate_stored_seed(self, seed: int, run_directory: RunDirectory) -> None:
        paths = [run_directory.get_outputs_path(seed, member) for member in range(self.member_count)]
        result = self._evaluate(seed, [read_outputs(path) for path in paths])
        run_directory.replace_predictions(seed, result.predictions)

    def _evaluate_new_seed(self, seed: int, members: Sequence[TrainedMember], log: Columns) -> None:
        name = f"The trained {self.plan.method.name}"
        tables = [replace(Outputs.from_columns(member.outputs, name), is_in_split_order=True) for member in members]
        result = self._evaluate(seed, tables)
        if self.lock:
            self.lock.run_directory.save_seed(result, members, log)

    def _evaluate(self, seed: int, tables: Sequence[Outputs]) -> SeedResult:
        result = evaluate_seed(self.evaluation, seed, [ModelOutputs(table) for table in tables])
        split = self.evaluation.splits[seed]
        labels = LabelSpace.from_split(split, self.plan.rank).get_columns(
            split.subset("labelled")["class_id"].to_numpy()
        )
        reasons = [find_collapse(table, labels) for table in tables]
        self.results.append(replace(result, collapse=next(filter(None, reasons), None)))
        return result

    def _train_network(self, split: Split, network_seed: int, label_space: LabelSpace) -> Trainer:
        trainer = self.plan.create_trainer(self.source, split, network_seed, self.device)
        if not trainer.loaders:
            return trainer
        callbacks = [self.progress, *self.callbacks]
        val_class_ids = split.subset("val")["class_id"].to_numpy()
        is_known = np.isin(val_class_ids, label_space.class_ids)
        if is_known.any():
            columns = np.full(len(val_class_ids), NO_LABEL)
            columns[is_known] = label_space.get_columns(val_class_ids[is_known])
            dataset = self.plan.load_dataset(self.source, split, "val", (), self.device)
            callbacks.insert(0, ValidationCallback(dataset, columns))
        if self.lock:
            path = self.lock.run_directory.get_checkpoint_path(network_seed)
            resume_trainer(trainer, path)
            callbacks.append(CheckpointCallback(path, partial(_on_checkpoint_saved, self.lock)))
        trainer.fit(callbacks)
        return trainer

    def _predict_subsets(self, trainer: Trainer, split: Split, subsets: Sequence[str]) -> OutputsBySubset:
        datasets = {
            subset: trainer.datasets.get(subset) or self.plan.load_dataset(self.source, split, subset, (), self.device)
            for subset in subsets
        }
        outputs = {}
        with self.progress.create_bar("scoring", sum(map(len, datasets.values())), "image") as progress_bar:
            for subset, dataset in datasets.items():
                tensors = trainer.predict(dataset, on_batch_end=progress_bar.update)
                outputs[subset] = {name: values.cpu().numpy() for name, values in tensors.items()}
        return outputs


def _on_checkpoint_saved(lock: RunLock, is_stopping: bool) -> None:
    if get_rank() != 0:
        return
    lock.save_job_metadata()
    if is_stopping:
        logger.info("Saved. To resume, repeat this with `out=%s`", shlex.quote(str(lock.run_directory.path)))


def _concatenate_subsets(split: Split, outputs: OutputsBySubset) -> Columns:
    tables = []
    for subset, columns in outputs.items():
        sample_ids = split.subset(subset)["id"].to_numpy()
        tables.append({"id": sample_ids, "subset": np.full(len(sample_ids), subset, object), **columns})
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
