import numpy as np
import pytest
from scipy.spatial.distance import cdist

from osrbench.errors import NotFittedError
from osrbench.evaluation import OpenSetDetector

RNG = np.random.default_rng(0)
CENTERS = 4 * RNG.normal(size=(5, 16))
CLASS_NAMES = np.array(["wren", "crow", "owl", "robin"])


def make_features(class_indices):
    return CENTERS[class_indices] + RNG.normal(size=(len(class_indices), 16))


FIT_CLASSES = np.arange(800) % 4
FIT_FEATURES = make_features(FIT_CLASSES)
NEW_CLASSES = np.arange(2000) % 5
NEW_FEATURES = make_features(NEW_CLASSES)
IS_KNOWN = NEW_CLASSES < 4


@pytest.fixture(scope="module")
def predictions():
    detector = OpenSetDetector(rule="knn", threshold="accept-95")
    return detector.fit(features=FIT_FEATURES, labels=CLASS_NAMES[FIT_CLASSES]).predict(features=NEW_FEATURES)


def test_detector_accepts_known_samples_at_stated_rate(predictions):
    assert predictions.is_known[IS_KNOWN].mean() == pytest.approx(0.95, abs=0.03)


def test_detector_rejects_unknown_samples(predictions):
    assert not predictions.is_known[~IS_KNOWN].any()


def test_detector_predicts_labels_as_given(predictions):
    assert predictions.labels[IS_KNOWN].tolist() == CLASS_NAMES[NEW_CLASSES[IS_KNOWN]].tolist()


def test_detector_scores_equal_rule_scores():
    result = OpenSetDetector("knn:k=3").fit(features=FIT_FEATURES).predict(features=NEW_FEATURES)
    expected = -np.sqrt(2 * np.sort(cdist(NEW_FEATURES, FIT_FEATURES, "cosine"))[:, 2])
    np.testing.assert_allclose(result.scores, expected)


def test_detector_predict_before_fit_raises():
    with pytest.raises(NotFittedError, match="call fit before predict"):
        OpenSetDetector().predict(features=NEW_FEATURES)
