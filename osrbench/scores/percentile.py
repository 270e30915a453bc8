"""An exact percentile of a large matrix, without a copy of it."""

import numpy as np

from osrbench.scores.chunks import map_tasks
from osrbench.utils.arrays import Array

SAMPLE_ELEMENTS = 1 << 20
BLOCK_ELEMENTS = 1 << 18
SAMPLE_MARGIN = 0.01  # The sample's quantiles at this distance nearly always enclose the percentile.


def compute_percentile(matrix: Array, percentile: float) -> float:
    """Compute `np.percentile` of all values. A sample of rows gives bounds, and only the values within are sorted."""
    position, fraction = divmod((matrix.size - 1) * percentile / 100, 1)
    ranks = np.array([int(position), int(position) + (fraction > 0)])
    sample = matrix[:: max(1, matrix.size // SAMPLE_ELEMENTS)]
    bounds = np.quantile(sample, np.clip(percentile / 100 + np.array([-1, 1]) * SAMPLE_MARGIN, 0, 1), method="nearest")
    lower_count, values = _select_between(matrix, *bounds)
    if ranks[0] < lower_count or ranks[1] >= lower_count + len(values):
        lower_count, values = 0, matrix.flatten()
    values.partition(ranks - lower_count)
    lower_value, upper_value = values[ranks - lower_count].tolist()
    return float(lower_value + fraction * (upper_value - lower_value))


def _select_between(matrix: Array, low: float, high: float) -> tuple[int, Array]:
    """Return the number of values below `low`, and the values from `low` to `high`."""
    block_size = max(1, BLOCK_ELEMENTS // matrix.shape[1])

    def select_from_block(start: int) -> tuple[int, Array]:
        block = matrix[start : start + block_size]
        is_above = block >= low
        return block.size - int(np.count_nonzero(is_above)), block[is_above & (block <= high)]

    counts, values = zip(*map_tasks(select_from_block, range(0, len(matrix), block_size)), strict=True)
    return sum(counts), np.concatenate(values)
