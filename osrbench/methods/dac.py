"""Diversify and Conquer (Kong et al., 2025)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, MethodContext, Stream, register
from osrbench.methods.fixmatch import compute_pseudo_label_loss, is_confident
from osrbench.methods.state import find_last_occurrences
from osrbench.metrics.otsu import OTSU_BINS, find_otsu_bin
from osrbench.models.network import build_mlp, build_xavier_linear
from osrbench.settings import Settings, bounded, one_of

EPSILON = 1e-8
QUEUE_TEMPERATURE = 0.1
WEIGHT_EXPONENT = 1.5


@dataclass(frozen=True)
class DACSettings(Settings):
    """The settings of DAC.

    Attributes:
        heads: The number of heads in the committee.
        embedding_width: The projector's output dimension.
        threshold: The confidence from which a pseudo-label is used.
        diversity_weight: The weight of the heads' mutual information.
        distillation_weight: The weight of the open-set distillation loss.
        memory: The momentum of each sample's inlier weight.
        queue_batches: The length of the embedding queue, in batches.
        weighting: Whether inlier weights scale the pseudo-label loss or mask it.
        joint: Whether the inlier weight also includes the committee's confidence.
    """

    heads: int = bounded(10, 2)
    embedding_width: int = bounded(128, 1)
    threshold: float = bounded(0.95, 0, 1)
    diversity_weight: float = bounded(0.05, 0)
    distillation_weight: float = bounded(1.5, 0)
    memory: float = bounded(0.9, 0, 1)
    queue_batches: int = bounded(256, 1)
    weighting: str = one_of("soft", "hard")
    joint: bool = False


class DACOutputs(NamedTuple):
    """The heads' outputs, of shapes (N, K), (N, embedding_width) and (N, heads, K)."""

    logits: Tensor
    embeddings: Tensor
    head_logits: Tensor


@register("dac")
class DAC(Method):
    """Diversify and conquer: a committee of heads is trained to disagree on outliers (Kong et al., 2025)."""

    defaults: ClassVar = DACSettings()
    settings: DACSettings
    own_score = "dac"
    # One value for each unlabelled sample.
    agreements: Tensor
    confidences: Tensor
    weights: Tensor
    queue_embeddings: Tensor
    queue_targets: Tensor

    def __init__(self, settings: DACSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.norm = nn.LayerNorm(context.network.num_features)
        self.projector = build_mlp(context.network.num_features, settings.embedding_width)
        self.committee = build_xavier_linear(settings.embedding_width, settings.heads * context.num_classes)
        for name in ("agreements", "confidences", "weights"):
            self.register_buffer(name, torch.zeros(context.subset_sizes["unlabelled"]))
        queue_length = settings.queue_batches * context.batch_sizes["unlabelled"]
        self.register_buffer("queue_embeddings", normalize(torch.randn(queue_length, settings.embedding_width)))
        self.register_buffer("queue_targets", torch.zeros(queue_length, context.num_classes + 1))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {
            "labelled": self.stream("labelled", "weak", "weak"),
            "unlabelled": self.stream("unlabelled", "weak", "strong"),
        }

    def forward_heads(self, images: Tensor) -> DACOutputs:
        """Run the backbone and every head."""
        features = self.norm(self.network.body(images))
        return DACOutputs(
            self.network.classifier(features), normalize(self.projector(features)), self._compute_head_logits(features)
        )

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        settings = self.settings
        results = self.passes(self.forward_heads, torch.cat(labelled.views), *unlabelled.views)
        labelled_outputs, weak, strong = (DACOutputs(*result) for result in results)
        labels = labelled.labels.repeat(2)
        head_loss = cross_entropy(labelled_outputs.head_logits.flatten(0, 1), labels.repeat_interleave(settings.heads))
        supervised = cross_entropy(labelled_outputs.logits, labels) + head_loss

        head_probabilities = weak.head_logits.softmax(2)
        head_consistency = compute_pseudo_label_loss(
            weak.head_logits.flatten(0, 1), strong.head_logits.flatten(0, 1), settings.threshold
        ).mean()
        diversity = _compute_mutual_information(head_probabilities)
        self.log(head_loss=head_loss, head_consistency_loss=head_consistency, diversity_loss=diversity)
        auxiliary = head_consistency + settings.diversity_weight * diversity
        open_targets, inlier_weights = self._update_open_targets(
            unlabelled.indices, head_probabilities.detach(), weak.logits.detach().softmax(1)
        )
        if batch.epoch > 0:
            # Both queues are read through copies, because they are overwritten before the backward pass.
            attention = (strong.embeddings @ (self.queue_embeddings / QUEUE_TEMPERATURE).T).softmax(1)
            retrieved_targets = (attention @ self.queue_targets.clone()).clamp(min=1e-30)
            pseudo_label_losses = compute_pseudo_label_loss(weak.logits, strong.logits, settings.threshold)
            pseudo_label_loss = (pseudo_label_losses * inlier_weights).mean()
            distillation = -(open_targets * retrieved_targets.log()).sum(1).mean()
            self.log(pseudo_label_loss=pseudo_label_loss, distillation_loss=distillation, inlier_weight=inlier_weights)
            self.log(mask_rate=is_confident(weak.logits, settings.threshold))
            auxiliary = auxiliary + pseudo_label_loss + settings.distillation_weight * distillation
        slot = (batch.clock.step % settings.queue_batches)[None]
        for queue, values in ((self.queue_embeddings, weak.embeddings.detach()), (self.queue_targets, open_targets)):
            queue.view(-1, *values.shape).index_copy_(0, slot, values[None])
        return Losses(supervised, auxiliary)

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch > 0

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        features = self.norm(self.network.body(images))
        score = compute_head_agreement(self._compute_head_logits(features).softmax(2)).double()
        return {"features": features, "logits": self.network.classifier(features), "score:dac": score}

    @override
    def get_feature_norm(self) -> nn.Module:
        return self.norm

    def _compute_head_logits(self, features: Tensor) -> Tensor:
        """Run the committee, which trains the projector but not the backbone."""
        logits: Tensor = self.committee(self.projector(features.detach()))
        return logits.view(len(features), self.settings.heads, -1)

    def _update_open_targets(
        self, indices: Tensor, head_probabilities: Tensor, probabilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the per-sample state, and return targets over K + 1 classes and each sample's loss weight."""
        last_rows = find_last_occurrences(indices, len(self.weights))
        self.agreements[indices] = compute_head_agreement(head_probabilities)[last_rows]
        self.confidences[indices] = head_probabilities.mean(1).amax(1)[last_rows]
        inlier_scores = _min_max_scale(self.agreements, indices)
        if self.settings.joint:
            inlier_scores = inlier_scores * _min_max_scale(self.confidences, indices)
        weights = inlier_scores.lerp(self.weights[indices], self.settings.memory)
        self.weights[indices] = weights
        targets = torch.cat([weights[:, None] * probabilities, (1 - weights[:, None]).abs()], 1)
        threshold = _compute_otsu_threshold(self.weights)
        if self.settings.weighting == "hard":
            return targets, weights >= threshold
        return targets, ((weights / (threshold + EPSILON)) ** WEIGHT_EXPONENT).clamp(max=1)


def compute_head_agreement(head_probabilities: Tensor) -> Tensor:
    """Compute exp(-mean absolute difference between two heads' probabilities), from shape (N, heads, K) to (N,)."""
    head_count = head_probabilities.shape[1]
    # After sorting, the sum over all pairs is a weighted sum over the heads.
    rank_weights = torch.arange(
        1 - head_count, head_count, 2, device=head_probabilities.device, dtype=head_probabilities.dtype
    )
    return torch.exp(-2 * (head_probabilities.sort(1).values.mean(2) @ rank_weights) / head_count**2)


def _compute_mutual_information(head_probabilities: Tensor) -> Tensor:
    """Average the mutual information over the pairs of heads for which it is not 0."""
    sample_count, head_count, class_count = head_probabilities.shape
    min_probability = torch.finfo(head_probabilities.dtype).tiny ** 0.5
    first_heads, second_heads = torch.triu_indices(head_count, head_count, 1, device=head_probabilities.device)
    all_joints = head_probabilities.flatten(1).T @ head_probabilities.flatten(1) / sample_count
    joints = all_joints.view(head_count, class_count, head_count, class_count)[first_heads, :, second_heads]
    log_marginals = head_probabilities.mean(0).clamp(min=min_probability).log()
    log_ratios = (
        joints.clamp(min=min_probability).log()
        - log_marginals[first_heads, :, None]
        - log_marginals[second_heads, None]
    )
    pair_information = (joints * log_ratios).sum((1, 2))
    return pair_information.sum() / (pair_information != 0).sum().clamp(min=1)


def _min_max_scale(values: Tensor, indices: Tensor) -> Tensor:
    low, high = values.aminmax()
    return (values[indices] - low) / (high - low + EPSILON)


def _compute_otsu_threshold(values: Tensor) -> Tensor:
    """Compute Otsu's threshold without synchronizing the device."""
    low, high = values.aminmax()
    bins = ((values - low) / (high - low).clamp(min=1e-30) * OTSU_BINS).long().clamp(0, OTSU_BINS - 1)
    counts = values.new_zeros(OTSU_BINS).scatter_add_(0, bins, torch.ones_like(values))
    bin_center: Tensor = find_otsu_bin(counts, torch.arange(OTSU_BINS, device=values.device) + 0.5)
    return low + bin_center.to(values.dtype) * (high - low) / OTSU_BINS
