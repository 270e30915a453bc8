"""Parsing a sweep file into jobs, one for each row and protocol, all of which are validated before any runs."""

import fnmatch
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from osrbench.errors import ConfigError, DataFormatError, InputError, make_unknown_name_error
from osrbench.leaderboard.eval_command import EvalCommand
from osrbench.leaderboard.submission import slugify_name
from osrbench.settings import MAX_SEED
from osrbench.splits import PROTOCOLS
from osrbench.utils.filesystem import PathLike
from osrbench.utils.text import normalize_name
from osrbench.utils.toml_io import read_toml, validate_toml_table

FILE_SCHEMA = {"budget": str, "seeds": list, "grid": list}
GRID_SCHEMA = {"protocols": list, "rows": dict}
ROW_SCHEMA = {
    "method": str,
    "base": str,
    "budget": str,
    "seeds": list,
    "backbone": str,
    "image_size": int,
    "rank": str,
    "members": int,
    "rules": str,
    "threshold": str,
    "set": dict,
}


class Job(NamedTuple):
    """A row's name, and the command that produces it."""

    name: str
    command: EvalCommand

    @property
    def relative_path(self) -> Path:
        """The run's directory within the sweep's. It holds a hash of the command, so a changed row is a new job."""
        digest = hashlib.sha256(self.command.to_shell().encode()).hexdigest()[:6]
        return Path(self.command.protocol, f"{slugify_name(self.name)}-{digest}")

    @property
    def source(self) -> str:
        """The name of the protocol's source."""
        return PROTOCOLS[self.command.protocol].source

    @property
    def uses_custom_code(self) -> bool:
        """Whether the method, its base or a rule is named as `module:name`."""
        names = [self.command.method, self.command.base or "", *(self.command.rules or "").split(",")]
        return any(re.match(r"[\w.]+:\w+(:|$)", name.strip()) for name in names)

    def __str__(self) -> str:
        return f"{self.name} on {self.command.protocol}"


def read_jobs(path: PathLike) -> list[Job]:
    """Read and validate the jobs of a sweep file.

    Raises:
        InputError: If the file is malformed, or a job's method or settings are invalid.
    """
    content = validate_toml_table(read_toml(path), FILE_SCHEMA, str(path), required=("budget", "grid"))
    jobs: dict[tuple[str, str], Job] = {}
    for raw_grid in content["grid"]:
        grid = validate_toml_table(raw_grid, GRID_SCHEMA, f"A grid in {path}", required=GRID_SCHEMA)
        for protocol in _match_protocols(map(str, grid["protocols"])):
            for name, raw_row in grid["rows"].items():
                row = validate_toml_table(raw_row, ROW_SCHEMA, f"The row {name!r} in {path}", required=("method",))
                seeds = row.pop("seeds", content.get("seeds", list(PROTOCOLS[protocol].seeds)))
                if not seeds or not all(type(seed) is int and 0 <= seed <= MAX_SEED for seed in seeds):
                    raise DataFormatError(
                        f"The seeds in {path} must be integers, as in seeds = [0, 1, 2]; got {seeds}."
                    )
                command = EvalCommand(
                    protocol=protocol,
                    budget=normalize_name(row.pop("budget", content["budget"])),
                    seeds=seeds,
                    settings=row.pop("set", {}),
                    **row,
                )
                key = protocol, slugify_name(name)
                if key in jobs:
                    raise DataFormatError(f"{path} has two rows named {name!r} for {protocol}; rename one.")
                jobs[key] = Job(name, command)
                _validate_job(jobs[key])
    if not jobs:
        raise DataFormatError(f"{path} has no row for any protocol; add some.")
    return list(jobs.values())


def _match_protocols(patterns: Iterable[str]) -> list[str]:
    protocols = []
    for pattern in patterns:
        matches = fnmatch.filter(PROTOCOLS, pattern)
        if not matches:
            raise make_unknown_name_error("protocol", pattern, PROTOCOLS)
        protocols += matches
    return list(dict.fromkeys(protocols))


def _validate_job(job: Job) -> None:
    from osrbench.training.plan import TrainingPlan

    command = job.command
    settings = dict(command.settings)
    if command.base:
        settings["base"] = command.base
    task = PROTOCOLS[command.protocol].task_spec
    try:
        TrainingPlan.create(
            command.method,
            task,
            job.source,
            command.budget,
            settings,
            command.rank,
            command.backbone,
            command.image_size,
        )
    except InputError as error:
        raise ConfigError(f"{job}: {error}") from error
