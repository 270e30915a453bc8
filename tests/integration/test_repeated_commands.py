"""A command that was killed can be repeated, two at once do not mix their files, and changed code is noticed."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from osrbench.data.download import extract_archive
from osrbench.evaluation import Record, evaluate
from osrbench.utils.filesystem import atomic_directory
from tests.helpers.commands import run_cli
from tests.helpers.outputs import make_runs

OUTPUTS = {"known": [1, 1, 0, 0], "score": [3, 1, 2, 0]}
KILL_AT_RENAME = """
import os, pathlib, signal, sys
from osrbench.cli import main

rename, remaining = pathlib.Path.rename, [int(sys.argv.pop(1))]

def rename_or_die(path, target):
    if not remaining[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    remaining[0] -= 1
    return rename(path, target)

pathlib.Path.rename = rename_or_die
main()
"""
METHOD_SOURCE = """
from osrbench.methods.supervised import Supervised
from weights import WEIGHT_FUNCTION

class Mine(Supervised):
    def losses(self, batch):
        losses = super().losses(batch)
        return losses._replace(supervised=WEIGHT_FUNCTION() * losses.supervised)
"""


def run_until_rename(rename_count, *arguments):
    return subprocess.run([sys.executable, "-c", KILL_AT_RENAME, str(rename_count), *arguments]).returncode


@pytest.mark.parametrize(("directory_exists", "rename_count"), [(False, 1), (True, 1), (True, 2), (True, 3)])
def test_killed_eval_can_be_repeated(directory_exists, rename_count):
    np.savez("outputs.npz", **OUTPUTS)
    if directory_exists:
        Path("run").mkdir()
    arguments = ["eval", "--outputs", "outputs.npz", "--out", "run"]
    assert run_until_rename(rename_count, *arguments) == -signal.SIGKILL
    run_cli(*arguments)
    assert sorted(path.name for path in Path("run").iterdir()) == ["record.json", "seed-0"]
    assert not list(Path().rglob(".partial-*"))


def test_finished_eval_with_report_can_be_repeated():
    np.savez("outputs.npz", **OUTPUTS)
    arguments = ["eval", "--outputs", "outputs.npz", "--out", "run", "--report"]
    assert run_cli(*arguments).stdout == run_cli(*arguments).stdout


@pytest.mark.parametrize("directory_exists", [False, True])
def test_second_writer_of_directory_raises(directory_exists):
    if directory_exists:
        Path("run").mkdir()
    with pytest.raises(ValueError, match="holds something else"), atomic_directory(Path("run")) as temp_path:  # noqa: PT012
        (temp_path / "record.json").write_text("{}")
        evaluate(OUTPUTS, out="run")
    assert Record.load("run").value("auroc") == 0.75


def test_eval_with_other_outputs_does_not_replace_run():
    evaluate(OUTPUTS, out="run")
    with pytest.raises(ValueError, match="holds something else"):
        evaluate(OUTPUTS | {"score": [30, 10, 20, 0]}, out="run")


def test_killed_submit_leaves_no_temporary_files():
    arguments = ["submit", *make_runs("run", [0]), "--name", "Mine"]
    assert run_until_rename(0, *arguments) == -signal.SIGKILL
    run_cli(*arguments)
    assert not list(Path("leaderboards").rglob(".*"))


def test_run_is_not_returned_after_imported_code_changed():
    Path("mine.py").write_text(METHOD_SOURCE)
    command = [
        sys.executable,
        "-B",
        "-m",
        "osrbench",
        "eval",
        "--method",
        "mine:Mine",
        "--set",
        "steps=2",
        "--out",
        "run",
    ]
    results = []
    for weight in (1, 1, 0.5):
        Path("weights.py").write_text(f"def WEIGHT_FUNCTION():\n    return {weight}")
        results.append(subprocess.run(command, capture_output=True, text=True))
    assert [result.returncode for result in results] == [0, 0, 1]
    assert "before the code of its method or rules changed" in results[2].stderr


def test_sweep_worker_stops_when_its_parent_ends():
    arguments = ["eval", "--method", "supervised", "--set", "steps=1000000", "--out", "run"]
    worker = subprocess.run([sys.executable, "-m", "osrbench.sweep.worker_main", *arguments], input=b"", timeout=60)
    assert worker.returncode == -signal.SIGTERM


def test_concurrent_extractions_both_succeed():
    Path("source/data").mkdir(parents=True)
    for index in range(200):
        Path(f"source/data/{index}").write_text("content")
    archive = Path(shutil.make_archive("archive", "tar", "source", "data"))
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(lambda _: extract_archive(archive, Path(), "data"), range(2)))
    assert len(list(Path("data").iterdir())) == 200
