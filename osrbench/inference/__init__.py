"""Evaluating and applying a model that was trained elsewhere, from one cached forward pass."""

from osrbench.inference.evaluate_model import evaluate_model
from osrbench.inference.flag import flag

__all__ = ["evaluate_model", "flag"]
