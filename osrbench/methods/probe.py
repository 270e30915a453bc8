"""The untrained baseline of open-set recognition."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor
from typing_extensions import override

from osrbench.methods.base import Columns, register
from osrbench.methods.frozen import FrozenMethod, add_probe_logits
from osrbench.tasks import OSR
from osrbench.utils.arrays import Array


@register("probe")
class FrozenProbe(FrozenMethod):
    """No training of the network: logistic regression on a pretrained backbone's features, or on pixels."""

    task: ClassVar = OSR.name
    default_rule: ClassVar = "max-logit"
    is_deterministic: ClassVar = True

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": self.network.body(images)}

    @override
    def postprocess_outputs(
        self, outputs: Mapping[str, Columns], labels: Array
    ) -> tuple[Mapping[str, Columns], Columns]:
        return add_probe_logits(self, outputs, labels)
