import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from osrbench import leaderboard
from osrbench.evaluation import Record
from osrbench.leaderboard.submission import slugify_name
from osrbench.sweep import sweep
from osrbench.sweep.jobs import read_jobs
from osrbench.utils.csv_io import read_csv_records
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.environment import REPOSITORY
from tests.helpers.files import read_tree
from tests.helpers.outputs import DIGITS_PROTOCOL

SWEEPS_DIRECTORY = REPOSITORY / "sweeps"
SWEEP_TOML = """
budget = "cpu"
seeds = [1]
[[grid]]
protocols = ["ossl-digits-*"]
[grid.rows]
Diverging = { method = "supervised", set = { steps = 5, learning_rate = 1e30 } }
"Brief GGR" = { method = "ggr", base = "dac", threshold = "accept-90-labelled", set = { steps = 5, mode = "csr" } }
"""


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    """The directory in which `SWEEP_TOML` has run, and its result."""
    directory = tmp_path_factory.mktemp("sweep")
    (directory / "mine.toml").write_text(SWEEP_TOML)
    result = sweep(
        directory / "mine.toml", out=directory / "runs/mine", leaderboards=directory / "leaderboards", workers=2
    )
    return directory, result


def test_sweep_continues_after_failed_job(finished_sweep):
    directory, result = finished_sweep
    assert list(result.failed) == [f"Diverging on {DIGITS_PROTOCOL}"]
    assert "no longer finite" in result.failed[f"Diverging on {DIGITS_PROTOCOL}"]
    assert leaderboard.verify(directory / "leaderboards") == 1


def test_sweep_does_not_submit_collapsed_run(finished_sweep):
    shutil.copytree(finished_sweep[0] / "runs", "runs")
    Path("mine.toml").write_text(re.sub("Diverging.*", "", SWEEP_TOML))
    (record_path,) = Path("runs").rglob("record.json")
    replace(Record.load(record_path.parent), collapsed={"1": "one class"}).save(record_path.parent)
    assert "not submitted, because seed 1 has collapsed" in "".join(sweep("mine.toml").failed.values())
    assert not Path("leaderboards").exists()


def test_row_command_reproduces_run(finished_sweep):
    directory, result = finished_sweep
    (row,) = read_csv_records(directory / f"leaderboards/{DIGITS_PROTOCOL}.csv")
    run_cli(*shlex.split(row["command"])[1:], "--out", "again")
    original, reproduced = Record.load(result.finished[0]), Record.load("again")
    assert (reproduced.settings, reproduced.threshold_rule) == (original.settings, original.threshold_rule)
    assert reproduced.threshold_rule.startswith("accept-90-")
    assert reproduced.value("auroc") == pytest.approx(original.value("auroc"), abs=0.01)


def test_sweep_skips_finished_jobs(finished_sweep, monkeypatch):
    shutil.copytree(finished_sweep[0], ".", dirs_exist_ok=True)
    Path("mine.toml").write_text(re.sub("Diverging.*", "", SWEEP_TOML))
    files = read_tree("leaderboards")
    monkeypatch.setattr(subprocess, "Popen", None)
    assert "Finished: 1 job" in run_cli("sweep", "mine.toml").stdout
    assert read_tree("leaderboards") == files


@pytest.fixture
def started_commands(monkeypatch):
    """Replaces each job with a process that ends at once, and collects its command line."""
    commands = []

    class FakeProcess:
        returncode = 0

        def __init__(self, command, **_):
            commands.append(command)

        def poll(self):
            return self.returncode

        def communicate(self):
            pass

    monkeypatch.setattr(subprocess, "Popen", FakeProcess)
    monkeypatch.setattr("osrbench.sweep.workers.POLL_INTERVAL_SECONDS", 0)
    return commands


def get_option_values(commands, flag):
    return [command[command.index(flag) + 1] for command in commands if flag in command]


def test_slurm_array_runs_every_job_once_on_all_gpus(started_commands, monkeypatch):
    monkeypatch.setattr("osrbench.runtime.devices.list_cuda_devices", lambda: ["cuda:0", "cuda:1"])
    for task_id in (1, 2, 3):
        for name, value in {"ID": task_id, "MIN": 1, "MAX": 3, "COUNT": 3}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        sweep(SWEEPS_DIRECTORY / "paper.toml", data={"inat2021": "inat"})
    jobs = read_jobs(SWEEPS_DIRECTORY / "paper.toml")
    expected_paths = sorted(str("runs/paper" / job.relative_path) for job in jobs)
    assert sorted(get_option_values(started_commands, "--out")) == expected_paths
    assert set(get_option_values(started_commands, "--device")) == {"cuda:0", "cuda:1"}
    assert get_option_values(started_commands, "--data") == ["inat"] * sum(job.source == "inat2021" for job in jobs)
    assert not Path("leaderboards").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ossl-digits-*", "ossl-digit-6-4-n5", "did you mean 'ossl-digits-6-4-n5'"),
        ('"supervised"', '"nscl"', "Diverging on ossl-digits-6-4-n5: nscl is a method for ncd"),
        ("base =", "bsae =", "did you mean 'base'"),
        ("Diverging", '"brief ggr"', "two rows named"),
        ('budget = "cpu"', "", "has no budget"),
        ("[1]", '["a"]', "must be integers"),
        ("[[grid]]", "[grid]", "as a list"),
    ],
)
def test_sweep_malformed_file_fails_before_any_job(old, new, message):
    Path("mine.toml").write_text(SWEEP_TOML.replace(old, new))
    assert message in run_cli_expecting_error("sweep", "mine.toml")
    assert not Path("runs").exists()


def test_short_sweep_covers_cifar_protocols_of_cpu_sweep():
    short_protocols = {job.command.protocol for job in read_jobs(SWEEPS_DIRECTORY / "short.toml")}
    cpu_jobs = read_jobs(SWEEPS_DIRECTORY / "cpu.toml")
    assert short_protocols == {job.command.protocol for job in cpu_jobs if "cifar" in job.source}


def test_row_names_are_unique_across_sweeps():
    jobs = [job for path in SWEEPS_DIRECTORY.glob("*.toml") for job in read_jobs(path)]
    assert len({(job.command.protocol, slugify_name(job.name)) for job in jobs}) == len(jobs) > 300


@pytest.mark.parametrize(("min_id", "max_id"), [(7, 7), (8, 15), (0, 0)])
def test_partial_slurm_array_fails(monkeypatch, min_id, max_id):
    for name, value in {"ID": min_id, "MIN": min_id, "MAX": max_id, "COUNT": max_id - min_id + 1}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert f"--shard {min_id}/N" in run_cli_expecting_error("sweep", "sweep.toml")
