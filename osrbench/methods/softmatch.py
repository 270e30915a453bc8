"""SoftMatch (Chen et al., 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.alignment import MovingAverageAlignment
from osrbench.methods.base import Batch, Losses, Method, MethodContext, Stream, register
from osrbench.settings import Settings, bounded

WEIGHT_WIDTH = 2  # The weight's Gaussian is this many times narrower than the confidences'.


@dataclass(frozen=True)
class SoftMatchSettings(Settings):
    """The settings of SoftMatch.

    Attributes:
        memory: The momentum of the running class distribution, and of the confidence's mean and variance.
        consistency_weight: The weight of the unlabelled loss.
    """

    memory: float = bounded(0.999, 0, 1)
    consistency_weight: float = bounded(1.0, 0)


@register("softmatch")
class SoftMatch(Method):
    """Weights each pseudo-label by a truncated Gaussian of its confidence (Chen et al., 2023)."""

    defaults: ClassVar = SoftMatchSettings()
    settings: SoftMatchSettings
    confidence_mean: Tensor
    confidence_variance: Tensor

    def __init__(self, settings: SoftMatchSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.align = MovingAverageAlignment(context.num_classes, settings.memory)
        self.register_buffer("confidence_mean", torch.tensor(1 / context.num_classes))
        self.register_buffer("confidence_variance", torch.tensor(1.0))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak", "strong")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        results = self.passes(self.network, *labelled.views, *unlabelled.views, targets_only=[1])
        labelled_logits, weak_logits, strong_logits = (logits for _, logits in results)
        weights = self._update_weights(self.align(weak_logits.detach().softmax(1)).amax(1))
        pseudo_label_losses = cross_entropy(strong_logits, weak_logits.argmax(1), reduction="none")
        self.log(mask_rate=weights)
        return Losses(
            supervised=cross_entropy(labelled_logits, labelled.labels),
            auxiliary=self.settings.consistency_weight * (weights * pseudo_label_losses).mean(),
        )

    def _update_weights(self, confidences: Tensor) -> Tensor:
        self.confidence_mean.lerp_(confidences.mean(), 1 - self.settings.memory)
        self.confidence_variance.lerp_(confidences.var(), 1 - self.settings.memory)
        shortfalls = (confidences - self.confidence_mean).clamp(max=0)
        variance = self.confidence_variance.clamp(min=1e-12) / WEIGHT_WIDTH**2
        return torch.exp(-shortfalls.square() / (2 * variance))
