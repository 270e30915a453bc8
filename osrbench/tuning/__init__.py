"""Choosing settings on validation unknowns, and adding rules to finished runs."""

from osrbench.tuning.api import tune
from osrbench.tuning.rescoring import rescore
from osrbench.tuning.result import Trial, TuningResult

__all__ = ["Trial", "TuningResult", "rescore", "tune"]
