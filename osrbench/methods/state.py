"""Updating the buffers in which methods keep their state."""

import torch
from torch import Tensor


def enqueue_rows(queue: Tensor, rows: Tensor) -> None:
    """Append `rows` to `queue` in place, and drop as many of its oldest."""
    queue.copy_(torch.cat([queue, rows.detach()])[len(rows) :])


def find_last_occurrences(indices: Tensor, sample_count: int) -> Tensor:
    """Return, for each row, the last row with the same index. On a GPU, conflicting writes have no defined order."""
    rows = torch.arange(len(indices), device=indices.device)
    return indices.new_zeros(sample_count).scatter_reduce(0, indices, rows, "amax")[indices]


def start_period(period_count: Tensor, epoch: int, first_epoch: int, period_length: int) -> bool:
    """Return whether `epoch` lies in a later period than the buffer `period_count` has counted, and count it.

    A short run skips epochs, so a period does not always start at its first one.
    """
    expected_count = (epoch - first_epoch) // period_length + 1
    if expected_count <= 0 or expected_count == period_count:
        return False
    period_count.fill_(expected_count)
    return True
