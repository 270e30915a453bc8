"""A new semi-supervised method, trained with and without GGR on the digits demonstration.

From the command line: osrbench eval --method ggr --base examples.new_method:MinimumEntropy
"""

from dataclasses import dataclass

from torch.nn.functional import cross_entropy

from osrbench.methods import Losses, Method, in_one_pass, register
from osrbench.settings import Settings, bounded
from osrbench.training import train


@dataclass(frozen=True)
class EntropySettings(Settings):
    """The settings that --set can change."""

    entropy_weight: float = bounded(0.3, 0)


@register("minimum-entropy")
class MinimumEntropy(Method):
    """Asks for confident predictions on the unlabelled images, outliers included."""

    defaults = EntropySettings()

    def streams(self):
        """Request one weak view of each subset."""
        return {"labelled": self.stream("labelled", "weak"), "unlabelled": self.stream("unlabelled", "weak")}

    def losses(self, batch):
        """Return the cross-entropy, and the entropy of the unlabelled predictions."""
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        (_, logits), (_, unlabelled_logits) = in_one_pass(self.network, *labelled.views, *unlabelled.views)
        entropy = cross_entropy(unlabelled_logits, unlabelled_logits.softmax(1))
        return Losses(cross_entropy(logits, labelled.labels), self.settings.entropy_weight * entropy)


if __name__ == "__main__":
    for method, settings in (("minimum-entropy", {}), ("ggr", {"base": "minimum-entropy"})):
        record = train(method, settings={**settings, "steps": 300})
        print(f"{method}: accuracy {record.value('closed_set_accuracy'):.3f}, AUROC {record.value('auroc'):.3f}")
