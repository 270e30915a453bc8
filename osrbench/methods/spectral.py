"""The spectral contrastive loss (HaoChen et al., 2021)."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from osrbench.methods.base import Batch, Losses, Stream, register
from osrbench.methods.discovery import CONTRASTIVE_VIEWS, ContrastiveNCDMethod, clip_norm


@register("spectral")
class Spectral(ContrastiveNCDMethod):
    """The spectral contrastive loss on the novel images only (HaoChen et al., 2021)."""

    subsets: ClassVar[tuple[str, ...]] = ("unlabelled",)

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {subset: self.stream(subset, *CONTRASTIVE_VIEWS) for subset in self.subsets}

    @override
    def losses(self, batch: Batch) -> Losses:
        projections = []
        for view_batches in zip(*(batch.streams[subset].views for subset in self.subsets), strict=True):
            (view_projections,) = self.project_images(torch.cat(view_batches))  # One forward pass for each view.
            projections.append(clip_norm(view_projections, self.settings.mu))
        attraction, repulsion = compute_spectral_terms(*projections)
        self.log(attraction_loss=-2 * attraction, repulsion_loss=repulsion)
        return Losses(supervised=attraction.new_zeros(()), auxiliary=(repulsion - 2 * attraction) / self.settings.mu)


@register("spectral-all")
class SpectralAll(Spectral):
    """The spectral contrastive loss on the known and the novel images, without labels."""

    subsets: ClassVar = ("labelled", "unlabelled")


def compute_spectral_terms(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean inner product of an image's two views, and the mean squared one between different images."""
    products = first @ second.T
    positives = products.diagonal()
    negative_count = len(first) * (len(first) - 1)
    return positives.mean(), (products.square().sum() - positives.square().sum()) / negative_count
