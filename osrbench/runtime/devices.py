"""Device selection and host-to-device copies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from osrbench.errors import ConfigError, TrainingError, format_list
from osrbench.utils.arrays import Array


class BatchLimit(NamedTuple):
    """The number of input values to process at once. On a CPU, they should fit in the cache."""

    cpu: int
    accelerator: int

    def get_element_count(self, device: torch.device) -> int:
        """Return the limit for `device`."""
        return self.cpu if device.type == "cpu" else self.accelerator


def list_cuda_devices() -> list[str]:
    """Return the names of the visible CUDA devices."""
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(device_count)]


def select_device(name: str | None, *, for_inference: bool = False) -> torch.device:
    """Return the named device. The default is a GPU if there is one; under torchrun, this process's own.

    Apple's `mps` has no float64, which the methods' scores need, so it is offered `for_inference` only.
    """
    cuda_devices = list_cuda_devices()
    other_devices = ["mps", "cpu"] if for_inference and torch.backends.mps.is_available() else ["cpu"]
    if name == "cuda" or (not name and cuda_devices):
        selected = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    else:
        selected = name or other_devices[0]
    available = [*cuda_devices, *other_devices]
    if selected not in available:
        raise ConfigError(f"There is no device {name or selected!r} here; choose from {format_list(available)}.")
    return torch.device(selected)


def get_device_name(device: torch.device) -> str:
    """Describe `device` for a run's record."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def to_device(array: Array, device: torch.device) -> Tensor:
    """Copy `array` to `device`. CUDA copies use pinned memory and do not block."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@contextmanager
def wrap_out_of_memory() -> Iterator[None]:
    """Convert a failed allocation on any device to a `TrainingError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch has no exception class for a failed CPU allocation.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise TrainingError(
            "There is too little memory; any checkpoint is intact, so free some and resume, or lower batch_size."
        ) from error
