import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from osrbench.analysis import estimate_from_features, estimate_from_run, graph_residual
from osrbench.splits import make_split
from tests.helpers.commands import run_cli
from tests.helpers.golden import load_golden
from tests.helpers.training import read_run_matrix, read_run_outputs, train_briefly

GOLDEN = load_golden("ncd_residual")


@pytest.mark.parametrize("case", GOLDEN["toy"], ids=lambda case: case["name"])
def test_graph_residual_matches_golden_toy(case):
    similarities = np.array(case["T"])
    result = graph_residual(similarities @ similarities.T, case["n_labelled"], case["y"], case["k"], normalise=False)
    expected = pytest.approx(case["residual"], rel=1e-7, abs=1e-9)
    assert result.residual == expected
    assert (1 - result.covered) * result.ignorance**2 * 2 == expected


def test_graph_residual_normalizes_by_degrees():
    case = GOLDEN["random"]
    result = graph_residual(case["A"], case["n_labelled"], case["y"], case["k"])
    assert result.residual == pytest.approx(case["residual"])


@given(st.integers(0, 999), st.integers(0, 6), st.integers(3, 9), st.integers(1, 8), st.integers(2, 3))
def test_residual_equals_decomposition_least_squares_and_exact_estimate(seed, known_count, novel_count, k, class_count):
    vertex_count = known_count + novel_count
    assume(k < vertex_count)
    factor = np.random.default_rng(seed).random((vertex_count, vertex_count))
    graph = factor @ factor.T
    targets = np.eye(class_count)[np.arange(novel_count) % class_count]
    result = graph_residual(graph, known_count, targets, k, normalise=False)
    assert result.residual == pytest.approx((1 - result.covered) * result.ignorance**2 * novel_count, abs=1e-8)

    eigenvalues, eigenvectors = np.linalg.eigh(graph)
    embedding = eigenvectors[known_count:, -k:]
    fitted = embedding @ np.linalg.lstsq(embedding, targets)[0]
    assert result.residual == pytest.approx(np.square(targets - fitted).sum(), abs=1e-8)

    features = eigenvectors[:, -k:] * eigenvalues[-k:] ** 0.5
    estimate = estimate_from_features(features[:known_count], features[known_count:], targets, k)
    assert estimate == pytest.approx(result, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.eye(4), 1, [0, 1, 1], 2), "are equal"),
        ((np.triu(np.ones((4, 4))), 1, [0, 1, 1], 2), "symmetric"),
        ((np.diag([0, 1, 2, 3]), 1, [0, 1, 1], 2), "no positive degree"),
        ((np.ones((4, 4)), 1, [0, 1], 1), "each of the 3 unlabelled"),
    ],
)
def test_undefined_residual_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        graph_residual(*arguments)


def test_estimate_from_run_uses_training_features():
    train_briefly("nscl", {"steps": 30}, out="run")
    novel = read_run_outputs("run").merge(make_split("digits", "ncd").subset("unlabelled"))
    known_features = read_run_matrix("run", "features", "labelled")
    expected = estimate_from_features(known_features, np.stack(novel["features"]), novel["class_id"], 10)
    table = estimate_from_run("run")
    assert table.index.tolist() == [*"56789", "all"]
    assert table.loc["all"].tolist() == pytest.approx([len(novel), expected.residual / len(novel), *expected[1:]])
    assert "estimates" in run_cli("residual", "run").stdout
