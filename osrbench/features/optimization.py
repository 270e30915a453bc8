"""Making a frozen network faster, by changes whose effect on its outputs is at the level of rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from osrbench.errors import make_unknown_name_error

PRECISIONS = ("auto", "float32", "bfloat16")
FOLDING_TOLERANCE = 1e-3  # On the outputs, relative to their norm.


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and (torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported())


def should_use_bfloat16(precision: str, device: torch.device) -> bool:
    """Resolve `precision`. "auto" is bfloat16 where it is native, unless the caller has asked PyTorch for IEEE."""
    if precision not in PRECISIONS:
        raise make_unknown_name_error("`precision` named", precision, PRECISIONS)
    if precision != "auto":
        return precision == "bfloat16"
    return has_native_bfloat16(device) and getattr(torch.backends, "fp32_precision", "none") != "ieee"


def autocast_bfloat16(device: torch.device, *, enabled: bool) -> AbstractContextManager[Any]:
    """Run matrix products and convolutions in bfloat16, if `enabled`."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


@torch.no_grad()
def fold_batch_norms(network: nn.Module, example: Tensor, forward: Callable[[Tensor], Tensor]) -> None:
    """Merge each batch norm of a frozen `network` into the convolution before it, unless that changes its output.

    Args:
        network: The model, in evaluation mode. It is modified.
        example: A batch of inputs with which to find the pairs.
        forward: Runs `network` on such a batch.
    """
    pairs, expected = _trace_pairs(network, example, forward)
    parents = {child: (parent, name) for parent in network.modules() for name, child in parent.named_children()}
    originals = {convolution: (convolution.weight, convolution.bias) for convolution in pairs}
    for convolution, norm in pairs.items():
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        setattr(*parents[norm], getattr(norm, "act", nn.Identity()))  # timm's norms include their activation.
    if pairs and (forward(example) - expected).norm() > FOLDING_TOLERANCE * expected.norm():
        for convolution, norm in pairs.items():  # Something else also reads a convolution's output.
            convolution.weight, convolution.bias = originals[convolution]
            setattr(*parents[norm], norm)


def _trace_pairs(
    network: nn.Module, example: Tensor, forward: Callable[[Tensor], Tensor]
) -> tuple[dict[nn.Conv2d, Any], Tensor]:
    """Return the batch norm that directly follows each convolution, and the network's output."""
    pairs = {}
    last_convolution: Any = None
    last_output: Tensor | None = None

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_convolution, last_output
        if isinstance(layer, nn.Conv2d):
            last_convolution, last_output = layer, output
        elif inputs[0] is last_output and layer.running_mean is not None:
            pairs[last_convolution] = layer

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    try:
        return pairs, forward(example)
    finally:
        for hook in hooks:
            hook.remove()
