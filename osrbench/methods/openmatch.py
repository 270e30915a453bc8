"""OpenMatch (Saito et al., 2021)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, MethodContext, PredictSubsetFn, Stream, register
from osrbench.methods.fixmatch import compute_pseudo_label_loss, is_confident
from osrbench.methods.one_vs_all import EPSILON, compute_one_vs_all_loss, compute_one_vs_all_probabilities
from osrbench.methods.state import start_period
from osrbench.settings import Settings, bounded


@dataclass(frozen=True)
class OpenMatchSettings(Settings):
    """The settings of OpenMatch.

    Attributes:
        ratio: The number of unlabelled samples for each labelled one, in each of the two unlabelled streams.
        entropy_weight: The weight of the one-vs-all entropy.
        consistency_weight: The weight of the one-vs-all consistency between two weak views.
        threshold: The confidence from which a pseudo-label is used.
        start_epoch: The epoch from which FixMatch trains on the selected inliers.
        select_every: The number of epochs between selections of inliers.
    """

    ratio: int = bounded(2, 1)
    entropy_weight: float = bounded(0.1, 0)
    consistency_weight: float = bounded(0.5, 0)
    threshold: float = bounded(0.0, 0, 1)
    start_epoch: int = bounded(10, 0)
    select_every: int = bounded(1, 1)


@register("openmatch")
class OpenMatch(Method):
    """One-vs-all heads select the inliers, and FixMatch trains on those only (Saito et al., 2021)."""

    defaults: ClassVar = OpenMatchSettings()
    settings: OpenMatchSettings
    own_score = "openmatch"
    budget_settings: ClassVar = ("ratio",)
    selections: Tensor  # The number of inlier selections so far.

    def __init__(self, settings: OpenMatchSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.one_vs_all = nn.Linear(context.network.num_features, 2 * context.num_classes, bias=False)
        self.warmup_epochs = settings.start_epoch
        self.register_buffer("selections", torch.zeros((), dtype=torch.int64))

    @override
    def streams(self) -> Mapping[str, Stream]:
        batch_size = self.settings.ratio * self.context.batch_sizes["labelled"]
        return {
            "labelled": self.stream("labelled", "weak", "weak"),
            "unlabelled": Stream("unlabelled", ("weak", "weak"), batch_size),
            "selected": Stream("unlabelled", ("weak", "strong"), batch_size),
        }

    @override
    def start_epoch(self, epoch: int, predict_subset: PredictSubsetFn) -> Mapping[str, Tensor]:
        if not start_period(self.selections, epoch, self.settings.start_epoch, self.settings.select_every):
            return {}
        is_inlier = predict_subset("unlabelled", "weak")["score:openmatch"] > 0.5
        return {"selected": is_inlier.nonzero()[:, 0]}

    def forward_heads(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the closed-set logits, shape (N, K), and the one-vs-all logits, shape (N, 2K)."""
        features, logits = self.network(images)
        return logits, self.one_vs_all(features)

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        (logits, one_vs_all_logits), *unlabelled_results = self.passes(
            self.forward_heads, torch.cat(labelled.views), *unlabelled.views
        )
        labels = labelled.labels.repeat(2)
        supervised = cross_entropy(logits, labels) + compute_one_vs_all_loss(one_vs_all_logits, labels)

        # Shape (view, outlier or inlier, sample, class).
        probabilities = torch.stack(
            [torch.stack(tuple(compute_one_vs_all_probabilities(view_logits))) for _, view_logits in unlabelled_results]
        )
        entropy = -(probabilities * torch.log(probabilities + EPSILON)).sum(1).mean()
        consistency = (probabilities[0] - probabilities[1]).square().sum((0, 2)).mean()
        self.log(entropy_loss=entropy, consistency_loss=consistency)
        auxiliary = self.settings.entropy_weight * entropy + self.settings.consistency_weight * consistency
        if batch.epoch >= self.settings.start_epoch:
            (_, weak_logits), (_, strong_logits) = self.passes(
                self.network, *batch.streams["selected"].views, targets_only=[0]
            )
            pseudo_label_loss = compute_pseudo_label_loss(weak_logits, strong_logits, self.settings.threshold).mean()
            self.log(pseudo_label_loss=pseudo_label_loss, mask_rate=is_confident(weak_logits, self.settings.threshold))
            auxiliary = auxiliary + pseudo_label_loss
        return Losses(supervised, auxiliary)

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch >= self.settings.start_epoch

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().predict(images)
        outputs["score:openmatch"] = self.compute_score(outputs["logits"], self.one_vs_all(outputs["features"]))
        return outputs

    @staticmethod
    def compute_score(logits: Tensor, one_vs_all_logits: Tensor) -> Tensor:
        """Compute the predicted class's inlier probability."""
        inlier = compute_one_vs_all_probabilities(one_vs_all_logits.double()).inlier
        return inlier.gather(1, logits.argmax(1, keepdim=True))[:, 0]
