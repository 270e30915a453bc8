"""The eigenvectors of a covariance. Shrinkage leaves them unchanged, so rules with any shrinkage share them."""

from osrbench.scores.backend import ArrayBackend, DeviceArray
from osrbench.scores.inputs import ScoreInputs
from osrbench.utils.arrays import Array


class Eigenbasis:
    """The coordinates in which a covariance is diagonal.

    Args:
        covariance: Shape (feature_dim, feature_dim).
        center: The origin, shape (feature_dim,).
        backend: Where the products run.
        normalize: Whether samples are scaled to unit norm first.

    Attributes:
        variances: The eigenvalues, ascending and not negative.
    """

    def __init__(self, covariance: Array, center: Array, backend: ArrayBackend, *, normalize: bool) -> None:
        variances, self._vectors = backend.xp.linalg.eigh(backend.to_device(covariance))
        self.variances = backend.to_numpy(variances).clip(0)
        self.backend = backend
        self._center = backend.to_device(center)
        self._normalize = normalize

    def project(self, points: Array) -> Array:
        """Return the coordinates of float64 `points`, which are not normalized."""
        return self.backend.to_numpy((self.backend.to_device(points) - self._center) @ self._vectors)

    def get_coordinates(self, inputs: ScoreInputs) -> DeviceArray:
        """Return the coordinates of a chunk of samples, which are computed once for all rules."""
        if self not in inputs.cache:
            features = inputs.get_device_features(self.backend, normalize=self._normalize)
            inputs.cache[self] = (features - self._center) @ self._vectors
        return inputs.cache[self]
