from itertools import permutations

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from osrbench import scores

LOGITS = np.random.default_rng(0).normal(scale=3, size=(700, 200))
CHECK_VALUES = {"msp": 0.665241, "max-logit": 2, "energy": 2.407606, "entropy": -0.832396, "gen": -2.483843}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("msp", softmax(LOGITS, axis=1).max(1)),
        ("msp:temperature=4", softmax(LOGITS / 4, axis=1).max(1)),
        ("max-logit", LOGITS.max(1)),
        ("energy", logsumexp(LOGITS, axis=1)),
        ("energy:temperature=0.5", 0.5 * logsumexp(LOGITS / 0.5, axis=1)),
    ],
)
def test_rule_matches_formula(spec, expected):
    rule = scores.parse(spec)
    values = rule.score(logits=LOGITS)
    np.testing.assert_allclose(rule.to_usual_units(values), expected, rtol=1e-12)
    np.testing.assert_allclose(rule.from_usual_units(expected), values, atol=1e-9)


@pytest.mark.parametrize(("name", "expected"), CHECK_VALUES.items())
def test_rule_matches_check_value(name, expected):
    rule = scores.create(name)
    assert rule.to_usual_units(rule.score(logits=[[2, 1, 0]])) == pytest.approx([expected], abs=1e-6)


@pytest.mark.parametrize("name", CHECK_VALUES)
def test_rule_is_invariant_to_class_order(name):
    assert len(set(scores.create(name).score(logits=list(permutations([0, 1, 1, 2, 3, 5.5]))))) == 1


@pytest.mark.parametrize("name", CHECK_VALUES)
def test_rule_does_not_saturate(name):
    lower, higher = scores.create(name).score(logits=[[100, -50, 0], [200, -50, 0]])
    assert lower < higher < np.inf
