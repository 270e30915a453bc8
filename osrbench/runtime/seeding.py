"""Stateless random streams: each generator is a function of a seed, a stream name and a counter."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def make_generator(seed: int, stream: str, counter: int) -> np.random.Generator:
    """Create the NumPy generator for one step, or one epoch, of a named stream."""
    return np.random.default_rng([seed, zlib.crc32(stream.encode()), counter])


def seed_torch(seed: int, stream: str, counter: int = 0) -> None:
    """Seed PyTorch's global generators, which draw initial weights and dropout masks."""
    torch_seed = int(make_generator(seed, stream, counter).integers(2**63))
    torch.default_generator.manual_seed(torch_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(torch_seed)


@contextmanager
def deterministic_mode(device: torch.device) -> Iterator[None]:
    """Use cuDNN's deterministic kernels, and restore the caller's generator states afterwards."""
    cuda_indices = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    cudnn = torch.backends.cudnn  # Its `flags` would also overwrite the caller's precision settings.
    previous_flags = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.random.fork_rng(cuda_indices):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = previous_flags
