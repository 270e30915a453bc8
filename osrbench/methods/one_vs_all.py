"""The one-vs-all head of OpenMatch and IOMatch. Its output is K outlier logits followed by K inlier logits."""

from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-8


class OneVsAllProbabilities(NamedTuple):
    """The probability that a sample lies outside and inside each class, both of shape (N, K)."""

    outlier: Tensor
    inlier: Tensor


def compute_one_vs_all_probabilities(logits: Tensor) -> OneVsAllProbabilities:
    """Apply a softmax to each class's pair of logits."""
    outlier, inlier = logits.unflatten(1, (2, -1)).softmax(1).unbind(1)
    return OneVsAllProbabilities(outlier, inlier)


def compute_one_vs_all_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the loss that makes the true class accept each sample, and the hardest other class reject it."""
    outlier, inlier = compute_one_vs_all_probabilities(logits)
    positive_losses = -torch.log(inlier.gather(1, labels[:, None]) + EPSILON)
    negative_losses = -torch.log(outlier + EPSILON).scatter(1, labels[:, None], 0.0)
    return positive_losses.mean() + negative_losses.max(1).values.mean()
