"""A classifier's last linear layer."""

from typing import NamedTuple

import numpy as np

from osrbench.errors import DataFormatError
from osrbench.scores.backend import ArrayBackend
from osrbench.scores.chunks import MATMUL_ROWS, map_matrix
from osrbench.utils.arrays import Array, ArrayLike, as_finite_array


class LinearHead(NamedTuple):
    """The linear map from features to logits.

    Attributes:
        weight: Shape (n_classes, feature_dim).
        bias: Shape (n_classes,).
    """

    weight: Array
    bias: Array

    @classmethod
    def from_arrays(cls, weight: ArrayLike, bias: ArrayLike | None) -> "LinearHead":
        """Validate `weight` and `bias`, which defaults to zero, and convert them to float64."""
        weight = as_finite_array(weight, "weight", 2).astype(np.float64)
        bias = np.zeros(len(weight)) if bias is None else as_finite_array(bias, "bias", 1).astype(np.float64)
        if len(bias) != len(weight):
            raise DataFormatError(f"weight has {len(weight):,} rows and bias {len(bias):,}; give one for each class.")
        return cls(weight, bias)

    def __call__(self, features: Array) -> Array:
        """Compute the logits of one chunk of features."""
        self.check_feature_dim(features.shape[1])
        return np.asarray(features @ self.weight.T + self.bias)

    def check_feature_dim(self, feature_dim: int) -> None:
        """Check that the head takes features of this size."""
        if feature_dim != self.weight.shape[1]:
            raise DataFormatError(
                f"The head's weight has {self.weight.shape[1]:,} columns for {feature_dim:,} features; "
                "give it with a row for each class."
            )

    def compute_logits(self, features: Array) -> Array:
        """Compute the logits in chunks, without a float64 copy of `features`."""
        return map_matrix(lambda inputs: self(inputs.features), "features", features, "logits")


class DeviceHead:
    """A head whose products run on a backend. It takes and returns NumPy arrays."""

    def __init__(self, head: LinearHead, backend: ArrayBackend) -> None:
        self._weight, self._bias = map(backend.to_device, head)
        self._backend = backend

    def __call__(self, features: Array) -> Array:
        """Compute the float64 logits of one chunk of features."""
        return self._backend.to_numpy(self._backend.to_device(features, "float64") @ self._weight.T + self._bias)


class HeadLogits:
    """The logits of a matrix of features, which are computed for the rows that are read, and never stored."""

    def __init__(self, features: Array, head: LinearHead, backend: ArrayBackend) -> None:
        head.check_feature_dim(features.shape[1])
        self.shape = (len(features), len(head.weight))
        self._features = features
        self._head = DeviceHead(head, backend)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Array:
        features = self._features[rows]
        chunks = np.array_split(features, len(features) // (8 * MATMUL_ROWS) + 1)
        return np.concatenate([self._head(chunk) for chunk in chunks])
