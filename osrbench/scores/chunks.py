"""Processing many samples in cache-sized chunks on all cores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from osrbench.scores.inputs import ScoreInputs
from osrbench.utils.arrays import Array
from osrbench.utils.parallel import get_cpu_count
from osrbench.utils.progress import get_progress_options

T = TypeVar("T")
R = TypeVar("R")

CHUNK_ELEMENTS = 1 << 16  # A float64 chunk of this size stays in one core's cache.
MATMUL_ROWS = 512  # A matrix product needs this many rows to run at full speed.


def map_chunks(
    function: Callable[[ScoreInputs], T], matrices: Mapping[str, Any], indices: Array, min_rows: int = 1
) -> Iterator[T]:
    """Apply `function` to consecutive chunks of samples on a thread pool.

    Args:
        function: Called once for each chunk.
        matrices: Any of `logits`, `features` and `member_logits`, which is a list with a matrix for each member.
        indices: The rows to process.
        min_rows: The minimum chunk size.

    Returns:
        The results, in order.
    """
    row_sizes = [matrices[key].shape[1] for key in ("logits", "features") if key in matrices]
    row_sizes.append(sum(logits.shape[1] for logits in matrices.get("member_logits", ())))
    chunk_size = max(min_rows, CHUNK_ELEMENTS // max(row_sizes))

    def process_chunk(start: int) -> T:
        rows = indices[start : start + chunk_size]
        inputs = ScoreInputs(indices=rows)
        if "logits" in matrices:
            inputs.raw_logits = matrices["logits"][rows]
        if "features" in matrices:
            inputs.raw_features = matrices["features"][rows]
        if "member_logits" in matrices:
            inputs.member_logits = np.stack([logits[rows] for logits in matrices["member_logits"]], dtype=np.float64)
        with np.errstate(all="ignore"):  # The caller rejects non-finite results.
            return function(inputs)

    return map_tasks(process_chunk, range(0, len(indices), chunk_size))


def map_tasks(function: Callable[[T], R], tasks: Sequence[T]) -> Iterator[R]:
    """Apply `function` on a thread pool. NumPy releases the GIL, and the cores are divided among the tasks."""
    if len(tasks) < 2:
        yield from map(function, tasks)
        return
    cpu_count = get_cpu_count()
    with _get_threadpool_controller().limit(limits=max(1, cpu_count // len(tasks)), user_api="blas"):
        executor = ThreadPoolExecutor(cpu_count)
        try:
            yield from executor.map(function, tasks)
        finally:
            executor.shutdown(cancel_futures=True)


def map_matrix(function: Callable[[ScoreInputs], Array], key: str, matrix: Any, description: str = "fitting") -> Array:
    """Apply `function` to all rows of one matrix, passed as "logits" or "features", and stack the results."""
    results = np.empty(0)
    start = 0
    with tqdm(total=len(matrix), **get_progress_options(description, "sample", leave=False)) as progress_bar:
        for chunk in map_chunks(function, {key: matrix}, np.arange(len(matrix)), MATMUL_ROWS):
            if start == 0:
                results = np.empty((len(matrix), *chunk.shape[1:]), chunk.dtype)
            results[start : start + len(chunk)] = chunk
            start += len(chunk)
            progress_bar.update(len(chunk))
    return results


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
