"""Rules against their definitions, where no peer implements them or the input is numerically difficult."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, weibull_min
from sklearn.covariance import ShrunkCovariance

from benchmarks.synthetic import make_synthetic_model
from osrbench import metrics, scores
from osrbench.scores import TrainingStatistics
from osrbench.scores.backend import NUMPY_BACKEND
from osrbench.scores.percentile import compute_percentile
from osrbench.scores.torch_backend import TorchBackend
from tests.helpers.outputs import drop_keys

TRAINING, TEST = make_synthetic_model(fit_count=300, test_count=40, feature_dim=24, class_count=4)
FIT_FEATURES, FIT_LOGITS, FIT_LABELS = (TRAINING[key].astype(float) for key in ("features", "logits", "labels"))
TEST_FEATURES, TEST_LOGITS = (TEST[key].astype(float) for key in ("features", "logits"))
CORRECT_MASKS = [(label == FIT_LABELS) & (FIT_LOGITS.argmax(1) == label) for label in range(4)]


def fit_and_score(spec, training=TRAINING, test=TEST):
    rule = scores.parse(spec).fit(**training)
    return rule.to_usual_units(rule.score(**test))


def compute_mahalanobis_distances(bank, labels, queries):
    means = {label: bank[labels == label].mean(0) for label in set(labels)}
    residuals = bank - [means[label] for label in labels]
    precision = np.linalg.pinv(residuals.T @ residuals / len(bank))
    return cdist(queries, list(means.values()), "mahalanobis", VI=precision).min(1) ** 2


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_mahalanobis_matches_formula():
    expected = -compute_mahalanobis_distances(FIT_FEATURES, FIT_LABELS, TEST_FEATURES)
    np.testing.assert_allclose(fit_and_score("mahalanobis:shrinkage=0"), expected)


def test_relative_mahalanobis_matches_formula():
    background = compute_mahalanobis_distances(FIT_FEATURES, np.zeros_like(FIT_LABELS), TEST_FEATURES)
    expected = background - compute_mahalanobis_distances(FIT_FEATURES, FIT_LABELS, TEST_FEATURES)
    np.testing.assert_allclose(fit_and_score("relative-mahalanobis:shrinkage=0"), expected)


def test_normalized_mahalanobis_matches_formula():
    expected = -compute_mahalanobis_distances(normalize_rows(FIT_FEATURES), FIT_LABELS, normalize_rows(TEST_FEATURES))
    np.testing.assert_allclose(fit_and_score("mahalanobis++:shrinkage=0"), expected)


def test_normalized_relative_mahalanobis_matches_formula():
    bank, queries = normalize_rows(FIT_FEATURES), normalize_rows(TEST_FEATURES)
    background = compute_mahalanobis_distances(bank, np.zeros_like(FIT_LABELS), queries)
    expected = background - compute_mahalanobis_distances(bank, FIT_LABELS, queries)
    np.testing.assert_allclose(fit_and_score("relative-mahalanobis++:shrinkage=0"), expected)


def test_plda_matches_gaussian_likelihood_ratio():
    bank, queries = normalize_rows(FIT_FEATURES), normalize_rows(TEST_FEATURES)
    means = np.array([bank[label == FIT_LABELS].mean(0) for label in range(4)])
    residuals = bank - means[FIT_LABELS.astype(int)]
    within = residuals.T @ residuals / (len(bank) - 4)
    within = 0.1 * within + 0.9 * np.trace(within) / 24 * np.eye(24)
    center = means.mean(0)
    between = np.cov(means.T, bias=True)
    between = 0.9 * between + 0.1 * np.trace(np.linalg.solve(within, between)) / 24 * within
    log_likelihoods = []
    for label, mean in enumerate(means):
        gain = between @ np.linalg.inv(between + within / (label == FIT_LABELS).sum())
        predictive = multivariate_normal(center + gain @ (mean - center), within + between - gain @ between)
        log_likelihoods.append(predictive.logpdf(queries))
    expected = np.max(log_likelihoods, axis=0) - multivariate_normal(center, within + between).logpdf(queries)
    np.testing.assert_allclose(fit_and_score("plda"), expected, rtol=1e-6)


@pytest.mark.parametrize("percentile", [0, 0.3, 50, 90, 100])
@pytest.mark.parametrize("is_periodic", [False, True])
def test_compute_percentile_matches_numpy(percentile, is_periodic):
    matrix = np.random.default_rng(0).standard_normal((4096, 1024), np.float32).clip(-1)
    if is_periodic:  # Every sampled row is atypical.
        matrix[::4] += 100
    assert compute_percentile(matrix, percentile) == pytest.approx(np.percentile(matrix.astype(float), percentile))


def make_underdetermined_features():
    """Return 24 fit features in 128 dimensions, their labels, and 24 more of the same classes."""
    rng = np.random.default_rng(0)
    labels = np.arange(24) % 6
    centers = rng.normal(size=(6, 128))
    bank, known = centers[labels] + rng.normal(size=(2, 24, 128)) * np.geomspace(3, 0.1, 128)
    return bank, labels, known


def test_mahalanobis_detects_directions_outside_fit_span():
    bank, labels, known = make_underdetermined_features()
    null_directions = np.linalg.svd(bank - bank.mean(0))[2][-24:]
    rule = scores.create("mahalanobis").fit(features=bank, labels=labels)
    unknown_scores = rule.score(features=bank + 100 * null_directions)
    assert metrics.detection(rule.score(features=known), unknown_scores)["auroc"] == 1


def test_shrunk_mahalanobis_matches_scikit_learn():
    bank, _, known = make_underdetermined_features()
    rule = scores.create("mahalanobis").fit(features=bank, labels=["a"] * 24)
    expected = ShrunkCovariance(shrinkage=rule.get_effective_params()["shrinkage"]).fit(bank).mahalanobis(known)
    np.testing.assert_allclose(rule.score(features=known), -expected)


def test_mahalanobis_with_one_sample_per_class_is_squared_distance():
    rule = scores.create("mahalanobis", shrinkage=1).fit(features=[[0, 0], [10, 0]], labels=["a", "b"])
    assert rule.score(features=[[3, 4], [10, 1]]) == pytest.approx([-25, -1])


@pytest.mark.parametrize("spec", ["knn:k=3:normalize=false", "mahalanobis", "relative-mahalanobis"])
def test_distance_rule_is_invariant_to_large_offset(spec):
    training = {"features": FIT_FEATURES + 1e7, "labels": FIT_LABELS}
    shifted = fit_and_score(spec, training, {"features": TEST_FEATURES + 1e7})
    np.testing.assert_allclose(shifted, fit_and_score(spec), rtol=1e-5, atol=1e-5)


@given(
    seed=st.integers(0, 99),
    bank_size=st.integers(1, 1500),
    k=st.integers(1, 40),
    noise_scale=st.sampled_from([0, 1e-7, 1e-3, 1]),
    exponent=st.integers(-30, 30),
)
def test_knn_is_exact_among_duplicates_at_any_scale(seed, bank_size, k, noise_scale, exponent):
    rng = np.random.default_rng(seed)
    k = min(k, bank_size)
    centers = rng.normal(size=(3, 5))
    bank, queries = (
        (centers[np.arange(size) % 3] + noise_scale * rng.normal(size=(size, 5))) * 10.0**exponent
        for size in (bank_size, 9)
    )
    distances = np.sort(cdist(queries, bank))[:, :k]
    for reduce, expected in (("max", distances.max(1)), ("mean", distances.mean(1))):
        rule = scores.create("knn", k=k, normalize=False, reduce=reduce).fit(features=bank)
        np.testing.assert_allclose(rule.score(features=queries), -expected, rtol=1e-9, atol=3e-8 * 10.0**exponent)


@pytest.fixture(scope="module")
def large_bank():
    """More fit samples than one block of the search holds. The last equals the first query."""
    rng = np.random.default_rng(0)
    bank, queries = rng.normal(size=(70_001, 8)), rng.normal(size=(30, 8))
    bank[-1] = queries[0]
    return bank, queries, rng.normal(size=(70_001, 3))


def test_knn_searches_all_blocks(large_bank):
    bank, queries, _ = large_bank
    expected = -np.sort(cdist(normalize_rows(queries), normalize_rows(bank)))[:, :50].mean(1)
    values = fit_and_score("knn:k=50:reduce=mean", {"features": bank}, {"features": queries})
    np.testing.assert_allclose(values, expected)


def test_nnguide_searches_all_blocks(large_bank):
    bank, queries, logits = large_bank
    energies = logsumexp(logits, axis=1)
    guidance = np.sort(normalize_rows(queries) @ (normalize_rows(bank) * energies[:, None]).T)[:, -10:].mean(1)
    values = fit_and_score(
        "nnguide:k=10", {"features": bank, "logits": logits}, {"features": queries, "logits": logits[:30]}
    )
    np.testing.assert_allclose(values, energies[:30] * guidance)


@pytest.mark.parametrize("backend", [NUMPY_BACKEND, TorchBackend("cpu")], ids=["numpy", "torch"])
@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (300, 1), (3e5, 1), (0, 1e-30), (5, 1e30)])
def test_shared_search_is_exact_at_any_offset_and_scale(large_bank, backend, offset, scale):
    bank, queries = (((values + offset) * scale).astype(np.float32) for values in large_bank[:2])
    logits = large_bank[2]
    statistics = TrainingStatistics({"features": bank, "logits": logits}, backend=backend)
    rules = {spec: scores.parse(spec).fit_statistics(statistics) for spec in ("knn:k=4", "nnguide:k=1")}
    values = scores.compute_scores(rules, {"features": queries, "logits": logits[:30]}, np.arange(30))
    bank, queries = normalize_rows(bank.astype(float)), normalize_rows(queries.astype(float))
    energies = logsumexp(logits, axis=1)
    np.testing.assert_allclose(values["knn:k=4"], -np.sort(cdist(queries, bank))[:, 3], rtol=1e-4)
    np.testing.assert_allclose(values["nnguide:k=1"], energies[:30] * (queries @ bank.T * energies).max(1))


def test_openmax_matches_definition():
    means = [FIT_LOGITS[mask].mean(0) for mask in CORRECT_MASKS]
    distributions = []
    for mask, mean in zip(CORRECT_MASKS, means, strict=True):
        tail = np.sort(np.linalg.norm(FIT_LOGITS[mask] - mean, axis=1))[-20:]
        distributions.append(weibull_min(*weibull_min.fit(tail, floc=0)))
    expected = []
    for logits in TEST_LOGITS:
        weights = np.zeros(4)
        for rank, column in enumerate(np.argsort(-logits)[:3]):
            weights[column] = (3 - rank) / 3 * distributions[column].cdf(np.linalg.norm(logits - means[column]))
        expected.append(1 - softmax([*(logits * (1 - weights)), logits @ weights])[-1])
    np.testing.assert_allclose(fit_and_score("openmax"), expected, atol=1e-4)


def test_feature_norm_matches_definition():
    np.testing.assert_allclose(fit_and_score("feature-norm"), np.linalg.norm(TEST_FEATURES, axis=1))


def test_postmax_matches_definition():
    np.testing.assert_allclose(fit_and_score("postmax"), TEST_LOGITS.max(1) / np.linalg.norm(TEST_FEATURES, axis=1))


def test_ghost_matches_definition_and_ignores_constant_feature():
    z_score_sums = []
    for features, column in zip(TEST_FEATURES, TEST_LOGITS.argmax(1), strict=True):
        class_features = FIT_FEATURES[CORRECT_MASKS[column]]
        z_score_sums.append((np.abs(features - class_features.mean(0)) / class_features.std(0, ddof=1)).sum())

    def append_constant_feature(outputs, value):
        return outputs | {"features": np.pad(outputs["features"], ((0, 0), (0, 1)), constant_values=value)}

    training = append_constant_feature(drop_keys(TRAINING, "weight"), 0.1)
    values = fit_and_score("ghost", training, append_constant_feature(TEST, 5))
    np.testing.assert_allclose(values, TEST_LOGITS.max(1) / z_score_sums)


def test_ash_keeps_exact_fraction_of_tied_features():
    values = fit_and_score("ash-b:percentile=50", {"weight": np.eye(4)}, {"features": [[1, 4, 1, 1]]})
    assert values == pytest.approx([logsumexp([3.5, 3.5, 0, 0])])


@pytest.mark.parametrize("name", ["ash-b", "scale"])
def test_activation_shaping_scores_zero_vector(name):
    values = fit_and_score(f"{name}:percentile=50", {"weight": np.eye(4)}, {"features": [[0, 0, 0, 0]]})
    assert values == pytest.approx([np.log(4)])
