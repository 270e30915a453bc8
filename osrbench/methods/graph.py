"""The contrastive graph loss of CoMatch (Li et al., 2021), and the projector that it is used with."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from osrbench.models.network import build_mlp

GRAPH_TEMPERATURE = 0.2
GRAPH_THRESHOLD = 0.8
AVERAGED_HEAD_COUNT = 3


class AveragedProjector(nn.Module):
    """The normalized mean of three MLPs, as in the released open-set semi-supervised code."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(build_mlp(in_features, out_features) for _ in range(AVERAGED_HEAD_COUNT))

    def forward(self, features: Tensor) -> Tensor:
        """Map shape (N, in_features) to unit vectors of shape (N, out_features)."""
        return normalize(torch.stack([head(features) for head in self.heads]).mean(0))


def compute_graph_loss(
    first: Tensor, second: Tensor, targets: Tensor, groups: Tensor | None = None, *, epsilon: float = 1e-7
) -> Tensor:
    """Make two views' embeddings similar wherever their samples' pseudo-labels agree.

    Args:
        first: The first view's unit-norm embeddings, shape (N, dim).
        second: The second view's.
        targets: The pseudo-labels' probabilities, shape (N, K).
        groups: If given, only samples with an equal value are linked. Shape (N,).
        epsilon: Added to the probabilities before their logarithm.

    Returns:
        A scalar tensor.
    """
    similarities = first @ second.T / GRAPH_TEMPERATURE
    log_probabilities = (similarities.softmax(1) + epsilon).log() if epsilon else similarities.log_softmax(1)
    graph = (targets @ targets.T).fill_diagonal_(1)
    is_linked = graph >= GRAPH_THRESHOLD
    if groups is not None:
        is_linked &= groups[:, None] == groups
    graph = graph * is_linked
    return -(graph / graph.sum(1, keepdim=True) * log_probabilities).sum(1).mean()
