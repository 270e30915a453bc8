"""Ties a training run's directory to one job, and to one process at a time."""

import json
import shutil
import time
from collections.abc import Mapping
from typing import Any

from filelock import FileLock, Timeout

from osrbench.errors import ConfigError
from osrbench.evaluation import Record
from osrbench.evaluation.migrations import migrate_settings
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.utils.filesystem import (
    check_output_directory,
    read_manifest,
    remove_temp_files,
    wrap_decode_errors,
    write_json,
)

FORMAT_VERSION = 2
JOB_FILE = "job.json"
LOCK_FILE = ".lock"


class RunLock:
    """The lock on a run's directory.

    Args:
        run_directory: The directory.
        job: JSON-serializable data on everything that determines the results.
    """

    def __init__(self, run_directory: RunDirectory, job: Mapping[str, Any]) -> None:
        self.run_directory = run_directory
        self._path = run_directory.path
        self._job = json.loads(json.dumps(job))
        self._file_lock = FileLock(self._path / LOCK_FILE, timeout=0)
        self._start_time = time.perf_counter()
        self._directory_existed = self._path.exists()

    @property
    def elapsed_seconds(self) -> float:
        """The job's running time, including that before it was resumed."""
        return round(time.perf_counter() - self._start_time, 3)

    def acquire(self) -> Record | None:
        """Return the record if the job has finished here, or else hold the directory until `release`.

        Raises:
            ConfigError: If the directory holds anything else, or another process holds it.
        """
        if not (self._path / JOB_FILE).exists() and not (self._path / LOCK_FILE).exists():
            check_output_directory(self._path)
        if self.run_directory.is_finished:
            self._check_same_job()
            return self.run_directory.load_record()
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            self._file_lock.acquire()
        except Timeout as error:
            raise ConfigError(f"Another run is using {self._path}; wait for it, or choose another `out`.") from error
        remove_temp_files(self._path)
        if self.run_directory.is_finished:  # Another process has finished since the check above.
            self._check_same_job()
            return self.run_directory.load_record()
        if self._has_results():
            self._start_time -= self._check_same_job()
        self.save_job_metadata()
        return None

    def release(self) -> None:
        """Release the lock. A run that stored nothing leaves no files."""
        if not self._file_lock.is_locked:
            return
        self._file_lock.release()
        if self._has_results():
            return
        for name in (JOB_FILE, LOCK_FILE):
            (self._path / name).unlink(missing_ok=True)
        if not self._directory_existed:
            shutil.rmtree(self._path)

    def save_job_metadata(self) -> None:
        """Write the job and its running time."""
        write_json(
            self._path / JOB_FILE, {"format_version": FORMAT_VERSION, "job": self._job, "seconds": self.elapsed_seconds}
        )

    def _has_results(self) -> bool:
        return any(path.is_file() and path.name not in (JOB_FILE, LOCK_FILE) for path in self._path.rglob("*"))

    def _check_same_job(self) -> float:
        """Check that the stored job equals this one, and return its running time."""
        path = self._path / JOB_FILE
        content, format_version = read_manifest(path, FORMAT_VERSION, "a training run, or choose another `out`")
        with wrap_decode_errors(path):
            stored_job = migrate_settings(content["job"], format_version)
        keys = list({**self._job, **stored_job})
        if format_version < FORMAT_VERSION:
            # It lacks the keys that were added since, and its budget's name may stand for other settings now.
            keys = [key for key in stored_job if key != "budget"]
        for key in keys:
            if stored_job.get(key) == self._job.get(key):
                continue
            if key == "code":
                raise ConfigError(
                    f"{self._path} holds a run that was made before the code of its method or rules changed; choose "
                    "another `out`."
                )
            raise ConfigError(
                f"{self._path} holds a run with other settings ({key} is {stored_job.get(key)}, "
                f"not {self._job.get(key)}); choose another `out`."
            )
        return float(content["seconds"])
