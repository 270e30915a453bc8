"""The CPU count that sizes every thread pool, and a threaded map."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from tqdm import tqdm

from osrbench.utils.progress import get_progress_options

T = TypeVar("T")
R = TypeVar("R")

ITEMS_PER_TASK = 64
CPU_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, given its affinity mask and `CPU_LIMIT_VARIABLES`."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for variable in CPU_LIMIT_VARIABLES:
        # OpenMP allows one value for each nesting level.
        value = os.environ.get(variable, "").partition(",")[0].strip()
        if value.isdecimal() and int(value) > 0:
            limits.append(int(value))
    return min(limits)


def map_in_threads(function: Callable[[T], R], images: Sequence[T], description: str) -> list[R]:
    """Apply `function` to each image reference on a thread pool, with a progress bar labelled `description`."""

    def process_chunk(start: int) -> list[R]:
        results = [function(image) for image in images[start : start + ITEMS_PER_TASK]]
        progress_bar.update(len(results))
        return results

    with (
        tqdm(total=len(images), **get_progress_options(description, "image")) as progress_bar,
        ThreadPoolExecutor(get_cpu_count()) as executor,
    ):
        return list(chain.from_iterable(executor.map(process_chunk, range(0, len(images), ITEMS_PER_TASK))))
