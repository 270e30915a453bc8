"""Running jobs in subprocesses, one at a time on each worker."""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from osrbench.sweep.jobs import Job
from osrbench.utils.filesystem import PathLike
from osrbench.utils.parallel import get_cpu_count

MAX_DEFAULT_CPU_WORKERS = 4  # Each takes about 2 GB on CIFAR.
POLL_INTERVAL_SECONDS = 0.1


class Worker(NamedTuple):
    """The device and the number of threads that one job may use."""

    device: str
    thread_count: int


class _RunningJob(NamedTuple):
    job: Job
    worker: Worker
    process: "subprocess.Popen[bytes]"


def create_workers(worker_count: int | None) -> list[Worker]:
    """Divide the devices and the CPU cores among the workers. The default is one worker for each GPU or core."""
    from osrbench.runtime.devices import list_cuda_devices

    cuda_devices = list_cuda_devices()
    core_count = get_cpu_count()
    worker_count = worker_count or len(cuda_devices) or min(core_count, MAX_DEFAULT_CPU_WORKERS)
    devices = cuda_devices or ["cpu"]
    return [Worker(devices[index % len(devices)], max(1, core_count // worker_count)) for index in range(worker_count)]


def run_jobs(
    jobs: Sequence[Job], sweep_directory: Path, data_by_source: Mapping[str, PathLike], workers: Sequence[Worker]
) -> Iterator[tuple[Job, str | None]]:
    """Yield each job as it ends, with a description of its failure, or None if it succeeded."""
    pending_jobs = deque(jobs)
    idle_workers = deque(workers)
    running_jobs: list[_RunningJob] = []
    try:
        while pending_jobs or running_jobs:
            while pending_jobs and idle_workers:
                job = pending_jobs.popleft()
                running_jobs.append(
                    _start_job(job, idle_workers.popleft(), sweep_directory, data_by_source.get(job.source))
                )
            time.sleep(POLL_INTERVAL_SECONDS)
            for ended in [running for running in running_jobs if running.process.poll() is not None]:
                ended.process.communicate()  # Closes the pipe.
                running_jobs.remove(ended)
                idle_workers.append(ended.worker)
                yield ended.job, _describe_failure(ended.process.returncode, _get_log_path(sweep_directory, ended.job))
    finally:
        for running in running_jobs:
            running.process.terminate()  # A job saves its checkpoint on SIGTERM.
        for running in running_jobs:
            running.process.communicate()


def _get_log_path(sweep_directory: Path, job: Job) -> Path:
    return sweep_directory / f"{job.relative_path}.log"


def _start_job(job: Job, worker: Worker, sweep_directory: Path, data: PathLike | None) -> _RunningJob:
    arguments = [
        *job.command.to_arguments(),
        "--out",
        str(sweep_directory / job.relative_path),
        "--device",
        worker.device,
    ]
    if data:
        arguments += ["--data", str(data)]
    log_path = _get_log_path(sweep_directory, job)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "osrbench.sweep.worker_main", *arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | {"OMP_NUM_THREADS": str(worker.thread_count)},
        )
    return _RunningJob(job, worker, process)


def _describe_failure(return_code: int, log_path: Path) -> str | None:
    if return_code == 0:
        return None
    if return_code < 0:
        return f"It was stopped by signal {-return_code}; see {log_path}"
    last_line = log_path.read_text(encoding="utf-8", errors="replace").rstrip().rpartition("\n")[2]
    return f"{last_line} See {log_path}"
