"""One chunk of samples, with the quantities that several rules derive from it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.backend import NUMPY_BACKEND, ArrayBackend, DeviceArray
from osrbench.scores.math import l2_norms, log_sigmoid, log_sum_exp, rowwise_dot
from osrbench.utils.arrays import Array

_EMPTY = np.empty((0, 0))


class cached_array:
    """Like `functools.cached_property`, but read-only, and without the lock that serializes threads in Python 3.11."""

    def __init__(self, function: Callable[[Any], Array]) -> None:
        self._function = function
        self.__doc__ = function.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Array:
        if instance is None:
            return self  # type: ignore[return-value]
        array = self._function(instance)
        array.flags.writeable = False  # Other rules read it too.
        instance.__dict__[self._function.__name__] = array
        return array


@dataclass(eq=False)
class ScoreInputs:
    """The outputs for N samples. Each derived array is float64, is computed on first use, and is shared by all rules.

    Attributes:
        raw_logits: Shape (N, n_classes), in the outputs' dtype.
        raw_features: Shape (N, feature_dim), in the outputs' dtype.
        member_logits: Shape (n_members, N, n_classes).
        indices: The samples' rows in the outputs, shape (N,).
        cache: Intermediate results that rules share, under keys of their choice.
    """

    raw_logits: Array = field(default_factory=lambda: _EMPTY)
    raw_features: Array = field(default_factory=lambda: _EMPTY)
    member_logits: Array = field(default_factory=lambda: _EMPTY)
    indices: Array = field(default_factory=lambda: _EMPTY)
    cache: dict[Hashable, Any] = field(default_factory=dict)

    def get_device_features(self, backend: ArrayBackend, *, normalize: bool = False) -> DeviceArray:
        """Return `features` or `normalized_features` on a backend's device. They must not be modified."""
        if backend is NUMPY_BACKEND:
            return self.normalized_features if normalize else self.features
        if backend not in self.cache:
            self.cache[backend] = backend.to_device(self.raw_features, "float64")
        if normalize:
            return self.cache[backend] / backend.to_device(self.nonzero_feature_norms)[:, None]
        return self.cache[backend]

    def with_temperature(self, temperature: float) -> "ScoreInputs":
        """Return inputs whose logits are sorted within each row and divided by `temperature`."""
        return self if temperature == 1 else ScoreInputs(raw_logits=self.sorted_logits / temperature)

    @cached_array
    def logits(self) -> Array:
        """Shape (N, n_classes)."""
        return self.raw_logits.astype(np.float64)

    @cached_array
    def predicted_columns(self) -> Array:
        """The index of the largest logit, shape (N,)."""
        return np.asarray(self.raw_logits.argmax(axis=1))

    @cached_array
    def max_logits(self) -> Array:
        """Shape (N,)."""
        return np.asarray(self.raw_logits.max(axis=1), np.float64)

    @cached_array
    def sorted_logits(self) -> Array:
        """Ascending within each row. Sums over sorted rows make permuted logits tie exactly."""
        return np.sort(self.raw_logits, axis=1).astype(np.float64, copy=False)

    @cached_array
    def log_odds(self) -> Array:
        """The log-odds of the most probable class against all others, shape (N,)."""
        logits = self.sorted_logits
        if logits.shape[1] == 1:
            return np.full(len(logits), np.inf)
        below_second = logits[:, :-2] - logits[:, -2:-1]
        remainder = np.log1p(np.exp(below_second, out=below_second).sum(axis=1))
        return np.asarray(logits[:, -1] - logits[:, -2] - remainder)

    @cached_array
    def energy(self) -> Array:
        """The log-sum-exp of the logits, shape (N,)."""
        return np.asarray(self.sorted_logits[:, -1] - log_sigmoid(self.log_odds))

    @cached_array
    def sorted_log_probabilities(self) -> Array:
        """The log-softmax of `sorted_logits`."""
        shifted = self.sorted_logits - self.sorted_logits[:, -1:]
        return np.asarray(np.add(shifted, log_sigmoid(self.log_odds)[:, None], out=shifted))

    @cached_array
    def negative_entropy(self) -> Array:
        """The sum of p log p, shape (N,)."""
        return rowwise_dot(np.exp(self.sorted_log_probabilities), self.sorted_log_probabilities)

    @cached_array
    def probabilities(self) -> Array:
        """The softmax, shape (N, n_classes)."""
        weights = np.exp(self.logits - self.max_logits[:, None])
        return np.asarray(np.divide(weights, weights.sum(axis=1, keepdims=True), out=weights))

    @cached_array
    def features(self) -> Array:
        """Shape (N, feature_dim)."""
        return self.raw_features.astype(np.float64)

    @cached_array
    def sorted_features(self) -> Array:
        """Ascending within each row."""
        return np.sort(self.raw_features, axis=1).astype(np.float64, copy=False)

    @cached_array
    def feature_norms(self) -> Array:
        """Shape (N,)."""
        return l2_norms(self.features)

    @cached_array
    def feature_l1_norms(self) -> Array:
        """Shape (N,)."""
        return np.asarray(np.abs(self.features).sum(axis=1))

    @cached_array
    def nonzero_feature_norms(self) -> Array:
        """`feature_norms`, checked to be usable as divisors."""
        check_nonzero_norms(self.feature_norms, self.indices)
        return self.feature_norms

    @cached_array
    def normalized_features(self) -> Array:
        """The features scaled to unit norm."""
        return np.asarray(self.features / self.nonzero_feature_norms[:, None])

    @cached_array
    def member_log_probabilities(self) -> Array:
        """Each member's log-softmax, shape (n_members, N, n_classes)."""
        shifted = self.member_logits - self.member_logits.max(axis=2, keepdims=True)
        return np.asarray(shifted - log_sum_exp(shifted)[..., None])

    @cached_array
    def mean_log_probabilities(self) -> Array:
        """The logarithm of the members' mean softmax, shape (N, n_classes)."""
        return np.asarray(log_sum_exp(self.member_log_probabilities, 0) - np.log(len(self.member_logits)))


def check_nonzero_norms(norms: Array, indices: Array) -> None:
    """Check that the samples at `indices`, whose feature norms are `norms`, can be normalized."""
    if not norms.all():
        raise RuleNotApplicableError(
            f"The feature vector at index {indices[norms.argmin()]} is zero, so it cannot be normalized; fix it, or "
            "use a rule that does not normalize."
        )
