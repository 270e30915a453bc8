"""Numerically stable array functions that the rules share."""

import numpy as np

from osrbench.utils.arrays import Array


def rowwise_dot(first: Array, second: Array) -> Array:
    """Compute inner products along the last axis."""
    return np.asarray(np.einsum("...i,...i->...", first, second))


def l2_norms(vectors: Array) -> Array:
    """Compute Euclidean norms along the last axis."""
    return np.asarray(np.sqrt(rowwise_dot(vectors, vectors)))


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """Compute log(sum(exp(values))) along `axis` without overflow."""
    maximum = values.max(axis=axis, keepdims=True)
    shifted = values - maximum
    return np.asarray(maximum.squeeze(axis) + np.log(np.exp(shifted, out=shifted).sum(axis=axis)))


def log_sigmoid(log_odds: Array) -> Array:
    """Convert log-odds to log-probabilities."""
    return np.asarray(-np.logaddexp(0, -log_odds))


def sigmoid(log_odds: Array) -> Array:
    """Convert log-odds to probabilities."""
    return np.asarray(np.exp(log_sigmoid(log_odds)))
