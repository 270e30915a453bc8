"""A submission's manifest and files."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from osrbench.errors import ConfigError
from osrbench.evaluation import Result
from osrbench.evaluation.comparison import RunPredictions
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.evaluation.metric_estimates import compute_metrics
from osrbench.evaluation.migrations import infer_v1_fields, migrate_settings
from osrbench.evaluation.predictions import read_predictions, write_predictions
from osrbench.evaluation.record import Provenance
from osrbench.evaluation.results import build_seed_results
from osrbench.report.tables import METRIC_HEADINGS
from osrbench.utils.filesystem import atomic_directory, read_manifest, wrap_decode_errors, write_json

FORMAT_VERSION = 2
MANIFEST_FILE = "submission.json"
MAX_NAME_LENGTH = 60
CLAIMABLE_FIELDS = ("budget", "pretraining", "checkpoint_rule", "deterministic")


@dataclass(frozen=True, kw_only=True)
class Submission(Provenance):
    """One entry in a protocol's leaderboard.

    Attributes:
        name: The row's name.
        protocol: The protocol's name.
        protocol_version: Its version.
        split_hashes: The split's hash by seed.
        test_sets: The key of each subset's ground truth.
        members: The ensemble's size.
        primary_rule: The rule that summaries and comparisons use.
        threshold_rule: The name of the threshold policy.
        claimed: The fields of the provenance that the submitter stated, and that osrbench did not record.
        command: The command that repeats a reference run.
        paper: A link to the paper.
        code: A link to the code.
        notes: The submitter's remarks.
        results: Each seed's metrics, computed from the stored predictions.
    """

    name: str
    protocol: str
    protocol_version: int
    split_hashes: dict[str, str]
    test_sets: dict[str, str]
    members: int
    primary_rule: str
    threshold_rule: str
    claimed: list[str] = field(default_factory=list)
    command: str = ""
    paper: str = ""
    code: str = ""
    notes: str = ""
    results: list[Result]

    @property
    def seeds(self) -> list[int]:
        """The seeds, in ascending order."""
        return sorted(map(int, self.split_hashes))

    def get_distinct_seeds(self) -> list[int]:
        """Return the seeds without those that only repeat an earlier seed's results on the same split."""
        seed_by_outcome: dict[Hashable, int] = {}
        for seed in self.seeds:
            values = tuple(result.value for result in self.results if result.seed == seed)
            seed_by_outcome.setdefault((self.split_hashes[str(seed)], values), seed)
        return list(seed_by_outcome.values())

    def save(self, directory: Path, predictions: RunPredictions) -> None:
        """Write the manifest and each seed's predictions to a new directory."""
        content = {**asdict(self), "results": [result.to_dict() for result in self.results]}
        with atomic_directory(directory) as temp_path:
            for seed, subsets in predictions.items():
                write_predictions(temp_path / f"seed-{seed}", subsets, include_ground_truth=False)
            manifest = {"format_version": FORMAT_VERSION, **content, "digest": _compute_digest(temp_path, content)}
            write_json(temp_path / MANIFEST_FILE, manifest)

    @classmethod
    def load(cls, directory: Path) -> "Submission":
        """Read a manifest, and migrate it to the current format."""
        content, format_version = _read_manifest(directory)
        with wrap_decode_errors(directory / MANIFEST_FILE):
            del content["digest"]
            content["settings"] = migrate_settings(content["settings"], format_version)
            if format_version == 1:
                content |= infer_v1_fields(content) | {"claimed": _infer_v1_claims(content)}
            return cls(results=[Result(**row) for row in content.pop("results")], **content)

    def load_predictions(self, directory: Path, ground_truths: Mapping[str, GroundTruth]) -> RunPredictions:
        """Read each seed's predictions."""
        return {seed: read_predictions(directory / f"seed-{seed}", ground_truths) for seed in self.seeds}


def matches_digest(directory: Path) -> bool:
    """Return whether a submission is as it was saved. This detects edits; a forger can recompute the digest."""
    content, _ = _read_manifest(directory)
    return bool(content.pop("digest") == _compute_digest(directory, content))


def compute_table_results(predictions: RunPredictions) -> list[Result]:
    """Compute each seed's value of the metrics that tables show."""
    results = []
    for seed in sorted(predictions):
        results += build_seed_results(compute_metrics(predictions[seed]).estimates, seed)
    return [result for result in results if result.metric in METRIC_HEADINGS]


def slugify_name(name: str) -> str:
    """Convert `IOMatch + GGR` to `iomatch-+-ggr`, which is safe in a path on any file system.

    Raises:
        ConfigError: If `name` has no letter or digit, is too long, or is not printable.
    """
    slug = re.sub(r"[^\w+]+", "-", unicodedata.normalize("NFKC", name).casefold()).strip("-")
    if not slug or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ConfigError(
            f"A name needs a letter or digit, and at most {MAX_NAME_LENGTH} printable characters; got {name!r}."
        )
    return slug


def _infer_v1_claims(content: Mapping[str, Any]) -> list[str]:
    """Version 1 does not say what was claimed, so everything that is stated about an outside model counts as such."""
    is_reference_run = bool(content["command"])
    stated = [
        name for name in CLAIMABLE_FIELDS if content.get(name, getattr(Provenance, name)) != getattr(Provenance, name)
    ]
    return [] if is_reference_run else stated


def _read_manifest(directory: Path) -> tuple[dict[str, Any], int]:
    return read_manifest(directory / MANIFEST_FILE, FORMAT_VERSION, "a directory that submit wrote")


def _compute_digest(directory: Path, content: Mapping[str, Any]) -> str:
    file_hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.glob("*.parquet")}
    return hashlib.sha256(json.dumps([content, file_hashes], sort_keys=True).encode()).hexdigest()
