import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from osrbench import scores

DIGITS = load_digits()
IS_TEST = np.arange(len(DIGITS.target)) % 3 == 0
FIXED_SETTINGS = {"k": (1, 2, 3, 5, 10), "shrinkage": (0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 1)}


def compute_digits_auroc(rule, class_size):
    indices = np.concatenate([np.flatnonzero(~IS_TEST & (DIGITS.target == label))[:class_size] for label in range(6)])
    rule.fit(features=DIGITS.data[indices], labels=DIGITS.target[indices])
    return roc_auc_score(DIGITS.target[IS_TEST] < 6, rule.score(features=DIGITS.data[IS_TEST]))


@pytest.mark.parametrize("class_size", [2, 10, 100])
@pytest.mark.parametrize(
    ("name", "setting"), [("knn", "k"), ("mahalanobis", "shrinkage"), ("relative-mahalanobis", "shrinkage")]
)
def test_default_is_near_best_fixed_setting(name, setting, class_size):
    fixed_rules = [scores.create(name, **{setting: value}) for value in FIXED_SETTINGS[setting]]
    best_auroc = max(compute_digits_auroc(rule, class_size) for rule in fixed_rules)
    assert compute_digits_auroc(scores.create(name), class_size) > best_auroc - 0.03


def test_mahalanobis_has_no_jump_where_covariance_reaches_full_rank():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(15, 128))
    labels, test_labels = np.arange(145) % 10, np.arange(300) % 15
    features, test_features = (centers[y] + rng.normal(size=(len(y), 128)) for y in (labels, test_labels))
    for count in range(130, 146):
        rule = scores.create("mahalanobis").fit(features=features[:count], labels=labels[:count])
        assert roc_auc_score(test_labels < 10, rule.score(features=test_features)) > 0.99


@pytest.mark.parametrize(("class_size", "expected_k"), [(2, 1), (27, 2), (500, 7)])
def test_knn_records_k_for_class_size(class_size, expected_k):
    labels = np.repeat([0, 1], class_size)
    rule = scores.create("knn").fit(features=np.random.default_rng(0).random((len(labels), 3)), labels=labels)
    assert rule.get_effective_params()["k"] == expected_k
