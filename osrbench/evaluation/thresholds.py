"""Policies for choosing the score below which a sample is rejected. The default uses no test data."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.metrics.otsu import compute_otsu_threshold
from osrbench.scores import Rule
from osrbench.utils.arrays import Array

MODEL_DECISION = "own"
NO_THRESHOLD = "none"
OTSU_ON_TEST = "otsu-test"
CROSS_FITTED = "cross-fitted"
DEFAULT_ACCEPTANCE = "accept-95"
SCORE_SIGNS = {"known": 1.0, "unknown": -1.0}
# With fewer val samples, the acceptance rate varies by more than half a point, and a probe is cross-fitted instead.
PRECISE_VAL_SIZE = 2000


class CalibrationData(NamedTuple):
    """What a threshold may be fitted on.

    Attributes:
        subset_sizes: The number of samples with outputs, in any of "labelled", "val" and "unlabelled".
        can_cross_fit: Whether no classifier among the outputs was trained on the labelled samples, except a probe.
        has_probe: Whether the logits are those of a probe on features that were not trained on these samples.
        has_model_decision: Whether the outputs reject samples themselves.
    """

    subset_sizes: Mapping[str, int]
    can_cross_fit: bool = False
    has_probe: bool = False
    has_model_decision: bool = False


@dataclass(frozen=True)
class ThresholdPolicy:
    """How thresholds are chosen.

    Attributes:
        name: The record's `threshold_rule`.
        subset: The training subset on which they are fitted, if any.
        acceptance_rate: The fraction of known samples to accept. Without it, fitting uses Otsu's method.
        fixed_value: A threshold that the user gave, in the rule's usual units.
        omission_reason: Why there is no threshold, although the outputs include training samples.
    """

    name: str
    subset: str | None = None
    acceptance_rate: float | None = None
    fixed_value: float | None = None
    omission_reason: str | None = None

    def fit(self, scores: Array, rule: Rule, sign: float = 1.0, weights: Array | None = None) -> float | None:
        """Fit a threshold for `sign * scores`. Otsu's bins run in the direction of the unsigned scores."""
        if self.acceptance_rate is not None:
            return compute_acceptance_threshold(sign * scores, self.acceptance_rate, weights)
        usual_threshold = np.array(compute_otsu_threshold(rule.to_usual_units(scores)))
        # Probabilities that have all rounded to 1 would give an infinite threshold.
        return sign * float(np.clip(rule.from_usual_units(usual_threshold), scores.min(), scores.max()))


def select_threshold_policy(option: str | float | None, data: CalibrationData) -> ThresholdPolicy:
    """Resolve the `threshold` argument, which is None for the default.

    Raises:
        ConfigError: If `option` is unknown, or needs a subset that is not available.
    """
    if option is not None:
        text = str(option).strip().casefold()
    elif data.has_model_decision:
        text = MODEL_DECISION
    elif "unlabelled" in data.subset_sizes:
        text = "otsu"
    else:
        text = DEFAULT_ACCEPTANCE if data.subset_sizes else NO_THRESHOLD

    if text in (NO_THRESHOLD, OTSU_ON_TEST) or (text == MODEL_DECISION and data.has_model_decision):
        return ThresholdPolicy(text)
    if text in ("otsu", "otsu-unlabelled"):
        if "unlabelled" not in data.subset_sizes:
            raise ConfigError("`threshold=otsu` needs outputs for the unlabelled subset of a semi-supervised split.")
        return ThresholdPolicy("otsu-unlabelled", "unlabelled")
    match = re.fullmatch(rf"accept-(\d+\.?\d*)%?(?:-(val|labelled|{CROSS_FITTED}))?", text)
    if match and 1 <= (percent := float(match[1])) <= 100:
        return _select_acceptance_policy(percent, match[2], data)
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return ThresholdPolicy(f"fixed-{value}", fixed_value=value)
    raise ConfigError(
        f"There is no threshold {text!r} here; give accept-95, otsu, {OTSU_ON_TEST}, {NO_THRESHOLD} or a number."
    )


def check_threshold_option(option: str | float | None) -> None:
    """Check the spelling of the `threshold` argument before any outputs exist."""
    sizes = dict.fromkeys(("labelled", "val", "unlabelled"), PRECISE_VAL_SIZE)
    select_threshold_policy(option, CalibrationData(sizes, can_cross_fit=True, has_model_decision=True))


def get_threshold_option(policy_name: str) -> str:
    """Return the `threshold` argument that gives the policy of this name."""
    return policy_name.removeprefix("fixed-").removesuffix("-unlabelled")


def get_score_sign(higher_is: str) -> float:
    """Return the factor that makes a precomputed score higher for known samples."""
    if higher_is not in SCORE_SIGNS:
        raise make_unknown_name_error("direction", higher_is, SCORE_SIGNS)
    return SCORE_SIGNS[higher_is]


def get_min_calibration_size(acceptance_rate: float) -> int:
    """Return the fewest samples whose lowest score accepts a new sample with `acceptance_rate`."""
    return 1 if acceptance_rate == 1 else math.ceil(acceptance_rate / (1 - acceptance_rate) - 1e-9)


def compute_acceptance_threshold(
    known_scores: Array, acceptance_rate: float, weights: Array | None = None
) -> float | None:
    """Return the order statistic that accepts a new sample with at least `acceptance_rate`, as in conformal prediction.

    It is None if the samples are too few for that rate. A rate of 1 gives the lowest score.
    """
    if acceptance_rate == 1:
        return float(known_scores.min())
    if weights is None:
        weights = np.ones(len(known_scores))
    order = np.argsort(known_scores)
    new_weight = weights @ weights / weights.sum()
    weights_below = weights[order].cumsum() - weights[order]
    miss_rates = (weights_below + new_weight) / (weights.sum() + new_weight)
    index = int(np.searchsorted(miss_rates, 1 - acceptance_rate + 1e-12, side="right")) - 1
    return None if index < 0 else float(known_scores[order[index]])


def _select_acceptance_policy(percent: float, origin: str | None, data: CalibrationData) -> ThresholdPolicy:
    name = f"accept-{percent:g}"
    val_size = data.subset_sizes.get("val", 0)
    has_labelled = "labelled" in data.subset_sizes
    can_cross_fit = has_labelled and data.can_cross_fit
    if origin is None:
        sufficient_size = PRECISE_VAL_SIZE if data.has_probe else get_min_calibration_size(percent / 100)
        if can_cross_fit and val_size < sufficient_size:
            origin = CROSS_FITTED
        elif has_labelled and not val_size:
            reason = (
                "a network scores its own training samples too highly to calibrate one. Give outputs for the val "
                f"subset, or `threshold={name}-labelled` if it was not trained on the labelled ones"
            )
            return ThresholdPolicy(NO_THRESHOLD, omission_reason=reason)
        else:
            origin = "val"
    is_available = {"val": bool(val_size), "labelled": has_labelled, CROSS_FITTED: can_cross_fit}
    if not is_available[origin]:
        raise ConfigError(f"`threshold={name}` needs outputs for the val subset, or `fit_outputs`; add them.")
    return ThresholdPolicy(f"{name}-{origin}", "val" if origin == "val" else "labelled", percent / 100)
