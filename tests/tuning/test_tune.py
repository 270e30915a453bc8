import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from osrbench.errors import ConfigError
from osrbench.evaluation import Record
from osrbench.splits import make_split
from osrbench.training.trainer import Trainer
from osrbench.tuning import tune
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.outputs import concatenate_subsets, make_model_outputs

K_VALUES = (1, 20, 400)


@pytest.fixture
def split():
    split = make_split("digits", "osr", validation=True)
    split.save("split")
    return split


@pytest.fixture
def subsets(split):
    subsets = {subset: make_model_outputs(split, subset) for subset in ("labelled", "val", "test")}
    np.savez("outputs.npz", **concatenate_subsets(**subsets))
    return subsets


def tune_knn(outputs, out):
    return tune({"k": K_VALUES}, split="split", out=out, outputs=outputs, rules="knn")


def test_tune_rule_gives_validation_auroc_of_each_setting(split, subsets):
    is_known = split.subset("val")["class_id"].isin(split.class_ids("known"))
    search = NearestNeighbors().fit(normalize(subsets["labelled"]["features"]))
    distances, _ = search.kneighbors(normalize(subsets["val"]["features"]), max(K_VALUES))
    expected = {k: roc_auc_score(is_known, -distances[:, k - 1]) for k in K_VALUES}
    result = tune_knn("outputs.npz", "search")
    assert {trial.settings["k"]: trial.value for trial in result.trials} == pytest.approx(expected)
    assert result.best.settings == {"k": max(expected, key=expected.get)}


def test_tune_ignores_test_rows(subsets):
    expected = tune_knn("outputs.npz", "first").trials
    subsets["test"]["features"] = np.random.default_rng(0).random(subsets["test"]["features"].shape)
    assert tune_knn(concatenate_subsets(**subsets), "second").trials == expected
    del subsets["test"]
    assert tune_knn(concatenate_subsets(**subsets), "third").trials == expected


def test_tune_minimizes_error_rates(subsets):
    result = tune({"k": K_VALUES}, split="split", out="search", outputs="outputs.npz", rules="knn", metric="fpr95")
    assert result.best.value == min(trial.value for trial in result.trials) < result.trials[-1].value


@pytest.mark.parametrize("options", ["--grid knn.k=1,20", "--grid knn:k=1,20", "--rules KNN --grid k=1,20,"])
def test_tune_command_prints_a_command_that_runs(subsets, options):
    output = run_cli("tune", "--outputs", "outputs.npz", "--split", "split", "--out", "search", *options.split()).stdout
    best_rule = json.loads(Path("search/tuning.json").read_text())["best"]["rule"]
    run_cli(*shlex.split(output.rpartition(": osrbench ")[2]), "--out", "run")
    record = Record.load("run")
    assert (record.primary_rule, record.evaluated_on) == (best_rule, "test")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid k=1,2", "name it with --rules (knn, nnguide)"),
        ("--rules knn --grid depth=1,2", "depth"),
        ("--rules knn --grid k=0,2", "k must be"),
        ("--rules knn --grid k=", "a list of values"),
        ("--rules knn --grid k=1 --grid k=2", "two --grid options"),
        ("--rules knn --grid k=1 --out split", "split"),
    ],
)
def test_tune_command_invalid_grid_fails(subsets, options, message):
    assert message in run_cli_expecting_error("tune", "--outputs", "outputs.npz", "--split", "split", *options.split())


def test_tune_without_validation_unknowns_raises():
    with pytest.raises(ConfigError, match="built with `validation`"):
        tune({"steps": [2]}, split=make_split("digits", "osr"), out="search", method="standard")


def test_tune_method_trains_each_setting_once(split, monkeypatch):
    fitted_rates = []
    fit = Trainer.fit

    def record_fit(trainer, callbacks):
        fitted_rates.append(trainer.recipe.learning_rate)
        fit(trainer, callbacks)

    monkeypatch.setattr(Trainer, "fit", record_fit)
    arguments = {"split": "split", "out": "search", "method": "standard", "options": {"settings": {"steps": 8}}}
    first = tune({"learning_rate": [0.01, 0.1], "knn.k": [1, 5]}, **arguments)
    second = tune({"learning_rate": [0.1, 0.2]}, **arguments)
    assert fitted_rates == [0.01, 0.1, 0.2]
    assert (len(first.trials), len(second.trials)) == (4, 2)
    assert f"--set steps=8 --set learning_rate={second.best.settings['learning_rate']}" in second.command


def test_tune_method_reports_divergent_trial(split):
    options = {"settings": {"steps": 8}}
    result = tune({"learning_rate": [1e30, 0.1]}, split="split", out="search", method="standard", options=options)
    assert [trial.value is None for trial in result.trials] == [False, True]
    assert "no longer finite" in result.trials[1].failure
