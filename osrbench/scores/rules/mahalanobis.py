"""Distances to the class means under one shared covariance."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from osrbench.scores.base import Rule, register
from osrbench.scores.eigenbasis import Eigenbasis
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array


class TiedGaussians:
    """Gaussians with one shared covariance, of which the pseudo-inverse is used.

    Args:
        means: Their means, shape (n_gaussians, feature_dim).
        basis: The covariance's eigenvectors.
        variances: Its eigenvalues, ascending.
    """

    def __init__(self, means: Array, basis: Eigenbasis, variances: Array) -> None:
        is_nonzero = variances > variances[-1] * len(variances) * np.finfo(float).eps
        precisions = 1 / np.where(is_nonzero, variances, np.inf)
        means = basis.project(means)
        self._basis = basis
        self._precisions, self._means, self._linear, self._offsets = map(
            basis.backend.to_device, (precisions, means, means * precisions, np.square(means) @ precisions / -2)
        )

    def compute_min_distances(self, inputs: ScoreInputs) -> Array:
        """Compute each sample's squared Mahalanobis distance to the nearest mean."""
        backend = self._basis.backend
        coordinates = self._basis.get_coordinates(inputs)
        nearest = backend.xp.argmax(coordinates @ self._linear.T + self._offsets, axis=1)
        residuals = backend.xp.take(self._means, nearest, axis=0)
        residuals -= coordinates
        residuals *= residuals
        return backend.to_numpy(residuals @ self._precisions)


@register("mahalanobis")
@dataclass(frozen=True)
class Mahalanobis(Rule):
    """The negative minimum squared Mahalanobis distance to a class mean (Lee et al., 2018).

    Attributes:
        shrinkage: The weight of a scaled identity in the covariance. The default falls smoothly with the number of
            samples for each dimension. At 0, as published, the pseudo-inverse ignores any direction that they do not
            span.
        max_shrinkage: The default's limit where there are far fewer samples than dimensions.
        normalize: Whether the features are scaled to unit norm.
    """

    shrinkage: float | None = bounded(None, 0, 1)
    needs: ClassVar = ("features",)
    learns_from: ClassVar = ("features", "labels")
    max_shrinkage: ClassVar[float] = 0.8
    normalize: ClassVar[bool] = False

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        bank = bank.normalized if self.normalize else bank
        shrinkage = _select_shrinkage(bank, self.max_shrinkage) if self.shrinkage is None else self.shrinkage
        gaussians = _fit_gaussians(bank, bank.class_means, bank.within_class_basis, shrinkage)
        return {"shrinkage": shrinkage, "class_gaussians": gaussians}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return np.asarray(-self.fitted_state["class_gaussians"].compute_min_distances(inputs))


@register("relative-mahalanobis")
@dataclass(frozen=True)
class RelativeMahalanobis(Mahalanobis):
    """The distance under one Gaussian for all samples, minus that to the nearest class (Ren et al., 2021)."""

    max_shrinkage: ClassVar = 1.0

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        state = super().learn(bank)
        bank = bank.normalized if self.normalize else bank
        background = _fit_gaussians(bank, bank.mean[None], bank.total_basis, state["shrinkage"])
        return {**state, "background_gaussian": background}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        background_distances = self.fitted_state["background_gaussian"].compute_min_distances(inputs)
        return np.asarray(background_distances + super().score_chunk(inputs))


@register("mahalanobis++")
@dataclass(frozen=True)
class NormalizedMahalanobis(Mahalanobis):
    """The Mahalanobis rule on unit-norm features (Müller and Hein, 2025)."""

    normalize: ClassVar = True


@register("relative-mahalanobis++")
@dataclass(frozen=True)
class NormalizedRelativeMahalanobis(RelativeMahalanobis):
    """The relative Mahalanobis rule on unit-norm features (Müller and Hein, 2025)."""

    normalize: ClassVar = True


def _select_shrinkage(bank: TrainingStatistics, max_shrinkage: float) -> float:
    """Shrink far more than would minimize the covariance's own error, because its inverse amplifies that error."""
    feature_dim = bank.features.shape[1]
    degrees_of_freedom = len(bank) - len(bank.class_means)
    return float(max_shrinkage * (feature_dim / (feature_dim + degrees_of_freedom)) ** 0.25)


def _fit_gaussians(bank: TrainingStatistics, means: Array, basis: Eigenbasis, shrinkage: float) -> TiedGaussians:
    """Shrink toward the mean within-class variance, so that unspanned directions cancel in the relative rule."""
    mean_variance = bank.within_class_basis.variances.mean() or 1.0
    return TiedGaussians(means, basis, (1 - shrinkage) * basis.variances + shrinkage * mean_variance)
