import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score

from osrbench import metrics


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 2, None])), max_size=30))
def test_balanced_accuracy_matches_scikit_learn(samples):
    labels, predictions = zip(*samples, (0, 0), (1, None), (2, 0), (4, None), strict=True)
    pooled_predictions = [3 if prediction is None else prediction for prediction in predictions]
    expected = pytest.approx(balanced_accuracy_score(np.minimum(labels, 3), pooled_predictions))
    assert metrics.balanced_accuracy(labels, predictions, {0, 1, 2}) == expected
    assert metrics.balanced_accuracy(torch.tensor(labels), np.array(predictions, dtype=float), range(3)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0, -1], [0]), "prediction -1 is none of the known classes"),
        (([0, 1], ["0", None], [0]), "prediction '0'"),
        (([0, 0], [0, None], [0]), "no unknown samples"),
        (([0, 5], [0, None], [0, 1]), "none has 1"),
        (([0, None], [0, None], [0]), "labels has no value"),
    ],
)
def test_balanced_accuracy_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.balanced_accuracy(*arguments)
