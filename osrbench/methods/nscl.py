"""The NCD spectral contrastive loss, NSCL (Sun et al., 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from osrbench.errors import DataFormatError
from osrbench.methods.base import Batch, Losses, Stream, in_one_pass, register
from osrbench.methods.discovery import CONTRASTIVE_VIEWS, ContrastiveNCDMethod, ProjectorSettings, clip_norm
from osrbench.methods.spectral import compute_spectral_terms
from osrbench.settings import bounded
from osrbench.utils.arrays import ArrayLike, as_float_array, as_label_array


@dataclass(frozen=True)
class NSCLSettings(ProjectorSettings):
    """The settings of NSCL.

    Attributes:
        alpha: The weight of the graph's edges between labelled images of one class.
        beta: The weight of its edges between two views of an unlabelled image.
        cross_term: The factor on the labelled-unlabelled term: 2 as released, or 1 as in the theorem.
    """

    alpha: float = bounded(0.0225, 0)
    beta: float = bounded(2.0, 0)
    cross_term: float = bounded(2.0, 0)


class NSCLTerms(NamedTuple):
    """The paper's five weighted loss terms, in its order."""

    labelled_attraction: Tensor
    unlabelled_attraction: Tensor
    labelled_repulsion: Tensor
    cross_repulsion: Tensor
    unlabelled_repulsion: Tensor


@register("nscl")
class NSCL(ContrastiveNCDMethod):
    """A spectral contrastive loss on a graph that also links the images of a known class (Sun et al., 2023)."""

    defaults: ClassVar = NSCLSettings()

    @override
    def streams(self) -> Mapping[str, Stream]:
        return {subset: self.stream(subset, *CONTRASTIVE_VIEWS) for subset in ("labelled", "unlabelled")}

    @override
    def losses(self, batch: Batch) -> Losses:
        labelled, unlabelled = batch.streams["labelled"], batch.streams["unlabelled"]
        projections = [result for (result,) in in_one_pass(self.project_images, *labelled.views, *unlabelled.views)]
        terms = compute_nscl_terms(projections, labelled.labels, self.settings)
        self.log_losses(terms._asdict())
        return Losses(
            supervised=terms.labelled_attraction + terms.labelled_repulsion,
            auxiliary=terms.unlabelled_attraction + terms.cross_repulsion + terms.unlabelled_repulsion,
        )


def compute_nscl_terms(projections: Sequence[Tensor], labels: Tensor, settings: NSCLSettings) -> NSCLTerms:
    """Compute the loss terms from the projections of two labelled views followed by two unlabelled ones."""
    labelled, labelled2, unlabelled, unlabelled2 = (clip_norm(view, settings.mu) for view in projections)
    is_same_class = labels[:, None] == labels
    # Each term is a mean within a class, and a sum over classes.
    sample_weights = is_same_class.sum(1, dtype=labelled.dtype).reciprocal()
    products = labelled @ labelled2.T
    labelled_attraction = sample_weights.square() @ (products * is_same_class).sum(1)
    labelled_repulsion = (
        sample_weights @ products.square() @ sample_weights - (sample_weights * products.diagonal()).square().sum()
    )
    squared_cross_products = (labelled @ unlabelled2.T).square() + (labelled2 @ unlabelled.T).square()
    cross_repulsion = sample_weights @ squared_cross_products.mean(1) / 2
    unlabelled_attraction, unlabelled_repulsion = compute_spectral_terms(unlabelled, unlabelled2)
    alpha, beta, mu = settings.alpha, settings.beta, settings.mu
    return NSCLTerms(
        labelled_attraction=-2 * alpha / mu * labelled_attraction,
        unlabelled_attraction=-2 * beta / mu * unlabelled_attraction,
        labelled_repulsion=alpha**2 / mu * labelled_repulsion,
        cross_repulsion=2 * settings.cross_term * alpha * beta / mu * cross_repulsion,
        unlabelled_repulsion=beta**2 / mu * unlabelled_repulsion,
    )


def nscl_loss(
    labelled: ArrayLike,
    labelled2: ArrayLike,
    labels: ArrayLike,
    unlabelled: ArrayLike,
    unlabelled2: ArrayLike,
    alpha: float = 0.0225,
    beta: float = 2.0,
    cross_term: float = 2.0,
) -> Tensor:
    """Compute the NSCL loss, in at least float32, from projections that it clips to norm 1.

    Args:
        labelled: The first view of the labelled images, shape (n_labelled, dim).
        labelled2: Their second view.
        labels: Their classes, shape (n_labelled,).
        unlabelled: The first view of the unlabelled images, shape (n_unlabelled, dim), with at least two rows.
        unlabelled2: Their second view.
        alpha: The weight of the labelled edges.
        beta: The weight of the unlabelled edges.
        cross_term: The factor on the labelled-unlabelled term: 2 as released, or 1 as in the theorem.

    Returns:
        A scalar tensor.

    Raises:
        InputError: If the shapes do not agree, or a weight is negative.
    """
    arguments = {"labelled": labelled, "labelled2": labelled2, "unlabelled": unlabelled, "unlabelled2": unlabelled2}
    projections = [
        values if isinstance(values, Tensor) else torch.tensor(as_float_array(values, name, 2).copy())
        for name, values in arguments.items()
    ]
    if not isinstance(labels, Tensor):
        names = as_label_array(labels, "labels").tolist()
        labels = torch.tensor([names.index(name) for name in names])
    shapes = [tuple(view.shape) for view in projections]
    unlabelled_count, dim = len(projections[2]), shapes[0][-1]
    expected_shapes = [(*labels.shape, dim), (*labels.shape, dim), (unlabelled_count, dim), (unlabelled_count, dim)]
    if shapes != expected_shapes or unlabelled_count < 2:
        raise DataFormatError(
            "NSCL needs a label for each labelled image, two or more unlabelled ones, and two views of each, all of "
            f"one dimension; the views have the shapes {shapes}, and the labels {tuple(labels.shape)}."
        )
    device = projections[0].device
    dtype = torch.float64 if any(view.dtype == torch.float64 for view in projections) else torch.float32
    settings = NSCLSettings(alpha=alpha, beta=beta, cross_term=cross_term)
    terms = compute_nscl_terms([view.to(device, dtype) for view in projections], labels.to(device), settings)
    return torch.stack(tuple(terms)).sum()
