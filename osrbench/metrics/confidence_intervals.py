"""Confidence intervals and paired tests, from jackknife errors and the variation between seeds."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from osrbench.utils.arrays import Array

CONFIDENCE_LEVEL = 0.95
MIN_DEGREES_OF_FREEDOM = 1.0  # One dominant class would otherwise give a quantile in the thousands.


class SamplingError(NamedTuple):
    """The part of an estimate's error that is due to one independently sampled group of classes.

    Attributes:
        deviations: One value for each class, whose squares sum to the variance. Those of two estimates on the same
            samples are paired.
        effective_count: The number of equally large classes that would be as informative, (Σn)² / Σn².
    """

    deviations: Array
    effective_count: float


class Estimate(NamedTuple):
    """A rate and its sampling errors.

    Attributes:
        value: The rate on all samples.
        errors: Its error by group of classes, or None if it has no interval.
    """

    value: float
    errors: Mapping[Hashable, SamplingError] | None = None


class PairedTest(NamedTuple):
    """A difference, its confidence interval and its two-sided p-value."""

    value: float
    low: float
    high: float
    p_value: float


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


def combine_estimates(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Compute a weighted sum of estimates. It has errors if all of them do."""
    value = math.fsum(weight * estimate.value for estimate, weight in zip(estimates, weights, strict=True))
    errors: dict[Hashable, SamplingError] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        if estimate.errors is None:
            return Estimate(value)
        for group, error in estimate.errors.items():
            deviations = weight * error.deviations
            if group in errors:
                deviations += errors[group].deviations
            errors[group] = error._replace(deviations=deviations)
    return Estimate(value, errors)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Compute the mean of estimates."""
    return combine_estimates(estimates, [1 / len(estimates)] * len(estimates))


def compute_confidence_interval(estimates: Sequence[Estimate]) -> tuple[float, float] | None:
    """Compute the interval for the mean of per-seed estimates, from their sampling and between-seed variances.

    It is Wilson's interval for a proportion with that variance, so it stays within [0, 1]. It uses Student's quantile,
    so it widens where classes or seeds are few.
    """
    errors = average_estimates(estimates).errors
    if errors is None:
        return None
    values = [estimate.value for estimate in estimates]
    mean = statistics.fmean(values)
    variance, degrees_of_freedom = _combine_variances([*_get_variances(errors), *_compute_seed_variance(values)])
    # Where all classes agree, as at 0 or 1, no replicate varies, although another class might.
    has_variation = variance > 1e-24 and 0 < mean < 1
    inverse_sample_size = variance / (mean * (1 - mean)) if has_variation else 1 / _get_min_count(errors)
    weight = get_t_quantile(degrees_of_freedom) ** 2 * inverse_sample_size
    center = mean + weight / 2
    half_width = math.sqrt(max(0, weight * mean * (1 - mean) + weight**2 / 4))
    low = max(0.0, (center - half_width) / (1 + weight))
    high = min(1.0, (center + half_width) / (1 + weight))
    return min(mean, low), max(mean, high)


def compute_paired_test(
    first: Sequence[Estimate], second: Sequence[Estimate], *, same_seeds: bool
) -> PairedTest | None:
    """Test the mean of `first` minus that of `second`, for per-seed estimates on the same samples."""
    from scipy.special import stdtr

    errors = combine_estimates([average_estimates(first), average_estimates(second)], [1, -1]).errors
    if errors is None:
        return None
    first_values = [estimate.value for estimate in first]
    second_values = [estimate.value for estimate in second]
    if same_seeds:
        seed_components = _compute_seed_variance(np.subtract(first_values, second_values).tolist())
    else:
        seed_components = _compute_seed_variance(first_values) + _compute_seed_variance(second_values)
    variance, degrees_of_freedom = _combine_variances([*_get_variances(errors), *seed_components])
    difference = statistics.fmean(first_values) - statistics.fmean(second_values)
    standard_error = math.sqrt(variance)
    if standard_error > 1e-12:
        p_value = float(2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error))
    elif difference:  # Every class agrees exactly, so only their number is evidence, as in a sign test.
        p_value = 0.5 ** (_get_min_count(errors) - 1)
    else:
        p_value = 1.0
    margin = get_t_quantile(degrees_of_freedom) * standard_error
    return PairedTest(difference, difference - margin, difference + margin, p_value)


def adjust_p_values(p_values: Array) -> Array:
    """Adjust p-values for multiple comparisons by Holm's method."""
    order = np.argsort(p_values)
    scaled = p_values[order] * np.arange(len(order), 0, -1)
    return np.asarray(np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)])


def get_t_quantile(degrees_of_freedom: float) -> float:
    """Return the number of standard errors on each side of a two-sided interval."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))


def _get_min_count(errors: Mapping[Hashable, SamplingError]) -> float:
    return min(error.effective_count for error in errors.values())


def _get_variances(errors: Mapping[Hashable, SamplingError]) -> list[_VarianceComponent]:
    return [
        _VarianceComponent(float(deviations @ deviations), max(MIN_DEGREES_OF_FREEDOM, effective_count - 1))
        for deviations, effective_count in errors.values()
    ]


def _compute_seed_variance(values: list[float]) -> list[_VarianceComponent]:
    if len(values) < 2:
        return []
    return [_VarianceComponent(statistics.variance(values) / len(values), len(values) - 1)]


def _combine_variances(components: list[_VarianceComponent]) -> _VarianceComponent:
    """Sum variances, with the Welch-Satterthwaite degrees of freedom."""
    total = float(sum(component.variance for component in components))
    if not total:
        return _VarianceComponent(0.0, min(component.degrees_of_freedom for component in components))
    inverse = sum((component.variance / total) ** 2 / component.degrees_of_freedom for component in components)
    return _VarianceComponent(total, 1 / inverse)
