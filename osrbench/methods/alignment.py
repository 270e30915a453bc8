"""Distribution alignment of pseudo-labels (Berthelot et al., 2020)."""

import torch
from torch import Tensor, nn

from osrbench.methods.state import enqueue_rows

EPSILON = 1e-6


class DistributionAlignment(nn.Module):
    """Rescales class probabilities so that their mean over the last `queue_length` batches becomes uniform."""

    queue: Tensor

    def __init__(self, num_classes: int, queue_length: int) -> None:
        super().__init__()
        self.register_buffer("queue", torch.zeros(queue_length, num_classes))

    def forward(self, probabilities: Tensor) -> Tensor:
        """Enqueue the batch's mean, and return the aligned probabilities, shape (N, num_classes)."""
        enqueue_rows(self.queue, probabilities.mean(0, keepdim=True))
        return _divide_and_normalize(probabilities, self.queue.mean(0))


class MovingAverageAlignment(nn.Module):
    """Like `DistributionAlignment`, with a moving average that starts at the first batch's mean."""

    mean: Tensor

    def __init__(self, num_classes: int, memory: float) -> None:
        super().__init__()
        self._memory = memory
        self.register_buffer("mean", torch.zeros(num_classes))

    def forward(self, probabilities: Tensor) -> Tensor:
        """Update the average, and return the aligned probabilities, shape (N, num_classes)."""
        batch_mean = probabilities.mean(0)
        self.mean.copy_(torch.where(self.mean.sum() > 0, batch_mean.lerp(self.mean, self._memory), batch_mean))
        return _divide_and_normalize(probabilities, self.mean)


def _divide_and_normalize(probabilities: Tensor, mean: Tensor) -> Tensor:
    aligned = probabilities / (mean + EPSILON)
    return aligned / aligned.sum(1, keepdim=True)
