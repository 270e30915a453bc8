"""Rules on the logits of several models (Lang et al., 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from typing_extensions import override

from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import l2_norms, rowwise_dot, sigmoid
from osrbench.settings import one_of
from osrbench.utils.arrays import Array


@register("ensemble")
@dataclass(frozen=True)
class EnsembleMean(Rule):
    """The largest mean softmax probability or mean logit, or the negative entropy of the mean softmax."""

    of: str = one_of("softmax", "logit", "entropy")
    needs: ClassVar = ("member_logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return self.of != "logit"

    @property
    @override
    def in_log_odds(self) -> bool:
        return self.of == "softmax"

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        if self.of == "logit":
            return np.asarray(inputs.member_logits.mean(axis=0).max(axis=1))
        mean_inputs = ScoreInputs(raw_logits=inputs.mean_log_probabilities)
        return mean_inputs.log_odds if self.of == "softmax" else mean_inputs.negative_entropy


@register("disagreement")
@dataclass(frozen=True)
class Disagreement(Rule):
    """The members' agreement with their mean: by KL divergence, squared distance or cosine of the logits."""

    by: str = one_of("kl", "l2", "cosine", "cosine-variance")
    needs: ClassVar = ("member_logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return self.by == "kl"

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        if self.by == "kl":
            log_ratios = (inputs.member_log_probabilities - inputs.mean_log_probabilities).sum(axis=0)
            return rowwise_dot(np.exp(inputs.mean_log_probabilities), log_ratios)
        member_logits = inputs.member_logits
        mean_logits = member_logits.mean(axis=0)
        if self.by == "l2":
            return np.asarray(-np.square(member_logits - mean_logits).sum(axis=(0, 2)))
        cosines = rowwise_dot(member_logits, mean_logits) / (l2_norms(member_logits) * l2_norms(mean_logits))
        return np.asarray(cosines.mean(axis=0) if self.by == "cosine" else -cosines.var(axis=0))


@register("member-max")
@dataclass(frozen=True)
class MemberMaxima(Rule):
    """A statistic of the members' largest logits or probabilities. The standard deviation is negated."""

    of: str = one_of("logit", "softmax")
    statistic: str = one_of("min", "max", "mean", "std")
    needs: ClassVar = ("member_logits",)

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return self.of == "softmax"

    @property
    @override
    def in_log_odds(self) -> bool:
        return self.of == "softmax" and self.statistic != "std"

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        members = [ScoreInputs(raw_logits=logits) for logits in inputs.member_logits]
        maxima = np.stack([member.max_logits if self.of == "logit" else member.log_odds for member in members])
        if self.statistic == "mean":
            return self.average_member_scores(maxima)
        if self.statistic == "std":
            if self.of == "softmax":
                maxima = sigmoid(-maxima)  # 1 - p has the standard deviation of p, and does not saturate.
            return np.asarray(-maxima.std(axis=0))
        return np.asarray(maxima.min(axis=0) if self.statistic == "min" else maxima.max(axis=0))
