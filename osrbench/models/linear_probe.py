"""Fitting a linear classifier on frozen features."""

import torch
from torch.nn.functional import cross_entropy, linear
from tqdm import tqdm

from osrbench.scores import LinearHead
from osrbench.utils.arrays import Array
from osrbench.utils.progress import get_progress_options

L2_PENALTY = 10.0  # The inverse of scikit-learn's C, for features with a mean variance of 1.
MAX_ITERATIONS = 200
CHUNK_ROWS = 8192


def fit_linear_probe(features: Array, labels: Array, num_classes: int, device: torch.device) -> LinearHead:
    """Fit multinomial logistic regression by L-BFGS, which has no seed and no learning rate.

    Args:
        features: Shape (n_samples, feature_dim).
        labels: Logit columns, shape (n_samples,).
        num_classes: The number of logits.
        device: Where to optimize.

    Returns:
        A head that takes the original, unstandardized features.
    """
    inputs = torch.tensor(features, dtype=torch.float32, device=device)
    mean = inputs.mean(0)
    inputs.sub_(mean)
    scale = (inputs.norm() / inputs.numel() ** 0.5).clamp(min=1e-12)
    inputs.div_(scale)
    targets = torch.tensor(labels, device=device)
    weight = torch.zeros(num_classes, inputs.shape[1], device=device, requires_grad=True)
    bias = torch.zeros(num_classes, device=device, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=20, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> float:
        optimizer.zero_grad()
        total_loss = 0.0
        for chunk, chunk_targets in zip(inputs.split(CHUNK_ROWS), targets.split(CHUNK_ROWS), strict=True):
            penalty = L2_PENALTY / 2 * weight.square().sum() * len(chunk) / len(inputs)
            loss = (cross_entropy(linear(chunk, weight, bias), chunk_targets, reduction="sum") + penalty) / len(inputs)
            loss.backward()
            total_loss += loss.item()
        progress_bar.update()
        return total_loss

    with tqdm(**get_progress_options("linear probe", "step")) as progress_bar:
        optimizer.step(compute_loss)
    unscaled_weight = (weight / scale).detach().cpu().double()
    unscaled_bias = bias.detach().cpu() - unscaled_weight @ mean.cpu().double()
    return LinearHead(unscaled_weight.numpy(), unscaled_bias.numpy())
