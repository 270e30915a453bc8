import numpy as np
import pytest

from osrbench.evaluation import Outputs, compare, evaluate
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.outputs import ModelOutputs
from osrbench.evaluation.plan import EvaluationPlan
from osrbench.evaluation.record import Provenance
from osrbench.evaluation.seed_result import aggregate_results, evaluate_seed
from osrbench.report import report
from osrbench.splits import make_split
from tests.helpers.outputs import make_model_outputs
from tests.helpers.training import train_briefly

SPLIT = make_split("digits", "osr")
TEST, FIT = (make_model_outputs(SPLIT, subset) for subset in ("test", "labelled"))


@pytest.mark.parametrize(
    ("rules", "expected"), [((), "msp"), ("all", "msp"), ("energy,all", "energy"), ("vim,knn", "vim")]
)
def test_primary_rule_follows_from_request(rules, expected):
    assert evaluate(TEST, fit_outputs=FIT, split=SPLIT, rules=rules, bootstrap=0).primary_rule == expected


def test_trained_method_keeps_its_rule_as_primary_among_all():
    assert train_briefly("standard", rules="all").primary_rule == "max-logit"


def test_compare_uses_each_primary_rule():
    for name in ("knn", "energy"):
        evaluate(TEST, fit_outputs=FIT, split=SPLIT, rules=[name, "all"], bootstrap=0, out=name)
    assert compare("knn", "energy").rules == ("knn", "energy")


def test_report_headline_is_primary_rule_even_if_worse():
    evaluate({"known": [1, 1, 0, 0], "score:poor": [0, 2, 1, 3], "score:good": [2, 3, 0, 1]}, out="run")
    assert "With <strong>poor</strong>" in report("run").read_text(encoding="utf-8")


def test_rule_that_fails_on_one_seed_is_left_out():
    plan = EvaluationPlan.create(EvaluationConfig(rules="all", bootstrap=0), None, SPLIT, [0, 1])
    zero_features = TEST["features"] * (np.arange(500) > 0)[:, None]
    tables = [Outputs.from_columns(TEST | {"features": features}) for features in (zero_features, TEST["features"])]
    results = [evaluate_seed(plan, seed, [ModelOutputs(table)]) for seed, table in enumerate(tables)]
    record = aggregate_results(plan, results, Provenance(), 0)
    assert "is zero" in record.left_out["postmax"]
    assert "postmax" not in {*record.rules, *(result.rule for result in record.results)}
