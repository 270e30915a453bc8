import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from osrbench import scores
from osrbench.evaluation import evaluate
from osrbench.splits import make_split
from tests.helpers.outputs import make_model_outputs

SPLIT = make_split("digits", "osr")
KNOWN_IDS = SPLIT.class_ids("known")
TEST_CLASSES = SPLIT.subset("test")["class_id"]
IS_KNOWN = TEST_CLASSES.isin(KNOWN_IDS).to_numpy()
TEST_OUTPUTS = [make_model_outputs(SPLIT, "test", seed) for seed in range(3)]
FIT_OUTPUTS = [make_model_outputs(SPLIT, "labelled", seed) for seed in range(3)]
PROBABILITIES = softmax([outputs["logits"] for outputs in TEST_OUTPUTS], axis=2)
SCORE_TABLE = pd.DataFrame({"id": list("abcd"), "known": [1, 1, 0, 0], "score": [4, 0, 1, 2]})


@pytest.fixture(scope="module")
def record():
    reversed_member = {key: values[::-1] for key, values in TEST_OUTPUTS[2].items()}
    return evaluate([*TEST_OUTPUTS[:2], reversed_member], fit_outputs=FIT_OUTPUTS, split=SPLIT)


def test_ensemble_averages_member_distance_scores(record):
    member_scores = [
        scores.create("knn", k=record.rules["knn"]["settings"]["k"])
        .fit(features=fit["features"])
        .score(features=test["features"])
        for test, fit in zip(TEST_OUTPUTS, FIT_OUTPUTS, strict=True)
    ]
    assert record.value("auroc", "knn") == pytest.approx(roc_auc_score(IS_KNOWN, np.mean(member_scores, 0)))


@pytest.mark.parametrize(
    ("rule", "expected_scores"),
    [
        ("ensemble", PROBABILITIES.mean(0).max(1)),
        ("msp", PROBABILITIES.max(2).mean(0)),
        ("member-max:of=softmax:statistic=std", -PROBABILITIES.max(2).std(0)),
    ],
)
def test_ensemble_rule_matches_formula(record, rule, expected_scores):
    assert record.value("auroc", rule) == pytest.approx(roc_auc_score(IS_KNOWN, expected_scores))


def test_ensemble_classifies_by_mean_softmax(record):
    is_correct = KNOWN_IDS[PROBABILITIES.mean(0).argmax(1)] == TEST_CLASSES
    assert record.value("closed_set_accuracy") == pytest.approx(is_correct[IS_KNOWN].mean())


def test_ensemble_runs_every_rule(record):
    assert (record.members, record.left_out, len(record.rules)) == (3, {}, 28 + 15)


def test_ensemble_without_split_joins_members_by_id():
    assert evaluate([SCORE_TABLE, SCORE_TABLE.assign(score=[0, 5, 0, 0])[::-1]]).value("auroc") == 1


@pytest.mark.parametrize(
    "member", [SCORE_TABLE[1:], SCORE_TABLE.assign(id=list("abce")), SCORE_TABLE.assign(known=[1, 0, 1, 0])]
)
def test_ensemble_member_with_other_samples_raises(member):
    with pytest.raises(ValueError, match="other test samples"):
        evaluate([SCORE_TABLE, member])
