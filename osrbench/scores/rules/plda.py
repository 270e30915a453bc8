"""Probabilistic linear discriminant analysis (Ioffe, 2006), which suits classes with very few samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.base import Rule, register
from osrbench.scores.eigenbasis import Eigenbasis
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import rowwise_dot
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array


@register("plda")
@dataclass(frozen=True)
class PLDA(Rule):
    """The log-likelihood ratio of the most likely known class to a new class, by probabilistic LDA (Ioffe, 2006).

    Class means are drawn from one Gaussian, and unit-norm features from another around them. A class with few samples
    has an uncertain mean, and so a wider predictive distribution.

    Attributes:
        shrinkage: The weight of a scaled identity in the within-class covariance.
        between_shrinkage: The same for the covariance of the class means.
    """

    shrinkage: float = bounded(0.9, 0, 1, strict=True)
    between_shrinkage: float = bounded(0.1, 0, 1, strict=True)

    needs: ClassVar = ("features",)
    learns_from: ClassVar = ("features", "labels")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        bank = bank.normalized
        class_sizes = np.bincount(bank.class_indices)[:, None]
        basis = bank.within_class_basis
        means = basis.project(bank.class_means)
        if not means.any():
            raise RuleNotApplicableError("plda needs two or more classes with different features.")
        within = basis.variances * (len(bank) / max(1, len(bank) - len(means)))
        # With one sample in every class, only the spread of the classes gives a scale.
        mean_variance = within.mean() if len(bank) > len(means) else 0
        mean_variance = mean_variance or np.square(means).mean()
        scales = ((1 - self.shrinkage) * within + self.shrinkage * mean_variance) ** -0.5
        means *= scales

        # In the directions that the means do not span, all classes have the same mean, 0, and the same prior variance.
        _, singular_values, directions = np.linalg.svd(means, full_matrices=False)
        between = np.append(singular_values**2 / len(means), 0)
        between = (1 - self.between_shrinkage) * between + self.between_shrinkage * between.sum() / len(within)
        dimension_counts = np.append(np.ones(len(directions)), len(within) - len(directions))
        posterior_weights = between / (between + 1 / class_sizes)
        posterior_means = posterior_weights[:, :-1] * (means @ directions.T)
        variances = 1 + posterior_weights / class_sizes
        scaled_means = posterior_means / variances[:, :-1]
        log_determinants = np.log((1 + between) / variances) @ dimension_counts
        quadratic = (1 / (1 + between) - 1 / variances) / 2
        arrays = {
            "precisions": scales**2,
            "directions": directions * scales,
            "linear": scaled_means,
            "quadratic": quadratic[:, :-1] - quadratic[:, -1:],
            "isotropic": quadratic[:, -1],  # The coefficient of the whitened sample's squared norm.
            "offsets": (log_determinants - rowwise_dot(scaled_means, posterior_means)) / 2,
        }
        return {"basis": basis} | {name: bank.backend.to_device(array) for name, array in arrays.items()}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return np.asarray(self._compute_log_ratios(inputs).max(axis=1))

    @override
    def classify_chunk(self, inputs: ScoreInputs) -> Array:
        return np.asarray(self._compute_log_ratios(inputs).argmax(axis=1))

    def _compute_log_ratios(self, inputs: ScoreInputs) -> Array:
        state = self.fitted_state
        basis: Eigenbasis = state["basis"]
        rotated = basis.get_coordinates(inputs)
        coordinates = rotated @ state["directions"].T
        squared_norms = (rotated * rotated) @ state["precisions"]
        log_ratios = (coordinates * coordinates) @ state["quadratic"].T + coordinates @ state["linear"].T
        return basis.backend.to_numpy(log_ratios + squared_norms[:, None] * state["isotropic"] + state["offsets"])
