"""SimMatch (Zheng et al., 2022)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from typing_extensions import override

from osrbench.methods.alignment import DistributionAlignment
from osrbench.methods.base import Batch, Losses, Method, MethodContext, Stream, register
from osrbench.methods.graph import AveragedProjector
from osrbench.methods.state import find_last_occurrences
from osrbench.settings import Settings, bounded

ALIGNMENT_QUEUE_LENGTH = 32
BANK_TEMPERATURE = 0.1


@dataclass(frozen=True)
class SimMatchSettings(Settings):
    """The settings of SimMatch.

    Attributes:
        threshold: The confidence from which a pseudo-label is used.
        smoothing: The weight of the similar labelled images' classes in a pseudo-label.
        instance_weight: The weight of the loss on the similarities to the labelled images.
        embedding_width: The projector's output dimension.
    """

    threshold: float = bounded(0.95, 0, 1)
    smoothing: float = bounded(0.1, 0, 1)
    instance_weight: float = bounded(1.0, 0)
    embedding_width: int = bounded(128, 1)


@register("simmatch")
class SimMatch(Method):
    """Two views must agree on their class and on their similarity to each labelled image (Zheng et al., 2022)."""

    defaults: ClassVar = SimMatchSettings()
    settings: SimMatchSettings
    uses_teacher: ClassVar = True
    # One entry for each labelled sample.
    bank_embeddings: Tensor
    bank_labels: Tensor

    def __init__(self, settings: SimMatchSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.projector = AveragedProjector(context.network.num_features, settings.embedding_width)
        self.align = DistributionAlignment(context.num_classes, ALIGNMENT_QUEUE_LENGTH)
        bank_size = context.subset_sizes["labelled"]
        self.register_buffer("bank_embeddings", normalize(torch.randn(bank_size, settings.embedding_width)))
        self.register_buffer("bank_labels", torch.zeros(bank_size, dtype=torch.int64))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak", "strong")}

    def forward_heads(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, shape (N, K), and the unit-norm embeddings, shape (N, embedding_width)."""
        features, logits = self.network(images)
        return logits, self.projector(features)

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        (labelled_logits, _), (weak_logits, weak_embeddings), (strong_logits, strong_embeddings) = self.passes(
            self.forward_heads, *labelled.views, *unlabelled.views, targets_only=[1]
        )
        targets = self.align(weak_logits.detach().softmax(1))
        instance_loss = targets.new_zeros(())
        if batch.epoch > 0:
            scaled_bank = self.bank_embeddings.T / BANK_TEMPERATURE  # A copy, as the bank changes before backward.
            similarities = (weak_embeddings.detach() @ scaled_bank).softmax(1)
            instance_targets = normalize(similarities * targets[:, self.bank_labels], p=1, eps=1e-30)
            instance_loss = cross_entropy(strong_embeddings @ scaled_bank, instance_targets)
            classes = torch.arange(targets.shape[1], device=targets.device)
            class_similarities = similarities @ (self.bank_labels[:, None] == classes).to(targets.dtype)
            targets = targets.lerp(class_similarities, self.settings.smoothing)
        mask = targets.amax(1) >= self.settings.threshold
        pseudo_label_loss = (cross_entropy(strong_logits, targets, reduction="none") * mask).mean()

        _, teacher_embeddings = self.run_teacher(lambda teacher: teacher.forward_heads(*labelled.views))
        last_rows = find_last_occurrences(labelled.indices, len(self.bank_labels))
        self.bank_embeddings[labelled.indices] = teacher_embeddings[last_rows]
        self.bank_labels[labelled.indices] = labelled.labels

        self.log(pseudo_label_loss=pseudo_label_loss, instance_loss=instance_loss, mask_rate=mask)
        return Losses(
            supervised=cross_entropy(labelled_logits, labelled.labels),
            auxiliary=pseudo_label_loss + self.settings.instance_weight * instance_loss,
        )

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch > 0
