"""A run's results, with everything needed to compare and to repeat them."""

import os
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from osrbench import __version__
from osrbench.errors import ConfigError
from osrbench.evaluation.migrations import infer_v1_fields, migrate_settings
from osrbench.evaluation.results import Result, ResultKey
from osrbench.utils.filesystem import PathLike, read_manifest, wrap_decode_errors, write_json

if TYPE_CHECKING:
    from osrbench.report.table import Table

FORMAT_VERSION = 2
RECORD_FILE = "record.json"
EXTERNAL_BUDGET = "external"
NOT_STATED = "not stated"
MODIFIED_SUFFIX = "-modified"  # Appended to the name of a budget whose recipe was changed.


def get_versions(*libraries: str) -> dict[str, str]:
    """Return the versions of osrbench, Python, NumPy and `libraries`."""
    library_versions = {library: version(library) for library in ("numpy", *libraries)}
    return {"osrbench": __version__, "python": platform.python_version(), **library_versions}


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How the outputs were produced. The defaults describe a model that was trained elsewhere.

    Attributes:
        method: The method's or the model's name.
        base: The method that GGR was applied to.
        budget: The name of the training recipe.
        settings: Every setting, as used.
        changed: The settings that differ from their defaults.
        pretraining: The pretrained weights that the model started from.
        checkpoint_rule: How the evaluated checkpoint was chosen.
        device: The hardware.
        versions: The software versions.
        deterministic: Whether the outputs follow from the split alone, so that another seed would repeat them.
        image_size: The side of a pretrained backbone's input, in pixels.
    """

    method: str | None = None
    base: str | None = None
    budget: str = EXTERNAL_BUDGET
    settings: dict[str, Any] = field(default_factory=dict)
    changed: dict[str, Any] = field(default_factory=dict)
    pretraining: str = NOT_STATED
    checkpoint_rule: str = NOT_STATED
    device: str = "cpu"
    versions: dict[str, str] = field(default_factory=get_versions)
    deterministic: bool = False
    image_size: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Record(Provenance):
    """The results of one run.

    Attributes:
        protocol: The protocol's name, if the splits belong to one.
        protocol_version: Its version.
        evaluated_on: "test" or "val".
        split_hashes: The split's hash by seed.
        members: The ensemble's size.
        rank: The rank that a coarse model predicts.
        balanced: Whether each hop was subsampled to equally many known and unknown samples.
        bootstrap: The maximum number of jackknife replicates behind the intervals.
        primary_rule: The rule that summaries and comparisons use. It is fixed before any result is known.
        rules: Each rule's effective `settings`, and whether its scores are `log_odds` or were `flipped`.
        left_out: The reason for each rule that could not run.
        threshold_rule: The name of the threshold policy.
        thresholds: By seed and rule, in the rule's usual units.
        counts: The number of `known` and `unknown` samples by subset.
        collapsed: The sign of a collapse, for each seed whose trained network has one.
        seconds: The run's duration.
        notes: Remarks on the evaluation.
        results: Every result, for each seed and as the mean over seeds.
        directory: Where the run is stored, if it is. With it, the record can be passed wherever a run's path can.
    """

    protocol: str | None
    protocol_version: int | None
    evaluated_on: str
    split_hashes: dict[str, str]
    members: int
    rank: str | None
    balanced: bool
    bootstrap: int
    primary_rule: str
    rules: dict[str, dict[str, Any]]
    left_out: dict[str, str]
    threshold_rule: str
    thresholds: dict[str, dict[str, float]]
    counts: dict[str, dict[str, int]]
    collapsed: dict[str, str] = field(default_factory=dict)
    seconds: float
    notes: list[str]
    results: list[Result]
    directory: Path | None = field(default=None, compare=False)

    def __fspath__(self) -> str:
        if self.directory is None:
            raise ConfigError("This run was not stored; give `out` to the call that returned its record.")
        return os.fspath(self.directory)

    def __repr__(self) -> str:
        table = _summarize_record(self)
        return f"{table.title}\n{table.to_text()}"

    def _repr_html_(self) -> str:
        return _summarize_record(self).to_html()

    @property
    def seeds(self) -> list[int]:
        """The run's seeds. A run without a split has the seed 0."""
        return [int(seed) for seed in self.thresholds]

    def means(self) -> dict[ResultKey, Result]:
        """Return the mean over seeds of every result, by rule, subset and metric."""
        return {result.key: result for result in self.results if result.seed is None}

    def hops(self) -> list[str]:
        """Return the names of the per-hop subsets."""
        return [subset for subset in self.counts if subset.startswith("hop-")]

    def result(self, metric: str, rule: str | None = None, subset: str = "all") -> Result:
        """Look up the mean over seeds of one metric.

        Args:
            metric: A metric's name, such as "auroc".
            rule: A rule's name. The default is the primary rule.
            subset: "all", "hop-1" and so on, or "unlabelled".

        Returns:
            The result, with its interval.

        Raises:
            ConfigError: If the record has no such result.
        """
        rule = rule or self.primary_rule
        result = self.means().get((rule, subset, metric))
        if result is None:
            raise ConfigError(f"The record has no {metric} for the rule {rule} on the subset {subset}.")
        return result

    def value(self, metric: str, rule: str | None = None, subset: str = "all") -> float:
        """Return the value of `result(metric, rule, subset)`, in [0, 1]."""
        return self.result(metric, rule, subset).value

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each result, with the fields of `Result`. The mean over seeds has no `seed`."""
        frame = pd.DataFrame(self.results, columns=list(Result._fields))
        return frame.astype({"seed": "Int64", "low": float, "high": float, "deviation": float})

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `record.json`."""
        return {
            "format_version": FORMAT_VERSION,
            **{name: value for name, value in vars(self).items() if name != "directory"},
            "results": [result.to_dict() for result in self.results],
        }

    def save(self, directory: PathLike) -> None:
        """Write `record.json` to `directory`."""
        write_json(Path(directory, RECORD_FILE), self.to_dict())

    @classmethod
    def load(cls, directory: PathLike) -> "Record":
        """Read a finished run's record.

        Args:
            directory: The run's directory.

        Returns:
            The record, migrated to the current format.

        Raises:
            DataFormatError: If the directory holds no finished run, or the record is corrupt or too new.
        """
        path = Path(directory, RECORD_FILE)
        content, format_version = read_manifest(path, FORMAT_VERSION, "the directory of a finished eval")
        with wrap_decode_errors(path):
            content["settings"] = migrate_settings(content["settings"], format_version)
            if format_version == 1:
                content |= infer_v1_fields(content)
            results = [Result(**row) for row in content.pop("results")]
            return cls(results=results, directory=Path(directory), **content)


def _summarize_record(record: Record) -> "Table":
    from osrbench.report.tables import build_summary_table

    table = build_summary_table(record)
    subject = " on ".join(filter(None, (record.method, record.protocol)))
    return table._replace(title=f"{subject}: {table.title}" if subject else table.title)
