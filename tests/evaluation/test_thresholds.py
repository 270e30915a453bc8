import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score

from osrbench import scores
from osrbench.evaluation import OpenSetDetector, evaluate
from osrbench.evaluation.cross_fitting import assign_folds
from osrbench.evaluation.thresholds import ThresholdPolicy
from osrbench.metrics.otsu import compute_otsu_threshold
from osrbench.splits import make_split
from tests.helpers.golden import load_golden
from tests.helpers.outputs import (
    concatenate_subsets,
    drop_keys,
    get_logits,
    get_metric_names,
    make_model_outputs,
    make_synthetic_outputs,
)

SPLIT = make_split("digits", "osr")
TEST, VAL, FIT = (make_model_outputs(SPLIT, subset) for subset in ("test", "val", "labelled"))
IS_KNOWN = SPLIT.subset("test")["class_id"].isin(SPLIT.class_ids("known")).to_numpy()
TEST_AND_VAL = concatenate_subsets(test=TEST, val=VAL)
FEATURES_FIT = drop_keys(FIT, "logits", "weight", "bias")
OTSU = ThresholdPolicy("otsu")


def test_otsu_policy_fits_msp_on_probabilities():
    probabilities = np.array(load_golden("ossl_scores")["otsu"]["values"]).clip(0.01, 0.99)
    threshold = OTSU.fit(np.log(probabilities / (1 - probabilities)), scores.create("msp"))
    assert 1 / (1 + np.exp(-threshold)) == pytest.approx(compute_otsu_threshold(probabilities))


def test_otsu_policy_is_finite_for_saturated_probabilities():
    assert 50 <= OTSU.fit(np.array([50.0, 60.0]), scores.create("msp")) <= 60


def test_ossl_threshold_is_fitted_on_unlabelled_subset(digits_split):
    table = make_synthetic_outputs(digits_split, ("test", "unlabelled"))
    is_test, logits = table["subset"] == "test", get_logits(table)
    confidences = softmax(logits, axis=1).max(1)
    threshold = compute_otsu_threshold(confidences[~is_test])
    decisions = np.where(confidences < threshold, 6, logits.argmax(1))
    record = evaluate(table, split=digits_split, rules="msp")
    assert record.threshold_rule == "otsu-unlabelled"
    assert record.thresholds == {"0": {"msp": pytest.approx(threshold)}}
    expected = balanced_accuracy_score(table["true_class"].clip(upper=6)[is_test], decisions[is_test])
    assert record.value("balanced_accuracy") == pytest.approx(expected)


def test_test_outputs_alone_give_no_balanced_accuracy(digits_split):
    record = evaluate(make_synthetic_outputs(digits_split), split=digits_split)
    assert "balanced_accuracy" not in get_metric_names(record)
    assert "No balanced_accuracy" in record.notes[0]


def test_no_threshold_is_fitted_on_all_novel_unlabelled_subset():
    split = make_split("digits", "ncd")
    assert evaluate(make_synthetic_outputs(split, ("test", "unlabelled")), split=split).threshold_rule == "none"


def test_val_threshold_accepts_95_percent_in_usual_units():
    confidences = softmax(TEST_AND_VAL["logits"], axis=1).max(1)
    is_val = TEST_AND_VAL["subset"] == "val"
    outputs = TEST_AND_VAL | {"score:doubt": 1 - confidences}
    record = evaluate(outputs, split=SPLIT, rules="msp,doubt", higher_is="unknown")
    threshold = np.sort(confidences[is_val])[(is_val.sum() + 1) // 20 - 1]
    assert record.threshold_rule == "accept-95-val"
    assert record.thresholds["0"] == pytest.approx({"msp": threshold, "doubt": 1 - threshold})
    expected_rejection = (confidences[~is_val][~IS_KNOWN] < threshold).mean()
    for rule in record.rules:
        assert record.value("unknown_rejected", rule) == pytest.approx(expected_rejection)


def test_fixed_threshold_reproduces_fitted_one():
    fitted = evaluate(TEST_AND_VAL, split=SPLIT, rules="msp")
    fixed = evaluate(TEST_AND_VAL, split=SPLIT, rules="msp", threshold=fitted.thresholds["0"]["msp"])
    assert fixed.value("balanced_accuracy") == fitted.value("balanced_accuracy")


def test_features_are_cross_fitted():
    record = evaluate(drop_keys(TEST, "logits"), fit_outputs=FEATURES_FIT, split=SPLIT, rules="knn")
    assert record.threshold_rule == "accept-95-cross-fitted"
    assert record.value("known_accepted") == pytest.approx(0.95, abs=0.03)


def test_cross_fitted_threshold_is_independent_of_test_outputs():
    options = {"fit_outputs": FEATURES_FIT, "split": SPLIT, "rules": "knn,mahalanobis"}
    tests = [drop_keys(make_model_outputs(SPLIT, "test", seed=seed), "logits") for seed in (0, 1)]
    first, second = (evaluate(test, **options).thresholds["0"] for test in tests)
    assert first == second != {}


@pytest.mark.parametrize("threshold", [None, "accept-90"])
def test_training_logits_give_no_threshold(threshold):
    record = evaluate(TEST, fit_outputs=FIT, split=SPLIT, rules="msp", threshold=threshold)
    assert (record.threshold_rule, record.thresholds) == ("none", {"0": {}})
    assert any("own training samples" in note for note in record.notes)


def test_labelled_threshold_on_request_is_quantile_of_training_scores():
    record = evaluate(TEST, fit_outputs=FIT, split=SPLIT, rules="max-logit", threshold="accept-95-labelled")
    maxima = np.sort(FIT["logits"].max(1))
    assert record.thresholds["0"]["max-logit"] == maxima[(len(maxima) + 1) // 20 - 1]


@pytest.mark.parametrize(("val_size", "has_threshold"), [(18, False), (19, True)])
def test_threshold_needs_enough_samples_for_its_rate(val_size, has_threshold):
    subsets = ["val"] * val_size + ["test"] * 2
    record = evaluate({"subset": subsets, "known": [1] * (val_size + 1) + [0], "score": np.arange(val_size + 2)})
    assert bool(record.thresholds["0"]) == has_threshold
    assert any("at least 19 val samples" in note for note in record.notes) != has_threshold


@pytest.mark.parametrize("rule", ["knn", "mahalanobis"])
def test_cross_fitted_threshold_accepts_95_percent_of_long_tailed_classes(rule):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(30), np.maximum(4, 200 // np.arange(1, 31)))
    test_labels = np.repeat(np.arange(30), 40)
    rates = []
    for _ in range(10):
        centers = 3 * rng.normal(size=(30, 8))
        detector = OpenSetDetector(rule).fit(
            features=centers[labels] + rng.normal(size=(len(labels), 8)), labels=labels
        )
        rates.append(detector.predict(features=centers[test_labels] + rng.normal(size=(1200, 8))).is_known.mean())
    assert 0.945 <= np.mean(rates) <= 0.98


def test_assign_folds_keeps_groups_together():
    classes, groups = np.repeat([0, 1], 20), np.repeat(np.arange(10), 4)
    folds = assign_folds(classes, groups, 5)
    assert (folds.reshape(10, 4) == folds[::4, None]).all()
    assert sorted(folds[:20:4]) == sorted(folds[20::4]) == [0, 1, 2, 3, 4]
