"""Rules that are defined by a gradient."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.settings import bounded
from osrbench.utils.arrays import Array


@register("gradnorm")
@dataclass(frozen=True)
class GradNorm(Rule):
    """The L1 norm of the head weight's gradient of the KL divergence from a uniform softmax (Huang et al., 2021).

    That gradient is an outer product, so its norm is the product of two norms, and needs no backward pass.
    """

    temperature: float = bounded(1.0, 0, strict=True)

    needs: ClassVar = ("logits", "features")

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        probabilities = inputs.with_temperature(self.temperature).probabilities
        logit_gradients = (probabilities - 1 / probabilities.shape[1]) / self.temperature
        return np.asarray(np.abs(logit_gradients).sum(axis=1) * inputs.feature_l1_norms)


@register("odin")
@dataclass(frozen=True)
class ODIN(Rule):
    """The largest softmax probability after a step that raises it in the image (Liang et al., 2018), as log-odds.

    It needs the model itself, and takes about three times as long as a forward pass.

    Attributes:
        temperature: The softmax temperature.
        epsilon: The step for each pixel, on a scale on which pixels lie in [0, 1].
    """

    temperature: float = bounded(1000.0, 0, strict=True)
    epsilon: float = bounded(0.0014, 0)

    needs: ClassVar = ("model",)

    @property
    @override
    def in_log_odds(self) -> bool:
        return True
