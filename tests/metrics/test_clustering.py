from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from osrbench import metrics
from tests.helpers.golden import load_golden


@pytest.mark.parametrize(("task_aware", "expected"), [(False, [0.6, 0, 1]), (True, [1, 1, 1])])
def test_clustering_accuracy_task_aware_matches_old_and_new_separately(task_aware, expected):
    result = metrics.clustering_accuracy([0, 0, 1, 1, 1], [7, 7, 7, 7, 7], [0], task_aware=task_aware)
    assert list(result.values()) == expected


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=14), st.randoms(use_true_random=False))
def test_clustering_accuracy_matches_exhaustive_search(samples, rng):
    labels, clusters = map(np.array, zip(*samples, (0, 0), (3, 0), strict=True))
    is_old = labels < 2
    is_matched = max(
        (np.array(matching)[clusters] == labels for matching in permutations(range(4))),
        key=lambda matches: (matches.sum(), matches[is_old].sum()),
    )
    order = rng.sample(range(len(labels)), len(labels))
    cluster_names = np.array(rng.sample([-7, 0, 10**12, 3], 4))
    expected = {
        "accuracy_all": is_matched.mean(),
        "accuracy_old": is_matched[is_old].mean(),
        "accuracy_new": is_matched[~is_old].mean(),
    }
    assert metrics.clustering_accuracy(labels[order], cluster_names[clusters][order], [0, 1]) == pytest.approx(expected)


@pytest.mark.parametrize("case", load_golden("cluster_accuracy")["cases"])
def test_clustering_accuracy_matches_golden(case):
    result = metrics.clustering_accuracy(case["y_true"], case["y_pred"], [])
    assert result == pytest.approx({"accuracy_all": case["acc"], "accuracy_new": case["acc"]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], [0, 1], [0, 1]), "no samples of new"),
        (([0, 1], [0, 1], ["0"]), "No sample has a known class"),
        ((range(30_000), range(30_000), [0]), "too many"),
    ],
)
def test_clustering_accuracy_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.clustering_accuracy(*arguments)
