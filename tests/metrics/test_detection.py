import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from osrbench import metrics
from tests.helpers.golden import load_golden

SCORE_STRATEGY = st.integers(-4, 4).map(float) | st.floats(-1e30, 1e30)
KNOWN_STRATEGY = st.lists(st.tuples(SCORE_STRATEGY, st.booleans()), min_size=1, max_size=45)
UNKNOWN_STRATEGY = st.lists(SCORE_STRATEGY, min_size=1, max_size=30).map(np.array)
GOLDEN_CASES = load_golden("osr_metrics")["cases"]


def compute_oscr_from_pairs(known, unknown, is_correct):
    wins = (np.sign(known[:, None] - unknown) + 1) / 2
    return (wins * is_correct[:, None]).mean()


@given(KNOWN_STRATEGY, UNKNOWN_STRATEGY)
def test_detection_matches_scikit_learn_and_pair_counts(known_samples, unknown):
    known, is_correct = map(np.array, zip(*known_samples, strict=True))
    all_scores = np.append(known, unknown)
    is_known = np.arange(len(all_scores)) < len(known)
    fpr, tpr, _ = roc_curve(is_known, all_scores, drop_intermediate=False)
    reversed_fpr, reversed_tpr, _ = roc_curve(~is_known, -all_scores, drop_intermediate=False)
    thresholds = np.append(all_scores, np.inf)[:, None]
    unknown_accepted = (unknown >= thresholds).mean(1)
    correct_accepted = ((known >= thresholds) & is_correct).mean(1)
    expected = {
        "auroc": roc_auc_score(is_known, all_scores),
        "aupr": average_precision_score(~is_known, -all_scores),
        "aupr_in": average_precision_score(is_known, all_scores),
        "fpr95": fpr[np.argmax(tpr >= 0.95)],
        "fpr95_unknown_positive": reversed_fpr[np.argmax(reversed_tpr >= 0.95)],
        "oscr": compute_oscr_from_pairs(known, unknown, is_correct),
        "closed_set_accuracy": is_correct.mean(),
    }
    for percent in (1, 5, 10):
        expected[f"ccr_at_fpr{percent}"] = correct_accepted[unknown_accepted <= percent / 100].max()
    assert metrics.detection(known, unknown, is_correct) == pytest.approx(expected)


@given(KNOWN_STRATEGY, UNKNOWN_STRATEGY)
def test_curves_match_scikit_learn_and_pair_counts(known_samples, unknown):
    known, is_correct = map(np.array, zip(*known_samples, strict=True))
    all_scores = np.append(known, unknown)
    is_known = np.arange(len(all_scores)) < len(known)
    curves = metrics.curves(known, unknown, is_correct)
    fpr, tpr, _ = roc_curve(is_known, all_scores, drop_intermediate=False)
    np.testing.assert_allclose(curves["unknown_accepted"][::-1], fpr, atol=1e-12)
    np.testing.assert_allclose(curves["known_accepted"][::-1], tpr, atol=1e-12)
    area = -np.trapezoid(curves["correct_accepted"], curves["unknown_accepted"])
    assert area == pytest.approx(compute_oscr_from_pairs(known, unknown, is_correct), abs=1e-12)
    assert curves["precision"][:0:-1] == pytest.approx(precision_recall_curve(~is_known, -all_scores)[0][:-1])


def test_detection_distinguishes_fpr95_conventions():
    result = metrics.detection([-0.1, -0.2, -0.3, -0.4, -0.7], [-0.3, -0.6, -0.8, -0.9])
    expected = {"auroc": 0.825, "aupr": 0.8304, "fpr95_unknown_positive": 0.6, "fpr95": 0.5}
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("case", GOLDEN_CASES)
def test_detection_matches_golden(case):
    inputs = case["inputs"]
    result = metrics.detection(inputs["score_known"], inputs["score_unknown"], np.equal(inputs["y"], inputs["pred"]))
    expected = [case["intended"]["AUROC"], case["intended"]["OSCR"], case["released"]["AUPR"]]
    assert [100 * result[name] for name in ("auroc", "oscr", "aupr")] == pytest.approx(expected)


# The released code orders ties with an unstable sort.
@pytest.mark.parametrize("case", [case for case in GOLDEN_CASES if not case["ties"]])
def test_retrieval_matches_golden(case):
    known, unknown = case["inputs"]["score_known"], case["inputs"]["score_unknown"]
    sizes = {f"Topk-{k}-acc": k for k in (5, 10, 50)}
    sizes |= {f"Topp-{percent}-acc": percent * (len(known) + len(unknown)) // 100 for percent in (5, 10, 25)}
    for name, k in sizes.items():
        assert 100 * metrics.retrieval(known, unknown, k) == pytest.approx(case["released"][name])


def test_retrieval_counts_ties_fractionally():
    assert metrics.retrieval([1, 1, 1, 5], [0, 1], 3) == pytest.approx((1 + 2 / 4) / 3)


def test_retrieval_k_above_sample_count_raises():
    with pytest.raises(ValueError, match=r"\[1, 6\], the number of samples, got k=7"):
        metrics.retrieval([1, 1, 1, 5], [0, 1], 7)


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.float16,
        np.int8,
        lambda values: np.array(values)[:, None],
        lambda values: pd.Series(values, index=[7, 5, 3], dtype="Float64"),
        lambda values: torch.tensor(values, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_detection_accepts_array_type(convert):
    assert metrics.detection(convert([5, 1, 3]), convert([2, 0, 3]))["auroc"] == pytest.approx(6.5 / 9)


def test_detection_does_not_modify_inputs():
    known, unknown = np.array([3.0, 1.0, 2.0]), np.array([2.5, 0.0])
    metrics.detection(known, unknown, [True, False, True])
    assert (known.tolist(), unknown.tolist()) == ([3, 1, 2], [2.5, 0])


def test_detection_compares_float32_with_float64_exactly():
    assert metrics.detection(np.float32([0.1]), np.float64([0.1]))["auroc"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [1]), "no known samples"),
        (([1], [np.inf]), "unknown_scores is NaN or infinite"),
        (([1, None], [1]), "NaN"),
        ((["high"], [1]), "real numbers"),
        (([[1, 2]], [1]), "shape"),
        (([1, 2], [1], [True]), "one entry for each sample"),
        (([1, 2], [1], [3, 1]), "true or false"),
    ],
)
def test_detection_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.detection(*arguments)
