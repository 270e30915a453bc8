import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from osrbench.errors import ConfigError, TrainingError
from osrbench.evaluation import Record, evaluate
from osrbench.methods.supervised import Supervised
from osrbench.settings import Settings
from osrbench.tasks import OSSL
from osrbench.training import Callback, train
from osrbench.training.plan import TrainingPlan
from tests.helpers.commands import run_cli
from tests.helpers.training import make_plan, train_briefly


def test_eval_json_prints_only_record():
    options = "--seeds", "0,2", "--set", "steps=10", "--rules", "energy", "--json"
    record = json.loads(run_cli("eval", "--method", "supervised", *options).stdout)
    aurocs = {row["seed"]: row["value"] for row in record["results"] if row["metric"] == "auroc"}
    assert aurocs[None] == pytest.approx((aurocs[0] + aurocs[2]) / 2)
    assert (record["budget"], record["changed"]) == ("cpu-modified", {"steps": 10})


def test_record_deviation_is_sample_standard_deviation():
    record = train_briefly(seeds=[0, 1])
    values = [result.value for result in record.results if result.metric == "auroc" and result.seed is not None]
    assert record.result("auroc").deviation == pytest.approx(np.std(values, ddof=1))


def test_diverging_run_raises_and_leaves_no_directory():
    with pytest.raises(TrainingError, match="no longer finite"):
        train_briefly(settings={"learning_rate": 1e30}, out="run")
    assert not Path("run").exists()


def test_ensemble_equals_separately_trained_members():
    record = train_briefly("standard", seeds=[1], members=2, out="ensemble")
    train_briefly("standard", seeds=[2, 3], out="separate")
    paths = [f"separate/seed-{seed}/outputs.parquet" for seed in (2, 3)]
    assert evaluate(paths, protocol="osr-digits-hops", seed=1, rules=list(record.rules)).results == record.results
    assert (record.members, list(record.rules)[-2:]) == (2, ["disagreement", "max-logit"])
    assert Path("ensemble/seed-1/outputs-1.parquet").exists()


def test_eval_method_by_import_path():
    Path("my_method.py").write_text(
        "from osrbench.methods.supervised import Supervised\nclass Mine(Supervised): pass\n"
    )
    run_cli("eval", "--method", "my_method:Mine", "--set", "steps=12", "--out", "run")
    assert Record.load("run").results == train_briefly().results


def test_callback_is_notified_of_every_step():
    events = []

    class EventRecorder(Callback):
        def on_fit_start(self, trainer):
            events.append("start")

        def on_step_end(self, trainer, losses):
            events.append(trainer.global_step)

        def on_fit_end(self, trainer):
            events.append("end")

    train_briefly(settings={"steps": 3}, callbacks=[EventRecorder()])
    assert events == ["start", 1, 2, 3, "end"]


@dataclass(frozen=True)
class MomentumSettings(Settings):
    momentum: float = 0.5


class MethodWithMomentum(Supervised):
    defaults = MomentumSettings()


@pytest.mark.parametrize(
    ("key", "expected"), [("method.momentum", (0.25, 0.9, "cpu")), ("optimizer.momentum", (0.5, 0.25, "cpu-modified"))]
)
def test_scoped_key_changes_one_setting(digits_split, key, expected):
    plan = TrainingPlan.create(MethodWithMomentum, OSSL, "digits", None, {key: 0.25})
    settings = plan.get_provenance(digits_split, plan.build_method(digits_split, 0), torch.device("cpu")).settings
    assert (plan.method.settings.momentum, plan.recipe.momentum, plan.budget) == expected
    assert (settings["method.momentum"], settings["momentum"]) == expected[:2]
    assert plan.changed == {key: 0.25}


def test_ambiguous_bare_key_raises():
    with pytest.raises(ConfigError, match=r"write method\.momentum or optimizer\.momentum"):
        train(MethodWithMomentum, settings={"momentum": 0.25})


def test_setting_that_changes_batch_sizes_modifies_budget():
    assert make_plan("openmatch", ratio=50).budget == "cpu-modified"
    assert make_plan("openmatch", threshold=0.5).budget == "cpu"


def test_ggr_is_scored_by_default_rule_of_its_base(monkeypatch):
    monkeypatch.setattr("osrbench.methods.fixmatch.FixMatch.default_rule", "energy")
    assert train_briefly("ggr", settings={"base": "fixmatch"}).primary_rule == "energy"
