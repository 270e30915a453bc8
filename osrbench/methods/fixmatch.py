"""FixMatch (Sohn et al., 2020)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, Stream, register
from osrbench.settings import Settings, bounded, one_of


@dataclass(frozen=True)
class FixMatchSettings(Settings):
    """The settings of FixMatch.

    Attributes:
        threshold: The confidence from which a pseudo-label is used.
        targets: Whether pseudo-labels are one-hot or the weak view's probabilities.
        consistency_weight: The weight of the unlabelled loss.
    """

    threshold: float = bounded(0.95, 0, 1)
    targets: str = one_of("hard", "soft")
    consistency_weight: float = bounded(1.0, 0)


@register("fixmatch")
class FixMatch(Method):
    """A confident prediction on a weak view is the target for a strong one, outlier or not (Sohn et al., 2020)."""

    defaults: ClassVar = FixMatchSettings()
    settings: FixMatchSettings

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak", "strong")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        results = self.passes(self.network, *labelled.views, *unlabelled.views, targets_only=[1])
        labelled_logits, weak_logits, strong_logits = (logits for _, logits in results)
        pseudo_label_losses = compute_pseudo_label_loss(
            weak_logits, strong_logits, self.settings.threshold, soft=self.settings.targets == "soft"
        )
        self.log(mask_rate=is_confident(weak_logits, self.settings.threshold))
        return Losses(
            supervised=cross_entropy(labelled_logits, labelled.labels),
            auxiliary=self.settings.consistency_weight * pseudo_label_losses.mean(),
        )


def is_confident(logits: Tensor, threshold: float) -> Tensor:
    """Return a mask of the samples whose largest probability is at least `threshold`. Shape (N,)."""
    return logits.detach().softmax(1).amax(1) >= threshold


def compute_pseudo_label_loss(
    weak_logits: Tensor, strong_logits: Tensor, threshold: float, *, soft: bool = False
) -> Tensor:
    """Compute each sample's cross-entropy against its weak view's prediction, or 0 below `threshold`. Shape (N,)."""
    probabilities = weak_logits.detach().softmax(1)
    confidences, pseudo_labels = probabilities.max(1)
    losses = cross_entropy(strong_logits, probabilities if soft else pseudo_labels, reduction="none")
    return losses * (confidences >= threshold)
