import numpy as np
import pytest

from osrbench import metrics
from tests.helpers.golden import load_golden


def test_calibration_error_matches_golden():
    case = load_golden("osr_calibration")
    probabilities = np.array(case["inputs"]["probs"])
    error = metrics.calibration_error(probabilities.max(1), probabilities.argmax(1) == case["inputs"]["y"])
    assert error == pytest.approx(case["intended"]["TCE"])


def test_calibration_error_last_bin_includes_confidence_one():
    assert metrics.calibration_error([1.0, 0.9], [False, True]) == pytest.approx(0.45)
