"""Training with, or against, every rank of a taxonomy (Lang et al., 2024). Heads cover the known taxa only."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods.base import Batch, Losses, MethodContext, register
from osrbench.methods.standard import Standard, StandardSettings
from osrbench.settings import bounded, one_of


@dataclass(frozen=True)
class AdversarialSettings(StandardSettings):
    """The settings of hierarchy-adversarial training.

    Attributes:
        alpha: The strength of the gradient reversal at the end of training. It rises linearly from 0.
        reversal: Whether the gradient is reversed again at each rank, or once for all ranks.
    """

    alpha: float = bounded(0.25, 0)
    reversal: str = one_of("chained", "shared")


@register("hierarchy-supportive")
class HierarchySupportive(Standard):
    """The mean cross-entropy over the classes and every rank above them."""

    taxa: Tensor  # Shape (n_ranks, K): each class's taxon at each coarse rank.

    def __init__(self, settings: StandardSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        if not context.ancestor_taxa:
            raise ConfigError("This method needs ranks above the classes; build the split with a `taxonomy`.")
        num_features = context.network.num_features
        self.coarse = nn.ModuleList(nn.Linear(num_features, int(taxa.max()) + 1) for taxa in context.ancestor_taxa)
        self.register_buffer("taxa", torch.from_numpy(np.stack(context.ancestor_taxa)))

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled = batch.streams["labelled"]
        features, logits = self.network(*labelled.views)
        coarse_losses = []
        for level, (head, taxa) in enumerate(zip(self.coarse, self.taxa, strict=True), start=1):
            head_logits = head(self.apply_gradient_reversal(features, level, batch.clock.epoch))
            coarse_losses.append(self.compute_cross_entropy(head_logits, taxa[labelled.labels]))
        rank_count = len(self.coarse) + 1
        return Losses(
            supervised=self.compute_cross_entropy(logits, labelled.labels) / rank_count,
            auxiliary=torch.stack(coarse_losses).sum() / rank_count,
        )

    def apply_gradient_reversal(self, features: Tensor, level: int, epoch: Tensor) -> Tensor:
        """Return the input of the head that is `level` ranks above the classes. Here, nothing is reversed."""
        return features


@register("hierarchy-adversarial")
class HierarchyAdversarial(HierarchySupportive):
    """Heads learn the coarse ranks, while a reversed gradient removes those ranks from the features."""

    defaults: ClassVar = AdversarialSettings()

    @override
    def apply_gradient_reversal(self, features: Tensor, level: int, epoch: Tensor) -> Tensor:
        alpha = features.new_full((), self.settings.alpha) * epoch / self.context.epochs
        reversal_count = level if self.settings.reversal == "chained" else 1
        gradient_scale: Tensor = (-alpha) ** reversal_count
        return features.detach() + gradient_scale * (features - features.detach())
