"""Standard closed-set training for open-set recognition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, Stream, register
from osrbench.settings import Settings, bounded
from osrbench.tasks import OSR


@dataclass(frozen=True)
class StandardSettings(Settings):
    """The settings of standard training.

    Attributes:
        temperature: The divisor of the logits in the loss.
        smoothing: The fraction of the target that goes to the other classes.
    """

    temperature: float = bounded(1.0, 0, strict=True)
    smoothing: float = bounded(0.0, 0, 0.5)


@register("standard")
class Standard(Method):
    """Cross-entropy on the known classes or, with --rank, on their taxa at that rank."""

    task: ClassVar = OSR.name
    defaults: ClassVar = StandardSettings()
    default_rule: ClassVar = "max-logit"

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled = batch.streams["labelled"]
        _, logits = self.network(*labelled.views)
        return Losses(supervised=self.compute_cross_entropy(logits, labelled.labels), auxiliary=logits.new_zeros(()))

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss with the configured temperature and label smoothing."""
        class_count = logits.shape[1]
        # PyTorch's smoothing includes the true class.
        smoothing = self.settings.smoothing * class_count / max(1, class_count - 1)
        return cross_entropy(logits / self.settings.temperature, labels, label_smoothing=smoothing)
