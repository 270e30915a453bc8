import numpy as np
import pytest

from osrbench.metrics.otsu import compute_otsu_threshold
from tests.helpers.golden import load_golden


def test_otsu_threshold_matches_golden():
    case = load_golden("ossl_scores")["otsu"]
    assert compute_otsu_threshold(np.array(case["values"])) == pytest.approx(case["threshold"])
