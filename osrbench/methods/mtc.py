"""The multi-task curriculum, MTC (Yu et al., 2020)."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from typing_extensions import override

from osrbench.methods.base import (
    Batch,
    Losses,
    MethodContext,
    PredictSubsetFn,
    Stream,
    StreamBatch,
    freeze_batch_norm_stats,
    register,
)
from osrbench.methods.mixmatch import MixMatch, MixMatchSettings
from osrbench.methods.state import enqueue_rows, find_last_occurrences, start_period
from osrbench.metrics.otsu import compute_otsu_threshold
from osrbench.models.network import build_xavier_linear
from osrbench.settings import bounded, one_of


@dataclass(frozen=True)
class MTCSettings(MixMatchSettings):
    """The settings of MTC.

    Attributes:
        start_epoch: The epoch from which MixMatch trains on the selected inliers.
        history: The number of records whose mean is an image's soft inlier label.
        select_every: The number of epochs between records.
        records: Whether a record holds the images that were drawn since the last, with 0 for the others, or comes from
            a pass over all images. A short run draws too few.
    """

    start_epoch: int = bounded(3, 0)
    history: int = bounded(5, 1)
    select_every: int = bounded(1, 1)
    records: str = one_of("drawn", "all")


@register("mtc")
class MTC(MixMatch):
    """An inlier head learns from its own past outputs, and selects the images for MixMatch (Yu et al., 2020)."""

    defaults: ClassVar = MTCSettings()
    settings: MTCSettings
    own_score = "mtc"
    interleaves: ClassVar = True
    # One value for each unlabelled sample. The newest record is last.
    soft_labels: Tensor
    current_record: Tensor
    past_records: Tensor
    record_count: Tensor

    def __init__(self, settings: MTCSettings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self.inlier_head = build_xavier_linear(context.network.num_features, 1)
        self.warmup_epochs = settings.start_epoch
        sample_count = context.subset_sizes["unlabelled"]
        self.register_buffer("soft_labels", torch.zeros(sample_count))
        self.register_buffer("current_record", torch.zeros(sample_count))
        self.register_buffer("past_records", torch.zeros(settings.history, sample_count))
        self.register_buffer("record_count", torch.zeros((), dtype=torch.int64))

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {**super().streams(), "domain": Stream("unlabelled", ("weak",), self.context.batch_sizes["labelled"])}

    @override
    def start_epoch(self, epoch: int, predict_subset: PredictSubsetFn) -> Mapping[str, Tensor]:
        settings = self.settings
        if not start_period(self.record_count, epoch, settings.select_every, settings.select_every):
            return {}
        if settings.records == "all":
            self.current_record.copy_(predict_subset("unlabelled", "weak")["score:mtc"])
        enqueue_rows(self.past_records, self.current_record[None])
        self.current_record.zero_()
        if self.record_count < settings.history:
            return {}
        self.soft_labels.copy_(self.past_records.mean(0))
        threshold = compute_otsu_threshold(self.soft_labels.cpu().numpy())
        return {"unlabelled": (self.soft_labels >= threshold).nonzero()[:, 0]}

    @override
    def losses(self, batch: Batch) -> Losses:
        is_warming_up = batch.epoch < self.settings.start_epoch
        with nullcontext() if is_warming_up else freeze_batch_norm_stats(self.network):
            domain_loss = self._compute_domain_loss(batch.streams["labelled"], batch.streams["domain"])
        self.log(domain_loss=domain_loss)
        if is_warming_up:
            return Losses(domain_loss.new_zeros(()), domain_loss)
        supervised, auxiliary = super().losses(batch)
        return Losses(supervised, auxiliary + domain_loss)

    @override
    def phase(self, step: int, epoch: int) -> Hashable:
        return epoch < self.settings.start_epoch

    @override
    def predict(self, images: Tensor) -> dict[str, Tensor]:
        outputs = super().predict(images)
        return {**outputs, "score:mtc": self.inlier_head(outputs["features"])[:, 0].double().sigmoid()}

    def _compute_domain_loss(self, labelled: StreamBatch, domain: StreamBatch) -> Tensor:
        """Compute the expected loss of a batch from both subsets together, by weighting each with its size."""
        features = self.network.body(torch.cat([*labelled.views, *domain.views]))
        labelled_logits, domain_logits = self.inlier_head(features)[:, 0].tensor_split([len(labelled.labels)])
        last_rows = find_last_occurrences(domain.indices, len(self.soft_labels))
        self.current_record[domain.indices] = domain_logits.detach().sigmoid()[last_rows]
        labelled_loss = binary_cross_entropy_with_logits(labelled_logits, torch.ones_like(labelled_logits))
        unlabelled_loss = binary_cross_entropy_with_logits(domain_logits, self.soft_labels[domain.indices])
        sizes = self.context.subset_sizes
        return unlabelled_loss.lerp(labelled_loss, sizes["labelled"] / (sizes["labelled"] + sizes["unlabelled"]))
