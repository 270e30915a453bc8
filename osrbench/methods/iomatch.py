"""IOMatch (Li et al., 2023)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods.alignment import DistributionAlignment
from osrbench.methods.base import Batch, Losses, Method, MethodContext, Stream, freeze_batch_norm_stats, register
from osrbench.methods.graph import compute_graph_loss
from osrbench.methods.one_vs_all import compute_one_vs_all_loss, compute_one_vs_all_probabilities
from osrbench.models.network import build_mlp, build_xavier_linear
from osrbench.settings import Settings, bounded

EMBEDDING_DIM = 128
ALIGNMENT_QUEUE_LENGTH = 128

ROTATION_COUNT = 4


@dataclass(frozen=True)
class IOMatchSettings(Settings):
    """The settings of IOMatch.

    Attributes:
        closed_threshold: The confidence from which a closed-set pseudo-label is used.
        open_threshold: The confidence from which an open-set target is used.
        one_vs_all_weight: The weight of the one-vs-all loss.
        inlier_weight: The weight of the closed-set pseudo-label loss.
        open_weight: The weight of the open-set loss.
        graph_weight: The weight of the contrastive graph loss.
        rotation_weight: The weight of the rotation prediction loss.
        ramp_start: The number of steps for which the inlier loss is off.
        ramp_steps: The number of steps over which it then rises to its full weight.
        align: Whether to apply distribution alignment.
        by_mask: Whether masked losses are averaged over the selected samples instead of the batch.
    """

    closed_threshold: float = bounded(0.95, 0, 1)
    open_threshold: float = bounded(0.5, 0, 1)
    one_vs_all_weight: float = bounded(1.0, 0)
    inlier_weight: float = bounded(1.0, 0)
    open_weight: float = bounded(1.0, 0)
    graph_weight: float = bounded(0.0, 0)
    rotation_weight: float = bounded(0.0, 0)
    ramp_start: int = bounded(0, 0)
    ramp_steps: int = bounded(0, 0)
    align: bool = False
    by_mask: bool = False


class IOMatchOutputs(NamedTuple):
    """The heads' outputs, of shapes (N, K), (N, 128), (N, 2K) and (N, K + 1)."""

    logits: Tensor
    embeddings: Tensor
    one_vs_all_logits: Tensor
    open_logits: Tensor


@register("iomatch")
class IOMatch(Method):
    """Trains on inliers and outliers alike, with targets over K + 1 classes (Li et al., 2023)."""

    defaults: ClassVar = IOMatchSettings()
    settings: IOMatchSettings
    own_score = "iomatch"

    def __init__(self, settings: IOMatchSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        num_features, num_classes = context.network.num_features, context.num_classes
        self.projector = build_mlp(num_features, EMBEDDING_DIM)
        self.one_vs_all = build_xavier_linear(EMBEDDING_DIM, 2 * num_classes, bias=False)
        self.open_classifier = build_xavier_linear(EMBEDDING_DIM, num_classes + 1)
        self.align = DistributionAlignment(num_classes, ALIGNMENT_QUEUE_LENGTH) if settings.align else nn.Identity()
        if settings.rotation_weight:
            self.rotation = build_xavier_linear(num_features, ROTATION_COUNT, bias=False)

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak", "strong")}

    def forward_heads(self, images: Tensor) -> IOMatchOutputs:
        """Run the backbone and every head."""
        features, logits = self.network(images)
        embeddings = self.projector(features)
        return IOMatchOutputs(logits, embeddings, self.one_vs_all(embeddings), self.open_classifier(embeddings))

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        targets_only = [] if self.settings.graph_weight else [1]
        results = self.passes(self.forward_heads, *labelled.views, *unlabelled.views, targets_only=targets_only)
        labelled_outputs, weak, strong = (IOMatchOutputs(*result) for result in results)
        terms = self.compute_terms(labelled_outputs, labelled.labels, weak, strong, batch.epoch)
        terms["inlier"] = self._get_inlier_ramp(batch.step) * terms["inlier"]
        supervised, auxiliary = self.combine_terms(terms)
        if self.settings.rotation_weight:
            rotation_loss = self._compute_rotation_loss(unlabelled.views[0][: len(labelled.labels)])
            self.log(rotation_loss=rotation_loss)
            auxiliary = auxiliary + self.settings.rotation_weight * rotation_loss
        return Losses(supervised, auxiliary)

    def compute_terms(
        self, labelled: IOMatchOutputs, labels: Tensor, weak: IOMatchOutputs, strong: IOMatchOutputs, epoch: int
    ) -> dict[str, Tensor]:
        """Compute the unweighted loss terms."""
        with torch.no_grad():
            closed_targets = self.align(weak.logits.softmax(1))
            outlier, inlier = compute_one_vs_all_probabilities(weak.one_vs_all_logits)
            outlier_scores = (closed_targets * outlier).sum(1, keepdim=True)
            open_targets = torch.cat([closed_targets * inlier, outlier_scores], 1)
            is_inlier = outlier_scores[:, 0] < 0.5
            closed_mask = is_inlier & (closed_targets.amax(1) >= self.settings.closed_threshold)
            open_mask = (open_targets.amax(1) >= self.settings.open_threshold) & (epoch > 0)
        terms = {
            "closed": cross_entropy(labelled.logits, labels),
            "one_vs_all": compute_one_vs_all_loss(labelled.one_vs_all_logits, labels),
            "inlier": self._compute_masked_loss(strong.logits, closed_targets, closed_mask),
            "open": self._compute_masked_loss(strong.open_logits, open_targets, open_mask),
            "graph": closed_targets.new_zeros(()),
        }
        if self.settings.graph_weight:
            terms["graph"] = compute_graph_loss(
                normalize(weak.embeddings), normalize(strong.embeddings), closed_targets, is_inlier, epsilon=0
            )
        self.log(mask_rate=closed_mask, open_mask_rate=open_mask)
        self.log_losses(terms)
        return terms

    def combine_terms(self, terms: Mapping[str, Tensor]) -> Losses:
        """Weight and sum the result of `compute_terms`."""
        settings = self.settings
        return Losses(
            supervised=terms["closed"] + settings.one_vs_all_weight * terms["one_vs_all"],
            auxiliary=settings.inlier_weight * terms["inlier"]
            + settings.open_weight * terms["open"]
            + settings.graph_weight * terms["graph"],
        )

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch > 0, self._get_inlier_ramp(step)

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().predict(images)
        one_vs_all_logits = self.one_vs_all(self.projector(outputs["features"]))
        outputs["score:iomatch"] = self.compute_score(outputs["logits"], one_vs_all_logits)
        return outputs

    @staticmethod
    def compute_score(logits: Tensor, one_vs_all_logits: Tensor) -> Tensor:
        """Compute the largest product of a class's probability and its inlier probability."""
        # float32 would round confident samples to a tie at 1.
        inlier = compute_one_vs_all_probabilities(one_vs_all_logits.double()).inlier
        return (logits.double().softmax(1) * inlier).amax(1)

    def _get_inlier_ramp(self, step: int) -> float:
        progress = (step + 1 - self.settings.ramp_start) / max(1, self.settings.ramp_steps)
        return min(1.0, max(0.0, progress))

    def _compute_masked_loss(self, logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        losses = cross_entropy(logits, targets, reduction="none") * mask
        return losses.sum() / mask.sum().clamp(min=1) if self.settings.by_mask else losses.mean()

    def _compute_rotation_loss(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise ConfigError("This budget trains on features, which cannot be rotated; remove rotation_weight.")
        with freeze_batch_norm_stats(self.network):
            features = self.network.body(torch.cat([images.rot90(turns, (2, 3)) for turns in range(ROTATION_COUNT)]))
        return cross_entropy(self.rotation(features), torch.arange(len(features), device=images.device) // len(images))
