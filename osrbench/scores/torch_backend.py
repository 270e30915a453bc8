"""The rules' kernels on a PyTorch device."""

import array_api_compat.torch
import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from osrbench.runtime.devices import select_device
from osrbench.scores.backend import ArrayBackend
from osrbench.utils.arrays import Array

MAX_FREE_MEMORY_FRACTION = 0.5
REDUCED_EPSILONS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


class TorchBackend(ArrayBackend):
    """PyTorch on the named device."""

    xp = array_api_compat.torch

    def __init__(self, device: str | None) -> None:
        self._device = select_device(device)

    @property
    @override
    def float32_epsilon(self) -> float:
        library = torch.backends.cuda if self._device.type == "cuda" else torch.backends.mkldnn
        return REDUCED_EPSILONS.get(library.matmul.fp32_precision, super().float32_epsilon)

    @override
    def to_device(self, array: Array | Tensor, dtype: str | None = None) -> Tensor:
        tensor = array if isinstance(array, Tensor) else torch.tensor(np.ascontiguousarray(array), device=self._device)
        return tensor if dtype is None else tensor.to(getattr(torch, dtype))

    @override
    def to_numpy(self, array: Tensor) -> Array:
        return array.cpu().numpy()

    @override
    def can_hold(self, byte_count: int) -> bool:
        if self._device.type != "cuda":
            return True
        return byte_count < MAX_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(self._device)[0]

    @override
    def find_largest(self, values: Tensor, count: int) -> Tensor:
        return values.topk(min(count, values.shape[1]), sorted=False).indices

    @override
    def take_columns(self, values: Tensor, columns: Tensor) -> Tensor:
        return values.gather(1, columns)
