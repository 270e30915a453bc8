"""The rows of a record."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from osrbench.metrics.confidence_intervals import Estimate, compute_confidence_interval

ResultKey = tuple[str, str, str]  # The rule, the subset and the metric.


class Result(NamedTuple):
    """One metric of one rule on one subset.

    Attributes:
        rule: The rule's name.
        subset: "all", "hop-1" and so on, or "unlabelled".
        metric: The metric's name.
        value: The rate, in [0, 1].
        seed: The seed, or None for the mean over seeds.
        low: The lower bound of its 95% confidence interval, if it has one.
        high: The upper bound.
        deviation: The sample standard deviation over seeds, for a mean of several.
    """

    rule: str
    subset: str
    metric: str
    value: float
    seed: int | None
    low: float | None = None
    high: float | None = None
    deviation: float | None = None

    @property
    def key(self) -> ResultKey:
        """The rule, the subset and the metric."""
        return self.rule, self.subset, self.metric

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that have a value, and `seed`."""
        return {name: value for name, value in self._asdict().items() if value is not None or name == "seed"}


def build_seed_results(estimates: Mapping[ResultKey, Estimate], seed: int) -> list[Result]:
    """Build one seed's results."""
    return [_build_result(key, [estimate], seed) for key, estimate in estimates.items()]


def build_mean_results(estimates_by_seed: Sequence[Mapping[ResultKey, Estimate]]) -> list[Result]:
    """Build the mean over seeds of each result that every seed has."""
    return [
        _build_result(key, [estimates[key] for estimates in estimates_by_seed], None)
        for key in estimates_by_seed[0]
        if all(key in estimates for estimates in estimates_by_seed)
    ]


def group_values_by_key(results: Iterable[Result]) -> dict[ResultKey, list[float]]:
    """Collect the values of per-seed results."""
    values = defaultdict(list)
    for result in results:
        values[result.key].append(result.value)
    return values


def _build_result(key: ResultKey, estimates: Sequence[Estimate], seed: int | None) -> Result:
    values = [estimate.value for estimate in estimates]
    low, high = compute_confidence_interval(estimates) or (None, None)
    return Result(
        *key, statistics.fmean(values), seed, low, high, statistics.stdev(values) if len(values) > 1 else None
    )
