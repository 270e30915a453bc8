"""Rules from extreme-value theory, which model each class's correctly classified training samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import l2_norms, log_sum_exp, rowwise_dot
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array

WEIBULL_SHAPE_RANGE = (1e-3, 1e6)
BISECTION_STEPS = 60


@register("openmax")
@dataclass(frozen=True)
class OpenMax(Rule):
    """One minus the probability of an added unknown class (Bendale and Boult, 2016), as log-odds.

    Attributes:
        tail: The number of largest distances from each class's mean logits to which a Weibull distribution is fitted.
        revised: The number of largest logits that give mass to the unknown class, by their Weibull probability.
    """

    tail: int = bounded(20, 2)
    revised: int = bounded(3, 1)
    needs: ClassVar = ("logits",)
    learns_from: ClassVar = ("logits", "labels")

    @property
    @override
    def in_log_odds(self) -> bool:
        return True

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        def fit_class(rows: Array) -> tuple[Array, Array]:
            logits = bank.logit_rows[rows]
            mean = logits.mean(axis=0, dtype=float)
            return mean, np.sort(l2_norms(logits - mean))[-self.tail :]

        groups = bank.get_correct_indices_by_class(self.tail, hint="lower tail")
        means, tails = zip(*bank.map_groups(fit_class, groups), strict=True)
        shapes, scales = fit_weibull(np.array(tails))
        return {"means": np.array(means), "shapes": shapes, "scales": scales}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        means, shapes, scales = (self.fitted_state[name] for name in ("means", "shapes", "scales"))
        logits = inputs.logits
        rows = np.arange(len(logits))
        revised_count = min(self.revised, logits.shape[1])
        remaining_logits = logits.copy()
        revised_logits = logits.copy()
        unknown_logits = np.zeros(len(logits))
        for rank in range(revised_count):
            columns = remaining_logits.argmax(axis=1)
            remaining_logits[rows, columns] = -np.inf
            weibull_cdf = -np.expm1(-((l2_norms(logits - means[columns]) / scales[columns]) ** shapes[columns]))
            transferred = logits[rows, columns] * weibull_cdf * (revised_count - rank) / revised_count
            revised_logits[rows, columns] -= transferred
            unknown_logits += transferred
        return np.asarray(log_sum_exp(revised_logits) - unknown_logits)


@register("postmax")
@dataclass(frozen=True)
class PostMax(Rule):
    """The largest logit divided by the feature norm (Cruz et al., 2024), without the order-preserving Pareto fit."""

    needs: ClassVar = ("logits", "features")

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return np.asarray(inputs.max_logits / inputs.nonzero_feature_norms)


@register("ghost")
@dataclass(frozen=True)
class GHOST(Rule):
    """The largest logit divided by the features' summed z-scores in the predicted class (Rabinowitz et al., 2025)."""

    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("logits", "features", "labels")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        def fit_class(rows: Array) -> tuple[Array, Array]:
            features = bank.features[rows]
            mean = features.mean(axis=0, dtype=float)
            std = l2_norms((features - mean).T) / np.sqrt(len(rows) - 1)
            is_constant = (features == features[0]).all(axis=0)
            return mean, 1 / np.where(is_constant, np.inf, std)

        means, inverse_stds = zip(*bank.map_groups(fit_class, bank.get_correct_indices_by_class(2)), strict=True)
        return {"means": np.array(means), "inverse_stds": np.array(inverse_stds)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        columns = inputs.predicted_columns
        deviations = np.abs(inputs.features - self.fitted_state["means"][columns])
        return np.asarray(inputs.max_logits / rowwise_dot(deviations, self.fitted_state["inverse_stds"][columns]))


def fit_weibull(values: Array) -> tuple[Array, Array]:
    """Return each row's maximum-likelihood Weibull shape and scale, by bisection of the likelihood equation."""
    log_values = np.log(np.maximum(values, np.finfo(float).tiny))
    max_log_values = log_values.max(axis=1)
    log_values -= max_log_values[:, None]
    low, high = (np.full(len(values), bound) for bound in WEIBULL_SHAPE_RANGE)
    for _ in range(BISECTION_STEPS):
        shape = np.sqrt(low * high)
        powers = np.exp(shape[:, None] * log_values)
        is_too_large = rowwise_dot(powers, log_values) / powers.sum(axis=1) - log_values.mean(axis=1) > 1 / shape
        low = np.where(is_too_large, low, shape)
        high = np.where(is_too_large, shape, high)
    return shape, np.exp(max_log_values + np.log(powers.mean(axis=1)) / shape)
