"""Where the rules' matrix products run. Each kernel is written once, against the array API standard."""

from typing import Any

import numpy as np

from osrbench.utils.arrays import Array

DeviceArray = Any  # An array of a backend's library, on its device.


class ArrayBackend:
    """NumPy on the CPU. A subclass runs the same kernels with another library.

    Attributes:
        xp: The array API namespace.
    """

    xp: Any = np

    @property
    def float32_epsilon(self) -> float:
        """The relative precision of the factors in a float32 matrix product."""
        return float(np.finfo(np.float32).eps)

    def to_device(self, array: Array | DeviceArray, dtype: str | None = None) -> DeviceArray:
        """Move `array` to the device, and then convert it to `dtype`. The result may share its memory."""
        return np.asarray(array, dtype)

    def to_numpy(self, array: DeviceArray) -> Array:
        """Move `array` to the host."""
        return np.asarray(array)

    def can_hold(self, byte_count: int) -> bool:
        """Return whether an array of this size may stay on the device."""
        return True

    def find_largest(self, values: DeviceArray, count: int) -> DeviceArray:
        """Return the columns of each row's `count` largest values, in any order. The standard has no such function."""
        first_column = max(0, values.shape[1] - count)
        return np.argpartition(values, first_column, axis=1)[:, first_column:]

    def take_columns(self, values: DeviceArray, columns: DeviceArray) -> DeviceArray:
        """Return `values[i, columns[i, j]]`. NumPy is faster with flat indices than with `take_along_axis`."""
        return values.ravel()[columns + values.shape[1] * np.arange(len(values))[:, None]]


NUMPY_BACKEND = ArrayBackend()


def select_backend(device: str | None) -> ArrayBackend:
    """Return PyTorch for a CUDA device and otherwise NumPy, which needs no import. Apple's `mps` has no float64.

    Raises:
        ConfigError: If there is no such device.
    """
    if device in (None, "cpu", "mps"):
        return NUMPY_BACKEND
    from osrbench.scores.torch_backend import TorchBackend

    return TorchBackend(device)
