"""Print the coverage of the intervals, and the paired test's false-positive rate: python tools/simulate_intervals.py.

Scores are normal, with 40% of their variance shared within a class. Each cell is the range over the seven metrics.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from osrbench.metrics.confidence_intervals import Estimate, compute_confidence_interval, compute_paired_test
from osrbench.metrics.detection import ThresholdCounts
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT, ClassJackknife, DetectionJackknife
from osrbench.report.table import Table
from osrbench.utils.arrays import Array

TRIAL_COUNT = 2000
SEPARATION = 1.2
CLASS_SIZES: dict[str, Callable[[np.random.Generator, int], Array]] = {
    "equal": lambda rng, count: np.full(count, 10),
    "log-normal": lambda rng, count: np.ceil(rng.lognormal(2, 1, count)).astype(int),
    "Zipf": lambda rng, count: np.maximum(1, 300 // np.arange(1, count + 1)),
    "one dominant": lambda rng, count: np.append(1000, np.full(count - 1, 10)),
}
CASES = [*product(("equal", "log-normal", "Zipf"), (4, 20, 100, 1000)), ("one dominant", 30)]


def _draw_scores(rng: np.random.Generator, labels: Array) -> Array:
    return 0.4**0.5 * rng.normal(size=labels[-1] + 1)[labels] + 0.6**0.5 * rng.normal(size=len(labels))


def _estimate_two_models(rng: np.random.Generator, labels: Array, resample_count: int) -> list[dict[str, Estimate]]:
    """Evaluate two equally good models that share half of their scores' variance."""
    jackknife = DetectionJackknife(*(ClassJackknife(labels, len(labels), resample_count, side) for side in range(2)))
    shared_scores = [_draw_scores(rng, labels) for _ in range(2)]
    estimates = []
    for _ in range(2):
        known, unknown = ((shared + _draw_scores(rng, labels)) / 2**0.5 for shared in shared_scores)
        known += SEPARATION
        is_correct = known + _draw_scores(rng, labels) > 0
        counts = ThresholdCounts.from_scores(known, unknown, is_correct)
        estimates.append(jackknife.estimate_metrics(counts, known, unknown, is_correct))
    return estimates


def _format_range(rows: list[list[bool]]) -> str:
    percentages = 100 * np.mean(rows, axis=0)
    return f"{percentages.min():.1f} to {percentages.max():.1f}"


def main() -> None:
    """Run the simulation."""
    rng = np.random.default_rng(0)
    true_values, _ = _estimate_two_models(rng, np.arange(2_000_000), resample_count=0)
    rows = []
    for distribution, class_count in CASES:
        is_covered, is_rejected = [], []
        for _ in range(TRIAL_COUNT):
            labels = np.repeat(np.arange(class_count), CLASS_SIZES[distribution](rng, class_count))
            first, second = _estimate_two_models(rng, labels, DEFAULT_RESAMPLE_COUNT)
            intervals = {name: compute_confidence_interval([first[name]]) for name in first if first[name].errors}
            is_covered.append([low <= true_values[name].value <= high for name, (low, high) in intervals.items()])
            tests = [compute_paired_test([first[name]], [second[name]], same_seeds=True) for name in intervals]
            is_rejected.append([test.p_value < 0.05 for test in tests])
        rows.append([distribution, f"{class_count:,}", _format_range(is_covered), _format_range(is_rejected)])
    print(Table("Intervals", ["class sizes", "classes a side", "coverage", "false positives"], rows).to_markdown())


if __name__ == "__main__":
    main()
