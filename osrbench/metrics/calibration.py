"""Expected calibration error."""

import numpy as np

from osrbench.errors import ConfigError, DataFormatError
from osrbench.utils.arrays import ArrayLike, as_bool_array, as_finite_array, check_consistent_length


def calibration_error(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """Compute the expected calibration error over equal-width bins of confidence.

    Args:
        confidence: The probability of each predicted class, shape (n_samples,).
        correct: Whether each prediction is correct, shape (n_samples,).
        bins: The number of bins. The last includes a confidence of 1.

    Returns:
        The sample-weighted mean of the absolute difference between each bin's confidence and accuracy.

    Raises:
        InputError: If there is no sample or no bin, or a confidence is outside [0, 1].
    """
    probabilities = as_finite_array(confidence, "confidence", 1).astype(float)
    is_correct = as_bool_array(correct, "correct")
    check_consistent_length(confidence=probabilities, correct=is_correct)
    if bins < 1:
        raise ConfigError(f"bins must be at least 1, got bins={bins}.")
    if not len(probabilities) or probabilities.min() < 0 or probabilities.max() > 1:
        raise DataFormatError("confidence must hold one or more probabilities in [0, 1].")
    bin_indices = np.searchsorted(np.arange(1, bins) / bins, probabilities, side="right")
    return float(np.abs(np.bincount(bin_indices, probabilities - is_correct)).sum() / len(probabilities))
