"""What every method must satisfy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from osrbench.data.sources.digits import Digits
from osrbench.evaluation import Record, evaluate
from osrbench.methods.spec import get_method_task
from osrbench.splits import get_protocol, make_split
from osrbench.splits.protocols import get_demo_protocol
from osrbench.tasks import GCD
from tests.helpers.commands import run_cli
from tests.helpers.training import METHOD_NAMES, read_run_matrix, read_run_outputs, train_briefly

pytestmark = pytest.mark.parametrize("method", METHOD_NAMES)


def test_seed_gives_same_outputs_alone_or_after_another(method):
    rng_state = torch.get_rng_state()
    train_briefly(method, seeds=[1], out="alone")
    train_briefly(method, seeds=[0, 1], out="both")
    assert np.array_equal(read_run_matrix("alone", seed=1), read_run_matrix("both", seed=1))
    if method != "probe":  # It draws nothing.
        assert Path("both/seed-0/outputs.parquet").read_bytes() != Path("both/seed-1/outputs.parquet").read_bytes()
    assert torch.equal(rng_state, torch.get_rng_state())


def test_test_images_and_hidden_labels_do_not_reach_training(method, monkeypatch):
    split = make_split("digits", get_method_task(method).name)
    original = train_briefly(method, split=split, out="original")
    load_pixels = Digits.load_pixels

    def darken_test_images(source, sample_ids):
        return load_pixels(source, sample_ids) // (3 if sample_ids[0].startswith("test") else 1)

    monkeypatch.setattr(Digits, "load_pixels", darken_test_images)
    is_hidden = split.samples["subset"].isin(["unlabelled", "test"])
    relabelled_samples = split.samples.assign(class_id=(split.samples["class_id"] + is_hidden) % 10)
    perturbed = train_briefly(method, split=replace(split, samples=relabelled_samples), out="perturbed")
    original_rows, perturbed_rows = (
        read_run_outputs(run).query("subset != 'test'") for run in ("original", "perturbed")
    )
    assert original_rows.equals(perturbed_rows)
    assert original.thresholds == perturbed.thresholds
    assert not np.array_equal(read_run_matrix("original"), read_run_matrix("perturbed"))


def test_default_command_learns_digits(method):
    result = run_cli("eval", "--method", method)
    (run_path,) = Path("runs").iterdir()
    record = Record.load(run_path)
    task = get_method_task(method)
    assert (record.method, record.protocol, record.budget) == (method, get_demo_protocol(task).name, "cpu")
    assert record.value("closed_set_accuracy") > 0.8
    if task.evaluates_clusters:
        assert record.value("accuracy_new", subset="unlabelled") > (0.75 if task is GCD else 0.8)
    else:
        assert record.value("auroc") > (0.55 if method == "mixmatch" else 0.7)  # MixMatch labels every outlier.
    for metric in ("closed_set_accuracy", "auroc", "aupr", task.primary_metric):
        assert f"{100 * record.value(metric):.2f}" in result.stdout
    assert f"--protocol {get_protocol(record.protocol).demonstrates} --budget paper" in result.stdout
    assert record.device in result.stderr


def test_outputs_file_reproduces_results(method):
    record = train_briefly(method, out="run")
    reproduced = evaluate("run/seed-0/outputs.parquet", protocol=record.protocol, rules=record.results[0].rule)
    assert reproduced.results == record.results
