"""From a model's outputs and a split to results."""

from osrbench.evaluation.api import evaluate
from osrbench.evaluation.comparison import Comparison, compare
from osrbench.evaluation.detector import DetectionResult, OpenSetDetector
from osrbench.evaluation.outputs import Outputs
from osrbench.evaluation.record import Record
from osrbench.evaluation.results import Result

__all__ = ["Comparison", "DetectionResult", "OpenSetDetector", "Outputs", "Record", "Result", "compare", "evaluate"]
