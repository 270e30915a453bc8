"""Scoring rules, which map a model's outputs to one score for each sample. Higher means more likely known."""

from osrbench.scores.base import RULES, Rule, compute_scores, create, parse, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.linear_head import LinearHead
from osrbench.scores.training_statistics import TrainingStatistics

__all__ = [
    "RULES",
    "LinearHead",
    "Rule",
    "ScoreInputs",
    "TrainingStatistics",
    "compute_scores",
    "create",
    "parse",
    "register",
]
