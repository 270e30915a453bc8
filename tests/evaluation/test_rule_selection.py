import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from osrbench import scores
from osrbench.evaluation import Record, evaluate
from osrbench.splits import make_split
from tests.helpers.commands import run_cli
from tests.helpers.outputs import make_model_outputs

SPLIT = make_split("digits", "osr")
TEST, FIT = (make_model_outputs(SPLIT, subset) for subset in ("test", "labelled"))
IS_KNOWN = SPLIT.subset("test")["class_id"].isin(SPLIT.class_ids("known"))
DISTANCE_TABLE = {"known": [1, 1, 0, 0], "score:distance": [1, 3, 2, 4]}
CUSTOM_RULES_SOURCE = """
from dataclasses import dataclass
import numpy as np
from osrbench.scores import Rule

def Margin(logits):
    return np.diff(np.sort(logits)[:, -2:])[:, 0]

@dataclass(frozen=True)
class FromMean(Rule):
    order: int = 2
    needs = learns_from = ("features",)

    def learn(self, bank):
        return {"mean": bank.mean}

    def compute(self, features, mean):
        return -np.linalg.norm(features - mean, self.order, axis=1)
"""
MARGINS = np.diff(np.sort(TEST["logits"]))[:, -1]


@pytest.fixture
def rule_plugin(monkeypatch):
    """A module in the working directory, and an installed distribution that registers one of its rules."""
    Path("my_rules.py").write_text(CUSTOM_RULES_SOURCE)
    metadata_directory = Path("site/mine-1.dist-info")
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text("[osrbench.rules]\nmargin = my_rules:Margin\n")
    monkeypatch.syspath_prepend(Path("site").absolute())


@pytest.mark.parametrize(
    ("spec", "expected_scores"),
    [
        ("my_rules:Margin", MARGINS),
        ("margin", MARGINS),
        ("my_rules:FromMean:order=1", -np.abs(TEST["features"] - FIT["features"].mean(0)).sum(1)),
    ],
)
def test_eval_runs_custom_rule(rule_plugin, spec, expected_scores):
    SPLIT.save("split")
    np.savez("test.npz", **TEST)
    np.savez("fit.npz", **FIT)
    run_cli(
        "eval", "--outputs", "test.npz", "--fit-outputs", "fit.npz", "--split", "split", "--rules", spec, "--out", "run"
    )
    assert Record.load("run").value("auroc", spec) == pytest.approx(roc_auc_score(IS_KNOWN, expected_scores))


def test_list_rules_includes_plugin(rule_plugin):
    assert re.search("^margin ", run_cli("list", "rules").stdout, re.MULTILINE)


def test_evaluate_names_rule_objects_and_functions():
    record = evaluate(TEST, split=SPLIT, rules=[scores.create("energy", temperature=2), lambda logits: logits[:, 0]])
    assert list(record.rules) == ["energy:temperature=2.0", "<lambda>"]


def test_evaluate_rule_returning_matrix_raises():
    with pytest.raises(ValueError, match="one number for each sample"):
        evaluate(TEST, split=SPLIT, rules={"identity": lambda logits: logits})


def test_evaluate_notes_reversed_score_without_flipping_it():
    record = evaluate(DISTANCE_TABLE)
    assert record.value("auroc", "distance") == 0.25
    assert any("below one half" in note for note in record.notes)


def test_evaluate_flips_score_when_higher_is_unknown():
    assert evaluate(DISTANCE_TABLE, higher_is="unknown").value("auroc") == 0.75
