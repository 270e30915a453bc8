"""Stopping a run in any way loses nothing, and resuming it changes nothing."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from osrbench.errors import TrainingError
from osrbench.methods.supervised import Supervised
from osrbench.training.checkpoint import load_checkpoint
from osrbench.training.trainer import Trainer
from tests.helpers.files import read_tree, truncate_file
from tests.helpers.training import read_run_outputs, train_briefly

CHECKPOINT_EVERY_STEP = {"checkpoint_seconds": 0}
CHECKPOINT_PATH = Path("run/checkpoints/seed-0.pt")


def get_saved_step(path=CHECKPOINT_PATH):
    return load_checkpoint(path)["done"]


def start_training_process(method, settings):
    """Start `eval --out run`, and wait until it has written a checkpoint."""
    set_options = [f"--set={key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "osrbench", "eval", "--method", method, "--out", "run", *set_options]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
    while not CHECKPOINT_PATH.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


@pytest.fixture
def inject_after_step(monkeypatch):
    """Returns a function that makes the trainer call `action` after the step with this index, counted from now."""

    def inject(call_index, action):
        train_step = Trainer.train_step
        call_indices = itertools.count()

        def train_step_with_action(trainer, step):
            losses = train_step(trainer, step)
            if next(call_indices) == call_index:
                action(trainer)
            return losses

        monkeypatch.setattr(Trainer, "train_step", train_step_with_action)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    yield inject
    signal.signal(signal.SIGINT, previous_handler)


def send_interrupt(_trainer):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("ggr", {"base": "dac", "mode": "csr", "queue_batches": 4}), ("nscl", {}), ("hierarchy-adversarial", {})],
)
def test_killed_run_resumes_bit_for_bit(method, settings):
    settings = {"steps": 150, **settings}
    with start_training_process(method, settings | CHECKPOINT_EVERY_STEP) as process:
        time.sleep(random.Random(method).uniform(0, 0.25))
        process.kill()
    assert 0 < get_saved_step() < 150
    resumed = train_briefly(method, settings, out="run")
    assert resumed.results == train_briefly(method, settings, out="uninterrupted").results
    assert read_run_outputs("run").equals(read_run_outputs("uninterrupted"))
    assert not list(Path("run").rglob(".partial-*"))


def test_sigterm_saves_checkpoint_and_prints_resume_hint():
    with start_training_process("supervised", {"steps": 10**6, "checkpoint_seconds": 0.5}) as process:
        time.sleep(0.1)
        earlier_step = get_saved_step()
        process.terminate()
        assert "To resume, repeat this with --out run" in process.stderr.read()
    assert process.returncode == -signal.SIGTERM
    assert get_saved_step() > earlier_step


@pytest.mark.parametrize(
    ("method", "settings"),
    [("openmatch", {}), ("iomatch", {"align": True}), ("ggr", {"mode": "osr", "basis": "released"})],
)
def test_interrupt_in_later_seed_and_member_loses_no_step(inject_after_step, method, settings):
    run_training = partial(train_briefly, method, settings, seeds=[0, 1], members=2)
    uninterrupted = run_training(out="uninterrupted")
    inject_after_step(3 * 12 + 6, send_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_training(out="run")
    assert get_saved_step(Path("run/checkpoints/seed-3.pt")) == 7
    inject_after_step(5, lambda _: pytest.fail("A step was repeated."))
    assert run_training(out="run").results == uninterrupted.results
    assert read_tree("run/seed-1") == read_tree("uninterrupted/seed-1")


def test_finished_run_is_returned_without_training(inject_after_step):
    record = train_briefly(out="run")
    files = read_tree("run")
    inject_after_step(0, lambda _: pytest.fail("The run was trained again."))
    assert train_briefly(settings=CHECKPOINT_EVERY_STEP, out="run") == record
    assert read_tree("run") == files


@pytest.mark.parametrize(
    ("options", "message"), [({"settings": {"steps": 13}}, "steps is 12, not 13"), ({"seeds": [1]}, "seeds is")]
)
def test_finished_run_with_other_settings_raises(options, message):
    train_briefly(out="run")
    files = read_tree("run")
    with pytest.raises(ValueError, match=message):
        train_briefly(out="run", **options)
    assert read_tree("run") == files


def test_directory_with_other_content_raises():
    Path("run").mkdir()
    Path("run/record.json").write_text("{}")
    with pytest.raises(ValueError, match="already holds something else"):
        train_briefly(out="run")


def test_locked_directory_raises():
    with FileLock("run/.lock"), pytest.raises(ValueError, match="Another run is using run"):
        train_briefly(out="run")


@pytest.mark.parametrize("message", ["no longer finite", "too little memory", "No space left"])
def test_training_failure_keeps_last_checkpoint(inject_after_step, monkeypatch, message):
    def raise_disk_full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as disk_patch:
        failures = {
            "no longer finite": lambda trainer: next(trainer.method.parameters()).data.fill_(torch.nan),
            "too little memory": lambda _: torch.empty(1 << 60, dtype=torch.uint8),
            "No space left": lambda _: disk_patch.setattr(os, "fsync", raise_disk_full),
        }
        inject_after_step(5, failures[message])
        with pytest.raises(TrainingError, match=message):
            train_briefly(settings=CHECKPOINT_EVERY_STEP, out="run")
    assert get_saved_step() == 5
    assert train_briefly(out="run").results == train_briefly().results


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: truncate_file(path, -100),
        lambda path: torch.save({"format_version": 1, "method": Supervised}, path),
    ],
    ids=["truncated", "pickled class"],
)
def test_corrupt_checkpoint_raises_and_is_kept(inject_after_step, corrupt):
    inject_after_step(3, send_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_briefly(out="run")
    corrupt(CHECKPOINT_PATH)
    with pytest.raises(ValueError, match=r"seed-0.pt is corrupt"):
        train_briefly(out="run")
    assert CHECKPOINT_PATH.exists()
