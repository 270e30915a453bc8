import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from osrbench import metrics
from osrbench.evaluation import evaluate
from osrbench.metrics import resampling
from osrbench.metrics.confidence_intervals import (
    Estimate,
    SamplingError,
    compute_confidence_interval,
    compute_paired_test,
)
from osrbench.metrics.detection import ThresholdCounts
from osrbench.metrics.resampling import ClassJackknife, DetectionJackknife
from tests.helpers.outputs import make_clustered_scores

CLASS_SIZES = {
    "equal": lambda rng, count: np.full(count, 10),
    "log-normal": lambda rng, count: np.ceil(rng.lognormal(2, 1, count)).astype(int),
    "zipf": lambda rng, count: np.maximum(1, 300 // np.arange(1, count + 1)),
    "dominant": lambda rng, count: np.append(1000, np.full(count - 1, 10)),
}


def estimate_metrics(sample):
    jackknife = DetectionJackknife(
        ClassJackknife(sample.known_labels, len(sample.known), 1000, "known"),
        ClassJackknife(sample.unknown_labels, len(sample.unknown), 1000, "unknown"),
    )
    return jackknife.estimate_metrics(ThresholdCounts.from_scores(*sample[:3]), *sample[:3])


def simulate_coverage(distribution, class_count, trial_count):
    rng = np.random.default_rng(0)
    true_values = metrics.detection(*make_clustered_scores(rng, (200_000, 200_000), 1)[:3])
    rows = []
    for _ in range(trial_count):
        sample = make_clustered_scores(rng, (class_count, class_count), CLASS_SIZES[distribution](rng, class_count))
        rows.append(
            {name: low <= true_values[name] <= high for name, (low, high) in sample.compute_intervals().items()}
        )
    return pd.DataFrame(rows).mean()


@pytest.mark.parametrize("distribution", ["equal", "log-normal", "zipf"])
def test_intervals_cover_true_value(distribution):
    coverage = simulate_coverage(distribution, 30, trial_count=800)
    assert len(coverage) == 7
    assert coverage.between(0.92, 0.98).all(), coverage


@pytest.mark.parametrize(("distribution", "class_count"), [("equal", 4), ("dominant", 30)])
def test_intervals_cover_true_value_with_few_effective_classes(distribution, class_count):
    assert simulate_coverage(distribution, class_count, trial_count=400).min() >= 0.92


@pytest.mark.parametrize("distribution", CLASS_SIZES)
def test_paired_test_false_positive_rate(distribution):
    rng = np.random.default_rng(0)
    rejections = []
    for _ in range(400):
        sizes = CLASS_SIZES[distribution](rng, 30)
        shared, *noises = (make_clustered_scores(rng, (30, 30), sizes) for _ in range(3))
        models = [
            shared._replace(known=shared.known + noise.known, unknown=shared.unknown + noise.unknown)
            for noise in noises
        ]
        first, second = ([estimate_metrics(model)["auroc"]] for model in models)
        rejections.append(compute_paired_test(first, second, same_seeds=True).p_value < 0.05)
    assert np.mean(rejections) <= 0.07


def test_one_unknown_class_gives_no_detection_interval():
    record = evaluate(make_clustered_scores(np.random.default_rng(0), (6, 1), 10).to_table())
    assert record.result("auroc").low is None
    assert "of one class" in record.notes[-1]


@pytest.mark.parametrize("missing_label", [None, "-1", "unknown"])
def test_unknown_samples_without_labels_are_independent(missing_label):
    sample = make_clustered_scores(np.random.default_rng(0), (6, 4), 10)
    table = sample.to_table().astype({"label": str})
    record = evaluate(table.assign(label=table["label"].where(table["known"], missing_label)))
    expected = metrics.detection_intervals(sample.known, sample.unknown, known_labels=sample.known_labels)["auroc"]
    assert (record.result("auroc").low, record.result("auroc").high) == pytest.approx(expected)
    assert "unknown samples have no labels" in record.notes[-1]


@pytest.mark.parametrize(("name", "reference"), [("auroc", roc_auc_score), ("aupr", average_precision_score)])
def test_deviation_follows_from_metric_without_class(name, reference):
    sample = make_clustered_scores(np.random.default_rng(1), (8, 9), 7)
    sample = sample._replace(known=sample.known.round(1), unknown=sample.unknown.round(1))
    is_unknown, scores = np.arange(119) >= 56, -np.append(sample.known, sample.unknown)
    weights = np.append(np.ones(56), (sample.unknown_labels != 3) * 9 / 8)
    change = reference(is_unknown, scores, sample_weight=weights) - reference(is_unknown, scores)
    assert estimate_metrics(sample)[name].errors["unknown"].deviations[3] == pytest.approx(change * (8 / 9) ** 0.5)


@pytest.mark.parametrize("separation", [1, 3])
def test_threshold_grid_and_pooled_classes_approximate_exact_widths(monkeypatch, separation):
    sample = make_clustered_scores(np.random.default_rng(2), (1300, 1300), 2, separation)
    approximate_widths = np.diff(list(sample.compute_intervals().values()))
    monkeypatch.setattr(resampling, "MAX_EXACT_THRESHOLDS", 10**6)
    np.testing.assert_allclose(
        approximate_widths, np.diff(list(sample.compute_intervals(draws=2000).values())), rtol=0.15
    )


def test_interval_of_perfect_result_on_few_classes_is_wide():
    low, high = metrics.detection_intervals([3, 4, 5, 6], [0, 1, 2, 2], unknown_labels=list("abcd"))["auroc"]
    assert low < 0.5
    assert high == 1


def test_interval_of_two_equal_classes_is_wide():
    low, high = compute_confidence_interval([Estimate(0.25, {"known": SamplingError(np.zeros(2), 2)})])
    assert high - low > 0.9


def make_seed_estimates(values, seed=0):
    errors = {"known": SamplingError(np.random.default_rng(seed).normal(0, 0.0001, 100), 100)}
    return [Estimate(value, errors) for value in values]


def test_interval_includes_seed_variance():
    assert np.diff(compute_confidence_interval(make_seed_estimates([0.6, 0.6, 0.6]))) < 0.005
    assert np.diff(compute_confidence_interval(make_seed_estimates([0.5, 0.6, 0.7]))) > 0.3


def test_paired_test_includes_seed_variance():
    baseline = make_seed_estimates([0.55] * 3, seed=1)
    assert compute_paired_test(make_seed_estimates([0.6] * 3), baseline, same_seeds=True).p_value < 0.001
    test = compute_paired_test(make_seed_estimates([0.5, 0.6, 0.7]), baseline, same_seeds=True)
    assert test.p_value == pytest.approx(0.478, abs=0.001)  # That of a one-sample t-test.
