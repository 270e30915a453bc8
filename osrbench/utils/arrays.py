"""Conversion of lists, NumPy, pandas and torch values to validated NumPy arrays. Inputs are never modified."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from osrbench.errors import DataFormatError, format_count

Array = NDArray[Any]
ArrayLike = Any


def to_numpy(values: ArrayLike, name: str) -> Array:
    """Convert `values` to an array without importing torch. `name` identifies them in error messages."""
    is_tensor = hasattr(values, "detach")
    if is_tensor:
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16.
    try:
        return np.asarray(values)
    except ValueError as error:
        raise DataFormatError(f"{name} has rows of unequal length; make them all the same.") from error


def as_float_array(values: ArrayLike, name: str, ndim: int) -> Array:
    """Convert `values` to a float array with `ndim` dimensions. float32 and float64 inputs keep their dtype."""
    array = to_numpy(values, name)
    if array.dtype not in (np.float32, np.float64):
        if array.dtype.kind in "cUSMm":
            raise DataFormatError(f"{name} must hold real numbers, got {array.dtype.name} values.")
        try:
            array = array.astype(np.float32 if array.dtype == np.float16 else np.float64)
        except (TypeError, ValueError) as error:
            raise DataFormatError(f"{name} must hold numbers only, with none missing.") from error
    if ndim == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != ndim:
        expected = "one number" if ndim == 1 else "one row of numbers"
        raise DataFormatError(f"{name} must hold {expected} for each sample, got shape {array.shape}.")
    return array


def find_non_finite_rows(array: Array) -> Array:
    """Return the indices of the rows that hold a NaN or an infinity."""
    if array.ndim == 1:
        return np.flatnonzero(~np.isfinite(array))
    # Row sums find the candidates without allocating a mask as large as the matrix.
    with np.errstate(all="ignore"):
        candidates = np.flatnonzero(~np.isfinite(np.einsum("ij->i", array)))
    return np.asarray(candidates[~np.isfinite(array[candidates]).all(axis=1)])


def as_finite_array(values: ArrayLike, name: str, ndim: int) -> Array:
    """Convert `values` like `as_float_array`, and check that every value is finite."""
    array = as_float_array(values, name, ndim)
    invalid_rows = find_non_finite_rows(array)
    if len(invalid_rows):
        raise DataFormatError(
            f"{name} is NaN or infinite for {format_count(len(invalid_rows), 'sample')} "
            f"(first: index {invalid_rows[0]}); every value must be finite."
        )
    return array


def as_bool_array(values: ArrayLike, name: str) -> Array:
    """Convert booleans, or zeros and ones, to a boolean vector."""
    array = as_float_array(values, name, 1)
    is_true: Array = array == 1
    if not (is_true | (array == 0)).all():
        raise DataFormatError(f"{name} must be true or false for each sample, not a label or a score.")
    return is_true


def as_label_array(values: ArrayLike, name: str, *, allow_missing: bool = False) -> Array:
    """Convert class names or ids to a vector."""
    if hasattr(values, "shape"):
        array = to_numpy(values, name)
    else:
        # Without dtype=object, NumPy would convert a mixture of strings and numbers to strings.
        array = np.array([value.item() if hasattr(value, "item") else value for value in values], dtype=object)
    if array.ndim != 1:
        raise DataFormatError(f"{name} must be a flat list of classes, got shape {array.shape}.")
    if not allow_missing:
        missing_indices = np.flatnonzero(pd.isna(array))
        if len(missing_indices):
            raise DataFormatError(f"{name} has no value at index {missing_indices[0]}; fill it in.")
    return array


def check_consistent_length(**arrays: Array) -> None:
    """Check that all arrays have the same number of samples."""
    if len({len(array) for array in arrays.values()}) > 1:
        lengths = " but ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise DataFormatError(f"There must be one entry for each sample: {lengths}.")


def group_indices(labels: Array) -> list[Array]:
    """Return the indices of each distinct integer label, in ascending order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
