"""Metrics against scikit-learn, and rules against SciPy in float64."""

from functools import partial

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score, roc_curve

from benchmarks.timing import print_speedup
from osrbench import metrics, scores

SCIPY_RULES = {
    "msp": lambda logits: softmax(logits.astype(np.float64), axis=1).max(axis=1),
    "energy": lambda logits: logsumexp(logits.astype(np.float64), axis=1),
}


def _compute_scikit_learn_metrics(known: np.ndarray, unknown: np.ndarray) -> None:
    all_scores = np.append(known, unknown)
    is_known = np.arange(len(all_scores)) < len(known)
    roc_auc_score(is_known, all_scores)
    average_precision_score(is_known, all_scores)
    average_precision_score(~is_known, -all_scores)
    roc_curve(is_known, all_scores)


def _bootstrap_scikit_learn_auroc(known: np.ndarray, unknown: np.ndarray, class_count: int) -> None:
    rng = np.random.default_rng(0)
    is_known = np.arange(2 * len(known)) < len(known)
    for _ in range(1000):
        resampled = [
            group.reshape(class_count, -1)[rng.integers(class_count, size=class_count)] for group in (known, unknown)
        ]
        roc_auc_score(is_known, np.concatenate(resampled, axis=None))


def main() -> None:
    """Run the benchmark."""
    rng = np.random.default_rng(0)
    for size in (10_000, 100_000, 1_000_000):
        known, unknown = rng.normal(1, size=size * 3 // 5), rng.normal(size=size * 2 // 5)
        print_speedup(
            f"detection, {size:,} scores",
            partial(metrics.detection, known, unknown),
            partial(_compute_scikit_learn_metrics, known, unknown),
        )
        labels, predictions = rng.integers(51, size=(2, size))
        print_speedup(
            f"balanced_accuracy, {size:,} samples",
            partial(metrics.balanced_accuracy, labels, np.where(predictions == 50, np.nan, predictions), range(50)),
            partial(balanced_accuracy_score, labels, predictions),
        )
    for size in (10_000, 100_000):
        known, unknown = rng.normal([[1], [0]], size=(2, size // 2))
        labels = np.arange(size // 2) // 10
        print_speedup(
            f"intervals, {size:,} scores",
            partial(metrics.detection_intervals, known, unknown, known_labels=labels, unknown_labels=labels),
            partial(_bootstrap_scikit_learn_auroc, known, unknown, size // 20),
            repeats=1,
        )
    for sample_count, class_count in ((10_000, 6), (100_000, 1_000)):
        logits = rng.normal(size=(sample_count, class_count)).astype(np.float32)
        for name, scipy_rule in SCIPY_RULES.items():
            print_speedup(
                f"{name}, {sample_count:,} x {class_count:,} logits",
                partial(scores.create(name).score, logits=logits),
                partial(scipy_rule, logits),
                repeats=3,
            )
