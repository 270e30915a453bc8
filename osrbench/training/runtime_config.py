"""How a step is computed: its precision, compilation and data parallelism. Methods see none of these."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods import Method
from osrbench.runtime import distributed
from osrbench.settings import Settings, bounded, one_of

MIN_STEPS_TO_COMPILE = 5000  # Compiling takes up to a minute.


@dataclass(frozen=True)
class RuntimeConfig(Settings):
    """The settings that do not change the budget.

    Attributes:
        precision: The backbone's precision during training. "auto" is bfloat16 on a GPU that supports it.
        compile: Whether to compile the backbone. The default is true for a long run on such a GPU.
        replay: Whether to replay steps from a CUDA graph. The default is true wherever that is possible.
        checkpoint_seconds: The time between checkpoints.
    """

    precision: str = one_of("auto", "float32", "bfloat16")
    compile: bool | None = None
    replay: bool | None = None
    checkpoint_seconds: float = bounded(120.0, 0)

    def resolve(self, device: torch.device, total_steps: int) -> Self:
        """Return a copy with the defaults of `precision` and `compile` decided for this run."""
        if self.replay and not _is_single_gpu_process(device):
            raise ConfigError(f"replay=true is for one process on a GPU, got the device {device}; remove it.")
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = self.precision
        if precision == "auto":
            precision = "bfloat16" if has_bfloat16 else "float32"
        should_compile = self.compile
        if should_compile is None:
            can_compile = has_bfloat16 and _is_single_gpu_process(device) and _has_compilers()
            should_compile = can_compile and total_steps >= MIN_STEPS_TO_COMPILE
        return replace(self, precision=precision, compile=should_compile)

    def should_use_cuda_graph(self, method: Method, device: torch.device) -> bool:
        """Return whether to replay steps. A third-party method must define `phase` itself, and not inherit it."""
        method_class = type(method)
        declares_phases = method_class.__module__.startswith("osrbench.methods.") or "phase" in vars(method_class)
        if self.replay and not declares_phases:
            raise ConfigError(
                f"{method_class.__name__} needs a `phase` of its own to be replayed; write one, or remove replay."
            )
        return self.replay is not False and declares_phases and _is_single_gpu_process(device)

    def prepare_model(self, method: Method, device: torch.device) -> None:
        """Wrap the method's backbone for mixed precision and data parallelism."""
        backbone = method.network.body
        if device.type == "cuda" and distributed.get_world_size() > 1:
            backbone = nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
        method.network.body = DistributedBackbone(backbone, use_bfloat16=self.precision == "bfloat16")


class DistributedBackbone(nn.Module):
    """Runs a backbone on this process's slice of each batch, and gathers the features of all rows.

    Heads, losses and a method's state therefore see the whole batch in float32, and are equal in every process.
    """

    def __init__(self, layers: nn.Module, *, use_bfloat16: bool) -> None:
        super().__init__()
        self.layers = layers
        self.use_bfloat16 = use_bfloat16
        self.world_size = distributed.get_world_size()

    def forward(self, images: Tensor) -> Tensor:
        """Return the features of the whole batch, shape (N, num_features)."""
        if self.world_size == 1 or len(images) < 2 * self.world_size:  # Batch norm needs two rows in each process.
            return self._compute_features(images)
        local_features = self._compute_features(images[distributed.get_local_slice(len(images))])
        return distributed.all_gather_with_grad(local_features, len(images))

    @override
    def compile(self, **options: Any) -> None:
        """Compile one graph for each forward pass. A single graph for all would be crossed by every backward pass."""
        self._compute_features = torch.compile(self._compute_features, dynamic=False, **options)  # type: ignore[method-assign]

    def _compute_features(self, images: Tensor) -> Tensor:
        use_autocast = self.use_bfloat16 and self.training
        with torch.autocast(images.device.type, torch.bfloat16) if use_autocast else nullcontext():
            features: Tensor = self.layers(images)
        return features.to(torch.promote_types(images.dtype, torch.float32))


def allow_repeated_backward() -> AbstractContextManager[object]:
    """Keep a compiled backward pass from reusing the buffers that GGR's second backward pass needs."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)  # type: ignore[no-any-return]


def _has_compilers() -> bool:
    """Return whether Triton is installed, with the C compiler that it builds its launchers with."""
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return find_spec("triton") is not None and any(map(shutil.which, c_compilers))


def _is_single_gpu_process(device: torch.device) -> bool:
    return device.type == "cuda" and distributed.get_world_size() == 1
