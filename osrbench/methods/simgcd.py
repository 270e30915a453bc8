"""SimGCD (Wen et al., 2023)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize
from typing_extensions import override

from osrbench.methods.base import Batch, Columns, Losses, Method, MethodContext, Stream, register
from osrbench.methods.discovery import CONTRASTIVE_VIEWS
from osrbench.models.network import L2Normalize
from osrbench.settings import Settings, bounded
from osrbench.tasks import GCD
from osrbench.utils.arrays import Array

STUDENT_TEMPERATURE = 0.1
TEACHER_TEMPERATURES = (0.07, 0.04)  # At the start and after the warm-up.
TEACHER_WARMUP_FRACTION = 30 / 200
SUPERVISED_TEMPERATURE = 0.07
PROJECTION_DIM = 256


@dataclass(frozen=True)
class SimGCDSettings(Settings):
    """The settings of SimGCD.

    Attributes:
        supervised_weight: The weight of the two labelled terms. The others have the rest.
        entropy_weight: The weight of the term that spreads the predictions over all classes. The paper has 4 for
            CIFAR-100, 2 for CUB and 1 elsewhere.
        hidden_width: The dimension of the projector's hidden layers.
    """

    supervised_weight: float = bounded(0.35, 0, 1)
    entropy_weight: float = bounded(1.0, 0)
    hidden_width: int = bounded(2048, 1)


@register("simgcd")
class SimGCD(Method):
    """Contrastive features, and prototypes for all classes that are trained by self-distillation (Wen et al., 2023)."""

    task: ClassVar = GCD.name
    defaults: ClassVar = SimGCDSettings()
    settings: SimGCDSettings

    def __init__(self, settings: SimGCDSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.network.classifier.requires_grad_(False)  # The known classes' prototypes replace it.
        num_features, width = context.network.num_features, settings.hidden_width
        layers = nn.Linear(num_features, width), nn.Linear(width, width), nn.Linear(width, PROJECTION_DIM)
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.projector = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes = nn.Linear(num_features, context.num_classes + context.num_novel_classes, bias=False)

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {subset: self.stream(subset, *CONTRASTIVE_VIEWS) for subset in ("labelled", "unlabelled")}

    def forward_heads(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unit-norm projections, shape (N, 256), and the cosines to the prototypes, shape (N, n_classes)."""
        features = self.network.body(images)
        return normalize(self.projector(features)), linear(normalize(features), normalize(self.prototypes.weight))

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        views = [stream.views[index] for index in range(2) for stream in (labelled, unlabelled)]
        # Both have the shape (view, sample, ...), with the labelled samples first.
        projections, cosines = (values.unflatten(0, (2, -1)) for values in self.forward_heads(torch.cat(views)))
        labelled_count = len(labelled.labels)
        labels = labelled.labels.repeat(2)
        images = torch.arange(projections.shape[1], device=labels.device).repeat(2)

        logits = cosines / STUDENT_TEMPERATURE
        teacher_temperature = self._get_teacher_temperature(batch.clock.epoch.to(cosines.dtype))
        other_view_targets = (cosines.detach() / teacher_temperature).softmax(2).flip(0)
        mean_probabilities = logits.softmax(2).mean((0, 1))
        terms = {
            "classification": cross_entropy(logits[:, :labelled_count].flatten(0, 1), labels),
            "supervised_contrastive": compute_contrastive_loss(
                projections[:, :labelled_count].flatten(0, 1), labels, SUPERVISED_TEMPERATURE
            ),
            "contrastive": compute_contrastive_loss(projections.flatten(0, 1), images, temperature=1.0),
            "distillation": cross_entropy(logits.flatten(0, 1), other_view_targets.flatten(0, 1)),
            "entropy": (mean_probabilities * (mean_probabilities * cosines.shape[2]).log()).sum(),
        }
        self.log_losses(terms)
        weight = self.settings.supervised_weight
        unsupervised = terms["contrastive"] + terms["distillation"] + self.settings.entropy_weight * terms["entropy"]
        return Losses(weight * (terms["classification"] + terms["supervised_contrastive"]), (1 - weight) * unsupervised)

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        features = normalize(self.network.body(images))
        logits = linear(features, self._get_logit_weights())
        return {"features": features, "logits": logits[:, : self.context.num_classes], "cluster": logits.argmax(1)}

    @override
    def get_feature_norm(self) -> nn.Module:
        return L2Normalize()

    @override
    def postprocess_outputs(
        self, outputs: Mapping[str, Columns], labels: Array
    ) -> tuple[Mapping[str, Columns], Columns]:
        weight = self._get_logit_weights()[: self.context.num_classes].detach().cpu().numpy()
        return outputs, {"weight": weight, "bias": np.zeros(len(weight), weight.dtype)}

    def _get_logit_weights(self) -> Tensor:
        return normalize(self.prototypes.weight) / STUDENT_TEMPERATURE

    def _get_teacher_temperature(self, epoch: Tensor) -> Tensor:
        start, end = TEACHER_TEMPERATURES
        last_warmup_epoch = max(1, round(TEACHER_WARMUP_FRACTION * self.context.epochs) - 1)
        return start + (end - start) * (epoch / last_warmup_epoch).clamp(max=1)


def compute_contrastive_loss(projections: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Compute the mean negative log-probability of each row's other rows of the same label, among all other rows."""
    is_self = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    log_probabilities = (projections @ projections.T / temperature).masked_fill(is_self, -math.inf).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~is_self
    return -(log_probabilities.masked_fill(~is_positive, 0).sum(1) / is_positive.sum(1)).mean()
