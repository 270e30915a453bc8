"""Using features without training them: the base class of the untrained baselines, and the linear probe."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from torch import Tensor, nn
from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods.base import Columns, Method, MethodContext, Stream
from osrbench.models.linear_probe import fit_linear_probe
from osrbench.settings import Settings
from osrbench.utils.arrays import Array

MAX_INPUT_DIM = 4096


class FrozenMethod(Method):
    """Uses a pretrained body as it is or, without one, the inputs themselves, which are frozen features or pixels."""

    fits_on_outputs: ClassVar = True

    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        if not self.network.is_pretrained:
            self.network.body = _FlattenSmallInputs()

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {}


def add_probe_logits(
    method: Method, outputs: Mapping[str, Columns], labels: Array
) -> tuple[dict[str, Columns], Columns]:
    """Fit a probe on the labelled features, and return the outputs with its logits, and its `weight` and `bias`."""
    device = method.network.classifier.weight.device
    head = fit_linear_probe(outputs["labelled"]["features"], labels, method.context.num_classes, device)
    probed_outputs: dict[str, Columns] = {
        subset: {**columns, "logits": head.compute_logits(columns["features"]).astype(np.float32)}
        for subset, columns in outputs.items()
    }
    return probed_outputs, head._asdict()


class _FlattenSmallInputs(nn.Flatten):
    def forward(self, inputs: Tensor) -> Tensor:
        if inputs[0].numel() > MAX_INPUT_DIM:
            raise ConfigError("This method trains nothing, so it needs pretrained features; use `budget=last-block`.")
        return inputs.flatten(1)
