"""Building a submission from run directories and a metadata file. No metric is taken from a run's record."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from osrbench.errors import ConfigError, DataFormatError, format_list, make_unknown_name_error
from osrbench.evaluation import Record
from osrbench.evaluation.comparison import RunPredictions
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.evaluation.predictions import EVALUATION_SUBSET, SeedPredictions, SubsetPredictions
from osrbench.evaluation.record import EXTERNAL_BUDGET, MODIFIED_SUFFIX, Provenance
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.evaluation.thresholds import get_threshold_option
from osrbench.leaderboard.directory import LeaderboardDirectory
from osrbench.leaderboard.eval_command import EvalCommand
from osrbench.leaderboard.ground_truth_store import get_ground_truth_key, hash_labels
from osrbench.leaderboard.submission import CLAIMABLE_FIELDS, Submission, compute_table_results
from osrbench.leaderboard.table import BUDGET_ORDER
from osrbench.splits import Protocol, get_protocol
from osrbench.utils.filesystem import PathLike
from osrbench.utils.text import normalize_name
from osrbench.utils.toml_io import read_toml, validate_toml_table

REFERENCE_FIELDS = ("paper", "code", "notes")

# A model's weights differ between seeds, and local paths are private.
UNPUBLISHED_SETTINGS = ("checkpoint", "data", "fingerprint")
FIELDS_SHARED_BY_SEEDS = (
    "protocol",
    "protocol_version",
    "method",
    "budget",
    "settings",
    "threshold_rule",
    "members",
    "rank",
    "pretraining",
    "image_size",
    "primary_rule",
)


class PendingSubmission(NamedTuple):
    """A submission that is not stored yet, with its predictions by seed and its ground truth by subset."""

    submission: Submission
    predictions: RunPredictions
    ground_truths: dict[str, GroundTruth]


def prepare_submission(
    run_paths: Sequence[Path], name: str, meta: PathLike | None, directory: LeaderboardDirectory
) -> PendingSubmission:
    """Check that the runs form one row of a table in `directory`, and recompute their metrics."""
    if not run_paths:
        raise ConfigError("`runs` is empty; give at least one directory that eval wrote.")
    records = [_load_publishable_record(path) for path in run_paths]
    first_record = records[0]
    protocol = _get_run_protocol(first_record, run_paths[0])
    pinned_truths = directory.load_pinned_ground_truths(protocol.name)
    predictions: dict[int, SeedPredictions] = {}
    split_hashes = {}
    for path, record in zip(run_paths, records, strict=True):
        for field_name in FIELDS_SHARED_BY_SEEDS:
            if getattr(record, field_name) != getattr(first_record, field_name):
                raise ConfigError(f"{path} and {run_paths[0]} differ in their {field_name}; submit them separately.")
        for seed in record.seeds:
            if seed not in protocol.seeds:
                raise ConfigError(f"{path} has seed {seed}, but {protocol.name} takes {format_list(protocol.seeds)}.")
            if seed in predictions:
                raise ConfigError(f"Seed {seed} comes twice (again in {path}); give one run for each seed.")
            split_hashes[seed], subsets = RunDirectory(path).load_protocol_predictions(seed, protocol)
            compact_subsets = {}
            for subset, (ground_truth, subset_predictions) in subsets.items():
                # Every row is balanced with the same draw, even if a run's split lists the images in another order.
                pinned_truth = pinned_truths.setdefault(subset, ground_truth)
                if hash_labels(pinned_truth) != hash_labels(ground_truth):
                    raise DataFormatError(
                        f"{path} has other test samples than the other runs of {protocol.name}; check its ids."
                    )
                compact_subsets[subset] = SubsetPredictions(pinned_truth, subset_predictions.compact())
            predictions[seed] = compact_subsets

    seeds = sorted(predictions)
    results = compute_table_results(predictions)
    result_keys_by_seed = {frozenset(result.key for result in results if result.seed == seed) for seed in seeds}
    if len(result_keys_by_seed) > 1:
        raise ConfigError("The seeds give different rules or metrics; evaluate each of them in the same way.")
    metadata = {field.name: getattr(first_record, field.name) for field in fields(Provenance)}
    if meta:
        metadata |= _read_metadata(meta, first_record)
    ground_truths = {subset: pinned_truths[subset] for subset in predictions[seeds[0]]}
    submission = Submission(
        **metadata,
        name=name,
        protocol=protocol.name,
        protocol_version=protocol.version,
        split_hashes={str(seed): split_hashes[seed] for seed in seeds},
        test_sets={subset: get_ground_truth_key(ground_truth) for subset, ground_truth in ground_truths.items()},
        members=first_record.members,
        primary_rule=first_record.primary_rule,
        threshold_rule=predictions[seeds[0]][EVALUATION_SUBSET].predictions.threshold_rule,
        command=_format_reproduction_command(first_record, seeds),
        results=results,
    )
    repeated_seeds = sorted(set(seeds) - set(submission.get_distinct_seeds()))
    if repeated_seeds and not submission.deterministic and not submission.command:
        raise ConfigError(
            f"Seed {repeated_seeds[0]} has the same results as an earlier one, and one result is not several seeds; "
            "train once for each seed or, if nothing in the method is random, write deterministic = true in `meta`."
        )
    return PendingSubmission(submission, predictions, ground_truths)


def _load_publishable_record(path: Path) -> Record:
    record = Record.load(path)
    settings = {key: value for key, value in record.settings.items() if key not in UNPUBLISHED_SETTINGS}
    # A model that was loaded from a directory is named by its path.
    prefix, separator, location = str(record.method).rpartition(":")
    method = f"{prefix}{separator}local model" if Path(location).is_absolute() else record.method
    return replace(record, settings=settings, method=method)


def _format_reproduction_command(record: Record, seeds: list[int]) -> str:
    """Return the command that repeats a reference run, or an empty string for a model that was trained elsewhere."""
    if record.budget == EXTERNAL_BUDGET or record.method is None:
        return ""
    return EvalCommand(
        method=record.method,
        protocol=str(record.protocol),
        budget=record.budget.removesuffix(MODIFIED_SUFFIX),
        seeds=seeds,
        base=record.base,
        rank=record.rank,
        members=record.members,
        rules=",".join(record.rules),
        threshold=get_threshold_option(record.threshold_rule),
        backbone=record.changed.get("backbone"),
        image_size=record.changed.get("image_size"),
        settings={key: value for key, value in record.changed.items() if key not in ("rank", "backbone", "image_size")},
    ).to_shell()


def _get_run_protocol(record: Record, path: Path) -> Protocol:
    if record.protocol is None:
        raise ConfigError(f"{path} was not run under a protocol, so it has no leaderboard; use eval --protocol.")
    if record.evaluated_on != "test":
        raise ConfigError(f"{path} was evaluated on {record.evaluated_on}, and a leaderboard is for test results.")
    protocol = get_protocol(record.protocol)
    if record.protocol_version != protocol.version:
        raise ConfigError(f"{path} is not for version {protocol.version} of {protocol.name}; run eval again.")
    return protocol


def _read_metadata(path: PathLike, record: Record) -> dict[str, Any]:
    """Read the fields that a metadata file states, with `claimed`, the list of those that `record` does not state."""
    schema = dict.fromkeys(("method", *REFERENCE_FIELDS, *CLAIMABLE_FIELDS), str) | {"deterministic": bool}
    metadata = {}
    for key, value in validate_toml_table(read_toml(path), schema, str(path)).items():
        if isinstance(value, str):
            value = normalize_name(value) if key == "budget" else " ".join(value.split())
        if value and value != getattr(Provenance, key, None):  # The template's defaults make no statement.
            metadata[key] = value
    if metadata.get("budget", EXTERNAL_BUDGET) not in BUDGET_ORDER:
        raise make_unknown_name_error("budget", metadata["budget"], BUDGET_ORDER)

    is_reference_run = record.budget != EXTERNAL_BUDGET
    changed_keys = [
        key for key in ("method", *CLAIMABLE_FIELDS) if metadata.get(key, getattr(record, key)) != getattr(record, key)
    ]
    claimed = [key for key in changed_keys if key in CLAIMABLE_FIELDS]
    for key in changed_keys:
        if is_reference_run or (key in claimed and getattr(record, key) != getattr(Provenance, key)):
            raise ConfigError(f"The run records its own {key} ({getattr(record, key)}), so remove it from {path}.")
    return {**metadata, "claimed": claimed}
