"""Running a sweep's unfinished jobs, and submitting the finished ones."""

import os
import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from osrbench.data import SOURCES
from osrbench.errors import ConfigError, InputError, make_unknown_name_error
from osrbench.evaluation import Record
from osrbench.evaluation.run_directory import DEFAULT_RUNS_DIRECTORY, RunDirectory
from osrbench.leaderboard import submit
from osrbench.leaderboard.directory import DEFAULT_DIRECTORY
from osrbench.sweep.jobs import Job, read_jobs
from osrbench.sweep.workers import create_workers, run_jobs
from osrbench.utils.filesystem import PathLike
from osrbench.utils.progress import get_progress_options


class SweepResult(NamedTuple):
    """The result of `sweep`.

    Attributes:
        finished: The directories of the runs that finished, now or earlier.
        failed: The reason for each job that failed to run or to be submitted.
    """

    finished: list[Path]
    failed: dict[str, str]


def sweep(
    file: PathLike,
    *,
    out: PathLike | None = None,
    data: PathLike | Mapping[str, PathLike] | None = None,
    shard: str | None = None,
    workers: int | None = None,
    leaderboards: PathLike | None = DEFAULT_DIRECTORY,
) -> SweepResult:
    """Run a file's unfinished jobs and submit the finished ones, as `osrbench sweep` does.

    Args:
        file: The sweep's TOML file.
        out: The directory of the runs. The default is `runs/` followed by the file's stem.
        data: One data directory, or one for each source.
        shard: `I/N` runs every Nth job from index I. In a Slurm job array, the default is the task's own. A shard
            submits nothing, so that only one process writes the tables.
        workers: The number of concurrent jobs. The default is one for each GPU, or else for each core up to four.
        leaderboards: The leaderboards directory, or None to submit nothing.

    Returns:
        The finished and the failed jobs.

    Raises:
        InputError: If the file or an argument is invalid. A job's failure does not raise.
    """
    shard_index, shard_count = _parse_shard(shard)
    all_jobs = read_jobs(file)
    sweep_directory = Path(out or DEFAULT_RUNS_DIRECTORY / Path(file).stem)
    data_by_source = _get_data_by_source(data, {job.source for job in all_jobs})

    jobs = all_jobs[shard_index::shard_count]
    # A finished job with code of the user's own is started anyway, because that checks whether the code has changed.
    pending_jobs = [
        job for job in jobs if job.uses_custom_code or not RunDirectory(sweep_directory / job.relative_path).is_finished
    ]
    failures: dict[str, str] = {}
    progress_options = get_progress_options("sweep", "job", delay=0)
    with tqdm(total=len(jobs), initial=len(jobs) - len(pending_jobs), **progress_options) as progress_bar:
        for job, failure in run_jobs(pending_jobs, sweep_directory, data_by_source, create_workers(workers)):
            progress_bar.write(f"{job}: {failure or 'finished'}", file=sys.stderr)
            progress_bar.update()
            if failure:
                failures[str(job)] = failure

    finished_jobs = [job for job in jobs if str(job) not in failures]
    if leaderboards is not None and shard_count == 1:
        for job in finished_jobs:
            try:
                _submit_job(job, sweep_directory / job.relative_path, leaderboards)
            except InputError as error:
                failures[str(job)] = str(error)
    return SweepResult([sweep_directory / job.relative_path for job in finished_jobs], failures)


def _submit_job(job: Job, run_path: Path, leaderboards: PathLike) -> None:
    if collapsed := Record.load(run_path).collapsed:
        seed, reason = next(iter(collapsed.items()))
        raise ConfigError(f"It is not submitted, because seed {seed} has collapsed: {reason}. See {run_path}")
    submit(run_path, job.name, leaderboards=leaderboards)


def _get_data_by_source(
    data: PathLike | Mapping[str, PathLike] | None, sources: Collection[str]
) -> Mapping[str, PathLike]:
    if not data:
        return {}
    if not isinstance(data, Mapping):
        return {source: data for source in sources if "data" in SOURCES[source].location_fields}
    for source in data:
        if source not in sources:
            raise make_unknown_name_error("source in this sweep named", source, sources)
    return data


def _parse_shard(shard: str | None) -> tuple[int, int]:
    """Return the shard's index and the number of shards."""
    if shard is None and "SLURM_ARRAY_TASK_COUNT" in os.environ:
        task_id, min_id, max_id, task_count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
        if max_id - min_id + 1 != task_count or min_id > 1 or task_count == 1:
            raise ConfigError(
                f"This Slurm array (tasks {min_id} to {max_id}) may be part of a larger one, so the number of shards "
                f"is unknown; give each task its own, as in `shard={task_id}/N`."
            )
        return task_id - min_id, task_count
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"`shard` must be I/N with I from 0 to N - 1, as in 0/4; got {shard!r}.")
    return int(match[1]), int(match[2])
