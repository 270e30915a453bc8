"""Metrics on arrays. Rates lie in [0, 1], and a higher score means more likely known."""

from osrbench.metrics.calibration import calibration_error
from osrbench.metrics.classification import balanced_accuracy
from osrbench.metrics.clustering import clustering_accuracy
from osrbench.metrics.detection import curves, detection, retrieval
from osrbench.metrics.resampling import detection_intervals

MINIMIZED_METRICS = ("fpr95", "calibration_error")  # For all others, a higher value is better.

__all__ = [
    "MINIMIZED_METRICS",
    "balanced_accuracy",
    "calibration_error",
    "clustering_accuracy",
    "curves",
    "detection",
    "detection_intervals",
    "retrieval",
]
