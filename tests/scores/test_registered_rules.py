from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import kendalltau

from benchmarks.peers import PEER_RULES, score_with_gradnorm
from benchmarks.synthetic import make_synthetic_model
from osrbench import scores
from osrbench.errors import ConfigError, NotFittedError
from osrbench.scores import TrainingStatistics
from osrbench.scores.backend import NUMPY_BACKEND
from osrbench.scores.knn_search import ExactKNNIndex
from osrbench.scores.torch_backend import TorchBackend
from tests.helpers.golden import load_golden
from tests.helpers.outputs import drop_keys

MODEL = make_synthetic_model(fit_count=600, test_count=1200, feature_dim=32, class_count=6)
RULE_NAMES = [name for name in scores.RULES.get_names() if "model" not in scores.create(name).needs]
SINGLE_MODEL_RULE_NAMES = [name for name in RULE_NAMES if "member_logits" not in scores.create(name).needs]


def fit_and_score(spec, training=MODEL.training, rows=slice(None), test=MODEL.test):
    rule = scores.parse(spec).fit(**training)
    if "member_logits" in rule.needs:
        return rule.score(logits=[test["logits"][rows], test["logits"][rows] ** 2])
    return rule.score(**{key: values[rows] for key, values in test.items()})


def copy_as_64_bit(arrays):
    return {key: values.astype(values.dtype.kind + "8") for key, values in arrays.items()}


@pytest.mark.parametrize("name", RULE_NAMES)
class TestEveryRule:
    def test_scores_are_float64_without_ties(self, name):
        values = fit_and_score(name)
        assert values.dtype == np.float64
        assert len(set(values)) > 0.99 * len(values)

    def test_score_is_independent_of_batch(self, name):
        expected = fit_and_score(name)
        for rows in ([1199, 3], [700], np.random.default_rng(0).permutation(1200)):
            np.testing.assert_allclose(fit_and_score(name, rows=rows), expected[rows], rtol=1e-9, atol=1e-10)

    def test_score_is_independent_of_fit_order(self, name):
        reversed_training = MODEL.training | {
            key: MODEL.training[key][::-1] for key in ("features", "logits", "labels")
        }
        np.testing.assert_allclose(fit_and_score(name, reversed_training), fit_and_score(name), rtol=1e-8, atol=1e-9)

    def test_inputs_are_not_modified(self, name):
        training, test = map(copy_as_64_bit, MODEL)
        fit_and_score(name, training, test=test)
        np.testing.assert_equal((training, test), tuple(MODEL))

    @pytest.mark.parametrize("invalid", [[[1, np.nan]], [1, 2], [[1, 2], [3]], np.empty((2, 0)), None])
    def test_invalid_outputs_raise(self, name, invalid):
        with pytest.raises(ValueError, match=r"logits|features"):
            scores.create(name).fit(**MODEL.training).score(logits=invalid, features=invalid)


@pytest.mark.parametrize("name", [name for name in RULE_NAMES if scores.create(name).learns_from])
def test_fitted_rule_does_not_alias_fit_inputs(name):
    training, test = map(copy_as_64_bit, MODEL)
    expected = fit_and_score(name, training, test=test)
    rule = scores.create(name).fit(**training)
    for values in training.values():
        values[:] = 0
    assert rule.score(**test).tolist() == expected.tolist()


@pytest.mark.parametrize("backend", [NUMPY_BACKEND, TorchBackend("cpu")], ids=["numpy", "torch"])
def test_compute_scores_equals_separate_rules(backend):
    specs = [*SINGLE_MODEL_RULE_NAMES, "knn:k=20", "knn:normalize=false", "mahalanobis:shrinkage=0"]
    statistics = replace(TrainingStatistics.from_arrays(**MODEL.training), backend=backend)
    rules = {spec: scores.parse(spec).fit_statistics(statistics) for spec in specs}
    values = scores.compute_scores(rules, MODEL.test, np.arange(1200))
    for spec in specs:
        np.testing.assert_allclose(values[spec], fit_and_score(spec), rtol=1e-9, atol=1e-10, err_msg=spec)


def test_neighbor_rules_share_one_search(monkeypatch):
    searched_counts = []
    find_candidates = ExactKNNIndex.find_candidates

    def record_count(index, queries):
        searched_counts.append(len(queries))
        return find_candidates(index, queries)

    monkeypatch.setattr(ExactKNNIndex, "find_candidates", record_count)
    statistics = TrainingStatistics.from_arrays(**MODEL.training)
    rules = {spec: scores.parse(spec).fit_statistics(statistics) for spec in ("knn", "knn:k=30", "nnguide")}
    scores.compute_scores(rules, MODEL.test, np.arange(1200))
    assert sum(searched_counts) == 1200


def test_gradnorm_matches_pytorch_ood():
    np.testing.assert_allclose(fit_and_score("gradnorm"), score_with_gradnorm(MODEL), rtol=1e-4)


def test_odin_without_model_raises():
    with pytest.raises(ValueError, match="needs the model itself"):
        scores.create("odin").score(logits=[[1.0, 2.0]])


@pytest.mark.parametrize("name", PEER_RULES)
def test_rule_ranks_like_pytorch_ood(name):
    assert kendalltau(fit_and_score(name), PEER_RULES[name](MODEL)).statistic > 0.999


def test_head_supplies_missing_logits():
    rule = scores.create("nnguide").fit(**drop_keys(MODEL.training, "logits"))
    np.testing.assert_allclose(rule.score(features=MODEL.test["features"]), fit_and_score("nnguide"), rtol=1e-5)


def test_unfitted_rule_raises():
    with pytest.raises(NotFittedError, match="call fit"):
        scores.create("knn").score(features=[[1.0]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scores.create("mahalanobis").fit(features=[[1.0]]), r"fit\(labels="),
        (lambda: scores.create("react").fit(features=[[1.0]]), r"fit\(weight="),
        (
            lambda: scores.create("knn", k=1).fit(features=[[1.0]]).score(features=[[1, 2]]),
            "2 features for each sample, but 1",
        ),
        (lambda: fit_and_score("vim:dimensions=32"), "no residual"),
        (lambda: fit_and_score("openmax:tail=500"), "lower tail"),
        (lambda: fit_and_score("ash-s:percentile=100"), "keeps none"),
        (lambda: fit_and_score("scale", test={"features": -1 - MODEL.test["features"]}), "after a ReLU"),
        (lambda: fit_and_score("dice", MODEL.training | {"weight": MODEL.training["weight"].T, "bias": None}), "shape"),
    ],
)
def test_inapplicable_rule_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def get_specs_by_released_name():
    specs = {
        "max-ensemble-logit": "ensemble:of=logit",
        "max-ensemble-softmax": "ensemble",
        "entropy-ensemble-softmax": "ensemble:of=entropy",
        "KLD-disagreement": "disagreement",
    }
    for released_name, measure in (("L2", "l2"), ("cossim-mean", "cosine"), ("cossim-var", "cosine-variance")):
        specs[f"{released_name}-logit-disagreement"] = f"disagreement:by={measure}"
    for statistic, quantity in product(("min", "max", "mean", "std"), ("logit", "softmax")):
        specs[f"{statistic}-max-member-{quantity}"] = f"member-max:of={quantity}:statistic={statistic}"
    for norm, k, reduce in product(("l2norm", "unnorm"), (1, 3, 5, 10, 20, 50, 100, 200), ("mean", "max")):
        specs[f"knn-L2-{norm}-k{k}-{reduce}"] = f"knn:k={k}:reduce={reduce}:normalize={norm == 'l2norm'}"
    return specs


def test_rules_match_golden_inat_scores():
    case = load_golden("osr_scores")
    inputs = {key: np.array(values) for key, values in case["inputs"].items()}
    specs = get_specs_by_released_name()
    assert len(case["scores"]) == 47
    for released_name, expected in case["scores"].items():
        rule = scores.parse(specs[released_name]).fit(features=inputs["train_features"].mean(0))
        values = rule.to_usual_units(rule.score(logits=inputs["logits"], features=inputs["features"].mean(0)))
        sign = -1 if "std" in released_name else 1
        np.testing.assert_allclose(sign * values, expected, rtol=1e-7, err_msg=released_name)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("max_logit", "did you mean 'max-logit'"),
        ("energy:temprature=2", "did you mean 'temperature'"),
        ("energy:temperature=0", r"must be in \(0, inf\), got temperature=0"),
        ("energy:temperature=nan", "got temperature=nan"),
        ("energy:temperature=hot", "a number"),
        ("energy:2", "KEY=VALUE"),
        ("knn:reduce=meen", "did you mean 'mean'"),
        ("json:loads", "is not a rule"),
        ("max-logit:k=1", "has no settings"),
    ],
)
def test_parse_invalid_spec_raises(spec, message):
    with pytest.raises(ConfigError, match=message):
        scores.parse(spec)
