from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from osrbench.evaluation import Outputs
from osrbench.training import Callback
from osrbench.training.collapse import find_collapse
from tests.helpers.commands import run_cli
from tests.helpers.training import train_briefly


class LossRecorder(Callback):
    def __init__(self):
        self.losses = []
        self.rows = []

    def on_step_end(self, trainer, losses):
        self.losses.append(sum(losses).item())

    def on_metrics(self, trainer, metrics):
        self.rows.append(metrics)


def test_metrics_file_averages_each_interval():
    recorder = LossRecorder()
    train_briefly("fixmatch", {"steps": 200}, out="run", callbacks=[recorder])
    table = pd.read_csv("run/seed-0/metrics.csv")
    assert table["step"].tolist() == [row["step"] for row in recorder.rows] == list(range(2, 201, 2))
    np.testing.assert_allclose(table["loss"], np.reshape(recorder.losses, (100, 2)).mean(1), rtol=1e-4)
    np.testing.assert_allclose(table["learning_rate"], 0.03 * np.cos(7 / 16 * np.pi * (table["step"] - 1) / 200), 1e-4)
    assert table["mask_rate"].between(0, 1).all()


def test_metrics_file_has_validation_accuracy():
    train_briefly("standard", {"steps": 200}, out="run")
    assert pd.read_csv("run/seed-0/metrics.csv")["val_accuracy"].iloc[-1] > 0.8


def test_tensorboard_gets_same_curves():
    run_cli("eval", "--method", "standard", "--set", "steps=20", "--tensorboard", "--out", "run")
    events = EventAccumulator("run/tensorboard/seed-0").Reload().Scalars("loss")
    np.testing.assert_allclose([event.value for event in events], pd.read_csv("run/seed-0/metrics.csv")["loss"], 1e-4)


def test_report_plots_curves():
    run_cli("eval", "--method", "standard", "--set", "steps=20", "--report", "--out", "run")
    assert any("training" in path.name for path in Path("run/report").rglob("*"))


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "expected"),
    [
        ([0, 1, 2], [0, 1, 2], None),
        ([1, 1, 1], [0, 1, 2], "its accuracy on its own labelled images is 33%, no better than a constant guess"),
        ([0, 1, 2], [2, 2, 2], "100% of the unlabelled images are in one class"),
    ],
)
def test_find_collapse_describes_sign(labelled, unlabelled, expected):
    columns = {"subset": ["labelled"] * 3 + ["unlabelled"] * 3, "logits": 5 * np.eye(3)[labelled + unlabelled]}
    assert find_collapse(Outputs.from_columns(columns), np.arange(3)) == expected


def test_collapsed_run_says_so():
    result = run_cli("eval", "--method", "standard", "--set", "steps=40", "--set", "learning_rate=1e-9", "--out", "run")
    assert "Seed 0 has collapsed" in result.stdout
