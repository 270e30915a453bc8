from dataclasses import fields
from pathlib import Path

import pytest

from osrbench import leaderboard
from osrbench.errors import ConfigError
from osrbench.evaluation import Record
from osrbench.evaluation.record import Provenance
from osrbench.inference import evaluate_model
from osrbench.tuning import rescore
from tests.helpers.commands import run_cli
from tests.helpers.outputs import make_runs
from tests.helpers.training import TEST_RESNET, train_briefly


@pytest.mark.parametrize(("method", "members"), [("iomatch", 1), ("standard", 2), ("k-means", 1)])
def test_rescore_equals_training_with_the_rules(method, members):
    options = {"seeds": [0, 1], "members": members}
    record = train_briefly(method, out="run", **options)
    rescored = rescore(record, "knn,energy", out="rescored")
    expected = train_briefly(method, rules=[*record.rules, "knn", "energy"], **options)
    assert rescored.means() == expected.means()
    assert rescored.thresholds == expected.thresholds
    assert Record.load("rescored") == rescored


def test_rescore_keeps_provenance_and_original_run():
    record = train_briefly(out="run")
    run_cli("rescore", "run", "--rules", "knn", "--out", "rescored")
    rescored = Record.load("rescored")
    assert all(getattr(rescored, field.name) == getattr(record, field.name) for field in fields(Provenance))
    assert (rescored.primary_rule, list(rescored.rules)) == ("msp", ["msp", "knn"])
    assert Record.load("run") == record


def test_rescored_run_can_be_rescored_and_submitted():
    rescored = rescore(rescore(train_briefly(out="run"), "knn", out="first"), "energy", out="second")
    leaderboard.submit(rescored, "Three rules")
    assert {row["rule"] for row in leaderboard.load(rescored.protocol, "leaderboards").rows} == {"msp", "knn", "energy"}


def test_rescore_twice_changes_nothing():
    train_briefly(out="run")
    assert rescore("run", "knn", out="rescored") == rescore(Path("run"), "knn", out="rescored")


def test_rescore_does_not_import_the_runs_own_rule():
    Path("my_rescored_rule.py").write_text("def first_logit(logits):\n    return logits[:, 0]\n")
    record = train_briefly(rules="my_rescored_rule:first_logit", out="run")
    path = Path("run/record.json")
    path.write_text(path.read_text().replace("my_rescored_rule", "absent_module"))
    assert rescore("run", "knn").value("auroc") == record.value("auroc")


def test_rescore_model_run_equals_evaluating_with_the_rule(offline_backbones):
    options = {"protocol": "osr-digits-hops", "image_size": 32}
    evaluate_model(TEST_RESNET, rules="msp", out="run", **options)
    assert (
        rescore("run", "knn", out="rescored").means() == evaluate_model(TEST_RESNET, rules="msp,knn", **options).means()
    )


def test_rescore_outputs_run_raises():
    with pytest.raises(ConfigError, match="repeat that eval"):
        rescore(make_runs("run", [0])[0], "energy")
