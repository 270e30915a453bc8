"""The files of a run."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from osrbench.errors import DataFormatError
from osrbench.evaluation.ground_truth import get_ground_truth
from osrbench.evaluation.outputs_io import write_outputs
from osrbench.evaluation.plan import is_balanced
from osrbench.evaluation.predictions import (
    EVALUATION_SUBSET,
    SeedPredictions,
    SubsetPredictions,
    list_stored_subsets,
    read_predictions,
    write_predictions,
)
from osrbench.evaluation.record import RECORD_FILE, Record
from osrbench.evaluation.seed_result import SeedResult
from osrbench.splits import Protocol, Split
from osrbench.utils.arrays import ArrayLike
from osrbench.utils.filesystem import atomic_directory, check_output_directory, complete_interrupted_write, to_json

DEFAULT_RUNS_DIRECTORY = Path("runs")
PREDICTIONS_STEM = "verdicts"
SPLIT_DIRECTORY = "split"
LOG_FILE = "log.csv"
OUTPUTS_FILE = "outputs.parquet"
METRICS_FILE = "metrics.csv"
MODEL_FILE = "model.safetensors"

Columns = Mapping[str, ArrayLike]


class TrainedMember(NamedTuple):
    """What a run stores of one trained network: its outputs, its training curves, and its exported file, if any."""

    outputs: Columns
    metrics: pd.DataFrame
    model: bytes | None


@dataclass(frozen=True)
class RunDirectory:
    """Reads and writes one run's directory. Each seed is written atomically, and the record last."""

    path: Path

    @property
    def is_finished(self) -> bool:
        """Whether the record has been written."""
        return (self.path / RECORD_FILE).exists()

    def get_seed_path(self, seed: int) -> Path:
        """Return the directory of one seed."""
        return self.path / f"seed-{seed}"

    def get_outputs_path(self, seed: int, member: int = 0) -> Path:
        """Return the outputs file of a trained method."""
        return self.get_seed_path(seed) / _get_member_name(OUTPUTS_FILE, member)

    def get_model_path(self, seed: int, member: int = 0) -> Path:
        """Return the exported network of a trained method."""
        return self.get_seed_path(seed) / _get_member_name(MODEL_FILE, member)

    def get_metrics_path(self, seed: int, member: int = 0) -> Path:
        """Return the training curves of a trained method."""
        return self.get_seed_path(seed) / _get_member_name(METRICS_FILE, member)

    def get_log_path(self, seed: int) -> Path:
        """Return the table that a gradient strategy logged."""
        return self.get_seed_path(seed) / LOG_FILE

    def get_checkpoint_path(self, network_seed: int) -> Path:
        """Return the checkpoint of one network."""
        return self.path / "checkpoints" / f"seed-{network_seed}.pt"

    def save_seed(self, result: SeedResult, members: Sequence[TrainedMember] = (), log: Columns | None = None) -> None:
        """Write a seed's predictions and split and, for a trained method, each member's files and the log."""
        with atomic_directory(self.get_seed_path(result.seed or 0)) as temp_path:
            write_predictions(temp_path / PREDICTIONS_STEM, result.predictions, include_ground_truth=True)
            if result.split:
                result.split.save(temp_path / SPLIT_DIRECTORY)
            for index, member in enumerate(members):
                write_outputs(temp_path / _get_member_name(OUTPUTS_FILE, index), member.outputs)
                member.metrics.to_csv(temp_path / _get_member_name(METRICS_FILE, index), index=False)
                if member.model:
                    (temp_path / _get_member_name(MODEL_FILE, index)).write_bytes(member.model)
            if log:
                pd.DataFrame(log).to_csv(temp_path / LOG_FILE, index=False)

    def replace_predictions(self, seed: int, predictions: SeedPredictions) -> None:
        """Write a stored seed's predictions again, so that they are those of the record that follows."""
        write_predictions(self.get_seed_path(seed) / PREDICTIONS_STEM, predictions, include_ground_truth=True)

    def check_can_save(self) -> None:
        """Check that the directory is new or empty, or holds a finished run, which may turn out to be the same."""
        complete_interrupted_write(self.path)
        if not self.is_finished:
            check_output_directory(self.path)

    def save_run(self, results: Sequence[SeedResult], record: Record) -> None:
        """Write a whole run at once, or do nothing if the directory holds it already.

        Raises:
            ConfigError: If the directory holds anything else.
        """
        if self.holds_record(record) and self._holds_predictions(results):
            return
        with atomic_directory(self.path) as temp_path:
            for result in results:
                RunDirectory(temp_path).save_seed(result)
            record.save(temp_path)

    def save_record(self, record: Record) -> None:
        """Write the record, which marks the run as finished."""
        record.save(self.path)

    def load_record(self) -> Record:
        """Read the record."""
        return Record.load(self.path)

    def load_split(self, seed: int) -> Split:
        """Read one seed's split."""
        return Split.load(self.get_seed_path(seed) / SPLIT_DIRECTORY)

    def load_predictions(self, seed: int) -> dict[str, SubsetPredictions]:
        """Read one seed's predictions, with their stored ground truth."""
        return read_predictions(self.get_seed_path(seed) / PREDICTIONS_STEM)

    def load_protocol_predictions(self, seed: int, protocol: Protocol) -> tuple[str, dict[str, SubsetPredictions]]:
        """Return the split's hash and the predictions, with the ground truth rebuilt from the verified split."""
        split = self.load_split(seed)
        if not protocol.matches_split(split, seed):
            raise DataFormatError(
                f"Seed {seed} of {self.path} did not use the split of {protocol.name}; run eval again."
            )
        path_stem = self.get_seed_path(seed) / PREDICTIONS_STEM
        ground_truths = {}
        for name in list_stored_subsets(path_stem):
            subset = "test" if name == EVALUATION_SUBSET else name
            ground_truths[name] = get_ground_truth(split, subset, balanced=is_balanced(split)).without_names()
        return split.hash, read_predictions(path_stem, ground_truths)

    def holds_record(self, record: Record) -> bool:
        """Return whether the directory holds a finished run whose record equals `record`, apart from its duration."""
        if not self.is_finished:
            return False
        stored = self.load_record()
        return to_json(stored.to_dict()) == to_json(replace(record, seconds=stored.seconds).to_dict())

    def _holds_predictions(self, results: Sequence[SeedResult]) -> bool:
        return all(
            subset.predictions.has_same_values(result.predictions[name].predictions)
            for result in results
            for name, subset in self.load_predictions(result.seed or 0).items()
        )


def make_run_directory_path(name: str) -> Path:
    """Return a new, unique path under `runs/`."""
    safe_name = re.sub(r"[^\w.+-]+", "-", name)
    return DEFAULT_RUNS_DIRECTORY / f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"


def _get_member_name(file_name: str, member: int) -> str:
    return file_name.replace(".", f"-{member}.") if member else file_name
