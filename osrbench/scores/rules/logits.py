"""Rules that use the logits only."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import log_sigmoid
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array, group_indices


@register("max-logit")
@dataclass(frozen=True)
class MaxLogit(Rule):
    """The largest logit (Hendrycks et al., 2022; Vaze et al., 2022)."""

    needs: ClassVar = ("logits",)

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return inputs.max_logits


@register("energy")
@dataclass(frozen=True)
class Energy(Rule):
    """Temperature-scaled log-sum-exp of the logits (Liu et al., 2020)."""

    temperature: float = bounded(1.0, 0, strict=True)
    needs: ClassVar = ("logits",)

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.temperature * inputs.with_temperature(self.temperature).energy


@register("msp")
@dataclass(frozen=True)
class MaxSoftmax(Rule):
    """The largest softmax probability (Hendrycks and Gimpel, 2017), as log-odds, which do not saturate."""

    temperature: float = bounded(1.0, 0, strict=True)
    needs: ClassVar = ("logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @property
    @override
    def in_log_odds(self) -> bool:
        return True

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        if inputs.raw_logits.shape[1] < 2:
            raise RuleNotApplicableError("msp needs the logits of at least two classes; use max-logit for one.")
        return inputs.with_temperature(self.temperature).log_odds


@register("entropy")
@dataclass(frozen=True)
class Entropy(Rule):
    """The negative entropy of the softmax."""

    needs: ClassVar = ("logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return inputs.negative_entropy


@register("gen")
@dataclass(frozen=True)
class GeneralizedEntropy(Rule):
    """The negative sum of (p (1 - p))^gamma over the `top` most probable classes (Liu et al., 2023)."""

    gamma: float = bounded(0.1, 0, strict=True)
    top: int = bounded(100, 1)
    needs: ClassVar = ("logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        log_probabilities = inputs.sorted_log_probabilities[:, -self.top :]
        log_complements = np.log1p(-np.exp(log_probabilities))
        log_complements[:, -1] = log_sigmoid(-inputs.log_odds)  # 1 - p would round to 0.
        return np.asarray(-np.exp(self.gamma * (log_probabilities + log_complements)).sum(axis=1))


@register("kl-matching")
@dataclass(frozen=True)
class KLMatching(Rule):
    """The negative minimum KL divergence from a class's mean softmax (Hendrycks et al., 2022)."""

    needs: ClassVar = ("logits",)
    learns_from: ClassVar = ("logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        templates = bank.map_groups(
            lambda rows: ScoreInputs(raw_logits=bank.logit_rows[rows]).probabilities.mean(axis=0),
            group_indices(bank.predicted_columns),
        )
        return {"log_templates": np.log(np.maximum(templates, np.finfo(float).tiny))}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        negative_cross_entropies = inputs.probabilities @ self.fitted_state["log_templates"].T
        return np.asarray(negative_cross_entropies.max(axis=1) - inputs.negative_entropy)
