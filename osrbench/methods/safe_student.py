"""Safe-Student (He et al., 2022)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div
from typing_extensions import override

from osrbench.methods.base import (
    Batch,
    Losses,
    Method,
    MethodContext,
    PredictSubsetFn,
    Stream,
    freeze_batch_norm_stats,
    register,
)
from osrbench.methods.state import start_period
from osrbench.settings import Settings, bounded


@dataclass(frozen=True)
class SafeStudentSettings(Settings):
    """The settings of Safe-Student.

    Attributes:
        seen_from: The quantile of the teacher's score from which an image is treated as an inlier.
        unseen_below: The quantile below which it is treated as an outlier.
        uniform_weight: The weight of the loss that makes an outlier's prediction uniform.
        start_epoch: The epoch at which the teacher is copied from the student, after supervised training.
        select_every: The number of epochs between selections.
    """

    seen_from: float = bounded(0.4, 0, 0.99)
    unseen_below: float = bounded(0.3, 0, 0.99)
    uniform_weight: float = bounded(0.05, 0)
    start_epoch: int = bounded(1, 1)
    select_every: int = bounded(1, 1)


@register("safe-student")
class SafeStudent(Method):
    """A teacher labels the likely inliers, and the likely outliers are made uniform (He et al., 2022)."""

    defaults: ClassVar = SafeStudentSettings()
    settings: SafeStudentSettings
    own_score = "safe-student"
    uses_teacher: ClassVar = True
    selections: Tensor  # The number of selections so far.
    outlier_weights: Tensor  # One for each unlabelled sample.

    def __init__(self, settings: SafeStudentSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.warmup_epochs = settings.start_epoch
        self.register_buffer("selections", torch.zeros((), dtype=torch.int64))
        self.register_buffer("outlier_weights", torch.ones(context.subset_sizes["unlabelled"]))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {
            "labelled": self.stream("labelled", "weak"),
            "seen": self.stream("unlabelled", "weak", "strong"),
            "unseen": self.stream("unlabelled", "strong"),
        }

    @override
    def start_epoch(self, epoch: int, predict_subset: PredictSubsetFn) -> Mapping[str, Tensor]:
        is_first_selection = epoch >= self.settings.start_epoch and not self.selections
        if not start_period(self.selections, epoch, self.settings.start_epoch, self.settings.select_every):
            return {}
        if is_first_selection:
            self.run_teacher(lambda teacher: teacher.load_state_dict(self.state_dict()))
        scores = predict_subset("unlabelled", "weak")["score:safe-student"]
        order = scores.argsort(stable=True)
        unseen_count = int(self.settings.unseen_below * len(order))
        # The published weight is unbounded where scores are negative, so it is limited to its range for positive ones.
        self.outlier_weights.copy_((1 - scores / scores[order[unseen_count]]).nan_to_num().clamp(max=1).exp())
        return {"seen": order[int(self.settings.seen_from * len(order)) :], "unseen": order[:unseen_count]}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, seen, unseen = (batch.streams[name] for name in ("labelled", "seen", "unseen"))
        supervised = cross_entropy(self.network(*labelled.views)[1], labelled.labels)
        if batch.epoch < self.settings.start_epoch:
            return Losses(supervised, supervised.new_zeros(()))

        targets = self.run_teacher(lambda teacher: teacher.network(seen.views[0])[1].softmax(1))
        with freeze_batch_norm_stats(self.network):
            seen_logits, unseen_logits = self.network(seen.views[1])[1], self.network(*unseen.views)[1]
        uniform = torch.full_like(unseen_logits, 1 / self.context.num_classes)
        uniform_losses = kl_div(unseen_logits.log_softmax(1), uniform, reduction="none").sum(1)
        terms = {
            "pseudo_label": cross_entropy(seen_logits, targets.argmax(1)),
            "distillation": kl_div(seen_logits.log_softmax(1), targets, reduction="none").mean(),
            "uniform": (self.outlier_weights[unseen.indices] * uniform_losses).mean(),
        }
        self.log_losses(terms)
        auxiliary = terms["pseudo_label"] + terms["distillation"] + self.settings.uniform_weight * terms["uniform"]
        return Losses(supervised, auxiliary)

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch < self.settings.start_epoch

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().predict(images)
        return {**outputs, "score:safe-student": self.compute_score(outputs["logits"])}

    @staticmethod
    def compute_score(logits: Tensor) -> Tensor:
        """Compute the energy discrepancy as released. It is not monotone in confidence if all logits are negative."""
        logits = logits.double()
        return logits.logsumexp(1) * -torch.expm1(-logits.amax(1))
