"""The supervised baseline of semi-supervised learning."""

from collections.abc import Mapping

from torch.nn.functional import cross_entropy
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Method, Stream, register


@register("supervised")
class Supervised(Method):
    """Cross-entropy on the labelled images only; the baseline of semi-supervised learning."""

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {"labelled": self.stream("labelled", "weak")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled = batch.streams["labelled"]
        _, logits = self.network(*labelled.views)
        return Losses(supervised=cross_entropy(logits, labelled.labels), auxiliary=logits.new_zeros(()))
