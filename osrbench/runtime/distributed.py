"""Collective operations for runs under torchrun. In a single process, each reduces to a no-op."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from osrbench.errors import OsrbenchError

T = TypeVar("T")

# One process may be filling a cache or evaluating while the others wait.
PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Return this process's rank."""
    return dist.get_rank() if get_world_size() > 1 else 0


@contextmanager
def init_distributed(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, which is kept until the program exits, and make `device` current."""
    is_under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if is_under_torchrun and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        yield


def get_local_slice(row_count: int, rank: int | None = None) -> slice:
    """Return the rows of a batch that `rank`, by default this process, computes."""
    if rank is None:
        rank = get_rank()
    return slice(rank * row_count // get_world_size(), (rank + 1) * row_count // get_world_size())


def all_gather_with_grad(local_rows: Tensor, row_count: int) -> Tensor:
    """Gather all `row_count` rows. Averaging parameter gradients over the processes then gives the full gradient."""
    if get_world_size() == 1:
        return local_rows
    all_rows: Tensor = _AllGather.apply(local_rows, row_count)
    return all_rows


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_rows: Tensor, row_count: int) -> Tensor:
        world_size = get_world_size()
        max_local_count = (row_count + world_size - 1) // world_size
        padded = local_rows.new_zeros((max_local_count, *local_rows.shape[1:]))
        padded[: len(local_rows)] = local_rows
        gathered = [torch.empty_like(padded) for _ in range(world_size)]
        dist.all_gather(gathered, padded)
        slices = [get_local_slice(row_count, rank) for rank in range(world_size)]
        return torch.cat([part[: rows.stop - rows.start] for part, rows in zip(gathered, slices, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[get_local_slice(len(gradient))] * get_world_size(), None


@torch.no_grad()
def all_reduce_mean(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor in place with its mean over the processes."""
    if get_world_size() == 1 or not tensors:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    means = flat.div_(get_world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))


def all_reduce_max(*values: int) -> list[int]:
    """Return each value's maximum over the processes. It runs on the host and does not synchronize a device."""
    if get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result, or raise its error, in every process."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if get_rank() == 0:
        try:
            outcome = [function()]
        except (OsrbenchError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: T = outcome[0]
    return result
