"""CoMatch (Li et al., 2021)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.alignment import DistributionAlignment
from osrbench.methods.base import Batch, Losses, Method, MethodContext, Stream, register
from osrbench.methods.graph import AveragedProjector, compute_graph_loss
from osrbench.methods.state import enqueue_rows
from osrbench.settings import Settings, bounded

ALIGNMENT_QUEUE_LENGTH = 32
MEMORY_TEMPERATURE = 0.2


@dataclass(frozen=True)
class CoMatchSettings(Settings):
    """The settings of CoMatch.

    Attributes:
        threshold: The confidence from which a pseudo-label is used.
        smoothing: The weight of the similar samples' pseudo-labels in a sample's own.
        graph_weight: The weight of the contrastive graph loss.
        embedding_width: The projector's output dimension.
        queue_batches: The length of the memory, in batches.
    """

    threshold: float = bounded(0.95, 0, 1)
    smoothing: float = bounded(0.1, 0, 1)
    graph_weight: float = bounded(1.0, 0)
    embedding_width: int = bounded(64, 1)
    queue_batches: int = bounded(5, 1)


@register("comatch")
class CoMatch(Method):
    """Pseudo-labels and embeddings regularize each other, through a memory and a graph (Li et al., 2021)."""

    defaults: ClassVar = CoMatchSettings()
    settings: CoMatchSettings
    queue_embeddings: Tensor
    queue_targets: Tensor

    def __init__(self, settings: CoMatchSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.projector = AveragedProjector(context.network.num_features, settings.embedding_width)
        self.align = DistributionAlignment(context.num_classes, ALIGNMENT_QUEUE_LENGTH)
        queue_length = settings.queue_batches * sum(context.batch_sizes.values())
        self.register_buffer("queue_embeddings", torch.zeros(queue_length, settings.embedding_width))
        self.register_buffer("queue_targets", torch.zeros(queue_length, context.num_classes))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {
            "labelled": self.stream("labelled", "weak"),
            "unlabelled": self.stream("unlabelled", "weak", "strong", "strong"),
        }

    def forward_heads(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, shape (N, K), and the unit-norm embeddings, shape (N, embedding_width)."""
        features, logits = self.network(images)
        return logits, self.projector(features)

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        results = self.passes(self.forward_heads, *labelled.views, *unlabelled.views, targets_only=[1])
        labelled_logits, weak_logits, strong_logits, _ = (logits for logits, _ in results)
        labelled_embeddings, weak_embeddings, *strong_embeddings = (embeddings for _, embeddings in results)

        with torch.no_grad():
            targets = aligned = self.align(weak_logits.softmax(1))
            if batch.epoch > 0:
                attention = (weak_embeddings @ self.queue_embeddings.T / MEMORY_TEMPERATURE).softmax(1)
                targets = aligned.lerp(attention @ self.queue_targets, self.settings.smoothing)
            one_hot_labels = torch.zeros_like(labelled_logits).scatter_(1, labelled.labels[:, None], 1.0)
            enqueue_rows(self.queue_embeddings, torch.cat([weak_embeddings, labelled_embeddings]))
            enqueue_rows(self.queue_targets, torch.cat([aligned, one_hot_labels]))

        mask = targets.amax(1) >= self.settings.threshold
        pseudo_label_loss = (cross_entropy(strong_logits, targets, reduction="none") * mask).mean()
        graph_loss = compute_graph_loss(strong_embeddings[0], strong_embeddings[1], targets)
        self.log(pseudo_label_loss=pseudo_label_loss, graph_loss=graph_loss, mask_rate=mask)
        return Losses(
            supervised=cross_entropy(labelled_logits, labelled.labels),
            auxiliary=pseudo_label_loss + self.settings.graph_weight * graph_loss,
        )

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch > 0
