import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression

from osrbench.models.linear_probe import L2_PENALTY, fit_linear_probe
from osrbench.models.resnet import build_resnet_18, build_resnet_50
from osrbench.models.wide_resnet import build_wrn_28_2
from osrbench.splits import make_split
from tests.helpers.models import count_trainable_parameters
from tests.helpers.training import make_plan


@pytest.mark.parametrize(
    ("build", "num_classes", "expected"), [(build_wrn_28_2, 6, 1_469_126), (build_resnet_18, 20, 11_186_772)]
)
def test_network_has_published_size(build, num_classes, expected):
    assert count_trainable_parameters(build(num_classes)) == expected


def test_resnet_50_has_size_of_timm_model():
    expected = count_trainable_parameters(timm.create_model("resnet50", num_classes=745))
    assert count_trainable_parameters(build_resnet_50(745)) == expected


def test_nscl_has_published_size():
    method = make_plan("nscl", "cifar10", "paper").build_method(make_split("digits", "ncd"), 0)
    assert count_trainable_parameters(method) == 14_274_552


def test_linear_probe_matches_scikit_learn():
    labels = np.arange(300) % 3
    features = 50 + 7 * (np.random.default_rng(0).normal(size=(300, 5)) + np.eye(5)[labels])
    centered = features - features.mean(0)
    scaled = centered / centered.std()
    expected = LogisticRegression(C=1 / L2_PENALTY, tol=1e-8).fit(scaled, labels).decision_function(scaled)
    np.testing.assert_allclose(
        fit_linear_probe(features, labels, 3, torch.device("cpu"))(features), expected, atol=5e-3
    )
