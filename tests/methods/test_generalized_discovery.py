from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

from osrbench.methods import MethodContext
from osrbench.methods.semi_supervised_k_means import estimate_class_count, fit_semi_supervised_k_means
from osrbench.methods.simgcd import SimGCD, SimGCDSettings
from tests.helpers.training import PassThroughNetwork, make_batch


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def compute_contrastive_loss(projections, labels, temperature):
    losses = []
    for anchor, label in enumerate(labels):
        others = [index for index in range(len(labels)) if index != anchor]
        probabilities = softmax(projections[others] @ projections[anchor] / temperature)
        losses.append(-np.log(probabilities[labels[others] == label]).mean())
    return np.mean(losses)


@pytest.mark.parametrize(
    ("epoch", "teacher_temperature"), [(0, 0.07), (10, 0.07 - 0.03 * 10 / 29), (29, 0.04), (99, 0.04)]
)
def test_simgcd_losses_match_formula(epoch, teacher_temperature):
    torch.manual_seed(0)
    context = MethodContext(PassThroughNetwork(), 3, {}, {}, epochs=200, num_novel_classes=2)
    method = SimGCD(SimGCDSettings(entropy_weight=2, hidden_width=8), context).double()
    features = torch.randn(2, 9, 3, dtype=torch.float64)  # The first four samples of both views are labelled.
    labels = np.array([0, 2, 0, 1])
    batch = make_batch(epoch, labels=torch.tensor(labels), labelled=features[:, :4], unlabelled=features[:, 4:])

    projections = normalize_rows(method.projector(features).detach().numpy())
    cosines = normalize_rows(features.numpy()) @ normalize_rows(method.prototypes.weight.detach().numpy()).T
    student, teacher = softmax(cosines / 0.1, 2), softmax(cosines / teacher_temperature, 2)
    self_loss = compute_contrastive_loss(np.vstack(projections), np.tile(np.arange(9), 2), 1)
    supervised_loss = compute_contrastive_loss(np.vstack(projections[:, :4]), np.tile(labels, 2), 0.07)
    cross_entropy = -np.log(student[:, np.arange(4), labels]).mean()
    distillation = np.mean([-(teacher[one] * np.log(student[other])).sum(1) for one, other in permutations((0, 1))])
    regularizer = np.log(5) - entropy(student.mean((0, 1)))
    expected = [0.35 * (supervised_loss + cross_entropy), 0.65 * (self_loss + distillation + 2 * regularizer)]
    assert [loss.item() for loss in method.losses(batch)] == pytest.approx(expected)


def make_blobs(class_count, known_count):
    rng = np.random.default_rng(0)
    centers = 10 * rng.normal(size=(class_count, 16))
    labels, hidden_labels = np.arange(20 * known_count) % known_count, np.arange(20 * class_count) % class_count
    labelled, unlabelled = (centers[values] + rng.normal(size=(len(values), 16)) for values in (labels, hidden_labels))
    return labelled, labels, unlabelled, hidden_labels


def test_semi_supervised_k_means_averages_both_kinds_of_member():
    labelled, labels, unlabelled, hidden_labels = make_blobs(4, 3)
    centroids, inertia = fit_semi_supervised_k_means(labelled, labels, unlabelled, 4, np.random.default_rng(0))
    features, all_labels = np.vstack([labelled, unlabelled]), np.append(labels, hidden_labels)
    expected = np.array([features[all_labels == label].mean(0) for label in range(4)])
    np.testing.assert_allclose(centroids, expected)
    assert inertia == pytest.approx(((features - expected[all_labels]) ** 2).sum())


def test_semi_supervised_k_means_keeps_labelled_sample_in_its_class():
    labelled, unlabelled = np.array([[0.0], [9.0], [10.0]]), np.array([[10.0]])
    centroids, _ = fit_semi_supervised_k_means(labelled, np.array([0, 0, 1]), unlabelled, 2, np.random.default_rng(0))
    assert centroids[:, 0].tolist() == [4.5, 10]


def test_estimated_class_count_is_near_true_count():
    labelled, labels, unlabelled, _ = make_blobs(12, 8)
    assert 8 <= estimate_class_count(labelled, labels, unlabelled, seed=0) <= 16
