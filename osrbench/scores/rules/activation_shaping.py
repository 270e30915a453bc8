"""Rules that modify the pooled features or the head's weights, and then compute the energy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.linear_head import DeviceHead, LinearHead
from osrbench.scores.math import log_sum_exp
from osrbench.scores.percentile import compute_percentile
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array


@dataclass(frozen=True)
class ActivationShapingRule(Rule):
    """Base class of the rules that prune, clip or scale activations at a percentile."""

    percentile: float = bounded(90.0, 0, 100)
    needs: ClassVar = ("features",)
    learns_from: ClassVar[tuple[str, ...]] = ("head",)
    assumes_non_negative: ClassVar = True

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        return {"device_head": bank.device_head}

    def compute_energy(self, features: Array) -> Array:
        """Compute the energy of the head's logits for modified features."""
        head: DeviceHead = self.fitted_state["device_head"]
        return np.asarray(log_sum_exp(head(features)))

    def get_top_count(self, inputs: ScoreInputs) -> int:
        """Return how many of a sample's features lie above the percentile."""
        feature_dim = inputs.raw_features.shape[1]
        top_count = feature_dim - round(feature_dim * self.percentile / 100)
        if not top_count:
            raise RuleNotApplicableError(
                f"percentile={self.percentile:g} keeps none of {feature_dim} features; lower it."
            )
        return int(top_count)

    def compute_top_mask(self, inputs: ScoreInputs) -> Array:
        """Compute a mask of each sample's largest features. Among equal values, the first are selected."""
        top_count = self.get_top_count(inputs)
        key = ("top_mask", top_count)
        if key not in inputs.cache:
            cutoffs = inputs.sorted_features[:, -top_count, None]
            mask = inputs.features >= cutoffs
            excess_counts = np.count_nonzero(mask, axis=1) - top_count
            tied_rows = np.flatnonzero(excess_counts)
            if len(tied_rows):
                is_tied = inputs.features[tied_rows] == cutoffs[tied_rows]
                ties_from_end = is_tied[:, ::-1].cumsum(axis=1)[:, ::-1]
                mask[tied_rows] &= ~(is_tied & (ties_from_end <= excess_counts[tied_rows, None]))
            inputs.cache[key] = mask
        return np.asarray(inputs.cache[key])

    def compute_scale_factor(self, inputs: ScoreInputs) -> Array:
        """Compute exp(sum of all features / sum of the largest), shape (N, 1)."""
        total_sums = inputs.sorted_features.sum(axis=1)
        top_sums = inputs.sorted_features[:, -self.get_top_count(inputs) :].sum(axis=1)
        if ((top_sums <= 0) & (total_sums != 0)).any():
            raise RuleNotApplicableError(
                "A sample's largest features are not positive; the rule is for features after a ReLU."
            )
        return np.asarray(np.exp(total_sums / np.where(top_sums > 0, top_sums, 1))[:, None])


@register("react")
@dataclass(frozen=True)
class ReAct(ActivationShapingRule):
    """The energy with features clipped at a percentile of all training activations (Sun et al., 2021)."""

    learns_from: ClassVar = ("features", "head")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        return {**super().learn(bank), "clip_value": compute_percentile(bank.features, self.percentile)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.compute_energy(np.minimum(inputs.features, self.fitted_state["clip_value"]))


@register("ash-p")
@dataclass(frozen=True)
class ASHPrune(ActivationShapingRule):
    """The energy of each sample's largest features only (Djurisic et al., 2023)."""

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.compute_energy(inputs.features * self.compute_top_mask(inputs))


@register("ash-b")
@dataclass(frozen=True)
class ASHBinarize(ActivationShapingRule):
    """The energy with the features' sum divided evenly among the largest (Djurisic et al., 2023)."""

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        fill_values = inputs.features.sum(axis=1, keepdims=True) / self.get_top_count(inputs)
        return self.compute_energy(self.compute_top_mask(inputs) * fill_values)


@register("ash-s")
@dataclass(frozen=True)
class ASHScale(ActivationShapingRule):
    """The energy of the largest features, scaled up by how much was pruned (Djurisic et al., 2023)."""

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.compute_energy(inputs.features * self.compute_top_mask(inputs) * self.compute_scale_factor(inputs))


@register("scale")
@dataclass(frozen=True)
class Scale(ActivationShapingRule):
    """The energy with all features scaled as in ash-s, and none pruned (Xu et al., 2024)."""

    percentile: float = bounded(85.0, 0, 100)

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.compute_energy(inputs.features * self.compute_scale_factor(inputs))


@register("dice")
@dataclass(frozen=True)
class DICE(ActivationShapingRule):
    """The energy with only the weights that contribute most for the mean training feature (Sun and Li, 2022)."""

    learns_from: ClassVar = ("features", "head")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        weight, bias = bank.get_head()
        contributions = weight * bank.mean
        mask = contributions > compute_percentile(contributions, self.percentile)
        return {"device_head": DeviceHead(LinearHead(weight * mask, bias), bank.backend)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return self.compute_energy(inputs.features)
