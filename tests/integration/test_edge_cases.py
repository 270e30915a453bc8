"""Numerically difficult inputs, whose expected values were computed in exact fractions."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from osrbench import metrics, scores
from osrbench.splits import Taxonomy
from tests.helpers.environment import TESTS_DIRECTORY

CASES = [json.loads(path.read_text()) for path in sorted((TESTS_DIRECTORY / "cases").glob("*.json"))]


def get_tensors(inputs, *names):
    """Convert inputs, in which "nan" and "inf" are strings, to the case's dtype."""
    return [torch.tensor(np.array(inputs[name], float), dtype=getattr(torch, inputs["dtype"])) for name in names]


def run_detection(inputs):
    return metrics.detection(*get_tensors(inputs, "known_scores", "unknown_scores"), inputs.get("known_correct"))


def run_logit_rules(inputs):
    known, unknown = get_tensors(inputs, "known_logits", "unknown_logits")
    is_correct = known.argmax(1) == torch.tensor(inputs["known_labels"])
    results = {}
    for name in ("msp", "max_logit", "energy"):
        rule = scores.create(name.replace("_", "-"))
        results[name] = metrics.detection(rule.score(logits=known), rule.score(logits=unknown), is_correct)
    return results


def run_hops(inputs):
    taxonomy = Taxonomy(pd.DataFrame(inputs["rows"], columns=inputs["ranks"]), inputs["ranks"])
    return {"hops": taxonomy.hops(inputs["known_species"])}


def run_feature_rule(rule, inputs):
    known, unknown = (
        rule.score(features=values) for values in get_tensors(inputs, "known_features", "unknown_features")
    )
    return {**metrics.detection(known, unknown), "order": np.argsort(-np.append(known, unknown)).tolist()}


def run_knn(inputs):
    (bank,) = get_tensors(inputs, "bank")
    return run_feature_rule(
        scores.create("knn", k=inputs["k"], normalize=inputs["normalize"]).fit(features=bank), inputs
    )


def run_mahalanobis(inputs):
    (features,) = get_tensors(inputs, "train_features")
    return run_feature_rule(
        scores.create("mahalanobis", shrinkage=0).fit(features=features, labels=inputs["train_labels"]), inputs
    )


RUNNERS = {
    "knn": run_knn,
    "mahalanobis": run_mahalanobis,
    "detection": run_detection,
    "logits": run_logit_rules,
    "balanced_accuracy": lambda inputs: {"balanced_accuracy": metrics.balanced_accuracy(**inputs)},
    "clustering": lambda inputs: metrics.clustering_accuracy(**inputs),
    "hops": run_hops,
}


def assert_matches(actual, expected, tolerance):
    if isinstance(expected, list):
        assert actual == expected
    elif not isinstance(expected, dict):
        assert abs(actual - expected) <= tolerance
    elif "value" in expected:
        assert_matches(actual, expected["value"], tolerance)
    else:
        for key, value in expected.items():
            assert_matches(actual[key], value, tolerance)


@pytest.mark.parametrize("case", [case for case in CASES if "must_refuse" not in case], ids=lambda case: case["id"])
def test_valid_case_matches_exact_value(case):
    assert_matches(RUNNERS[case["task"]](case["inputs"]), case["expected"], case["tolerance"])


@pytest.mark.parametrize("case", [case for case in CASES if "must_refuse" in case], ids=lambda case: case["id"])
def test_invalid_case_raises(case):
    lookaheads = "".join(f"(?=.*({'|'.join(words)}))" for words in case["must_refuse"]["message_contains"])
    with pytest.raises(ValueError, match=f"(?i){lookaheads}"):
        RUNNERS[case["task"]](case["inputs"])


def test_every_runner_has_a_case():
    assert {case["task"] for case in CASES} == RUNNERS.keys()
