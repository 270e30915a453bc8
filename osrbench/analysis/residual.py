"""How far the novel classes' labels lie from the span of a graph's leading eigenvectors."""

from typing import NamedTuple

import numpy as np

from osrbench.errors import ConfigError, DataFormatError
from osrbench.utils.arrays import Array, ArrayLike, as_finite_array, as_label_array, to_numpy

MAX_VERTICES = 10_000
RANK_TOLERANCE = 1e-10  # Absolute for blocks of an orthonormal basis, which can be pure rounding error.


class Residual(NamedTuple):
    """The decomposition `residual = (1 - covered) * (ignorance * |y|) ** 2`, where y holds the labels.

    Attributes:
        residual: The least squared error of a linear map from the embedding to y.
        ignorance: The fraction of the norm of y that lies on the discarded eigenvectors.
        covered: The fraction of that component's squared norm that the known classes' rows account for.
    """

    residual: float
    ignorance: float
    covered: float


def graph_residual(adjacency: ArrayLike, labelled: int, y: ArrayLike, k: int, *, normalise: bool = True) -> Residual:
    """Compute the residual of a graph's `k` leading eigenvectors.

    Args:
        adjacency: A symmetric matrix, shape (n, n).
        labelled: The number of leading vertices that belong to known classes.
        y: The labels of the other vertices: zeros and ones or classes, shape (n - labelled,), or a one-hot matrix.
        k: The embedding's dimension.
        normalise: Whether to divide each edge by the square root of the product of its vertices' degrees.

    Returns:
        The residual and its decomposition.

    Raises:
        InputError: If the graph is not symmetric or too large, or its `k` leading eigenvectors are not unique.
    """
    graph = as_finite_array(adjacency, "adjacency", 2).astype(float)
    if len(graph) > MAX_VERTICES:
        raise DataFormatError(
            f"adjacency may have {MAX_VERTICES:,} vertices, got {len(graph):,}; use estimate_from_features."
        )
    if graph.shape != graph.T.shape or not np.allclose(graph, graph.T):
        raise DataFormatError(f"adjacency must be square and symmetric; its shape is {graph.shape}.")
    if not 1 <= k < len(graph):
        raise ConfigError(f"k must be in [1, {len(graph) - 1}], got k={k}.")
    if normalise:
        degrees = graph.sum(axis=1)
        if (degrees <= 0).any():
            raise DataFormatError(
                f"Vertex {degrees.argmin()} has no positive degree; connect it, or pass normalise=False."
            )
        graph /= np.sqrt(np.outer(degrees, degrees))
    eigenvalues, eigenvectors = np.linalg.eigh(graph)
    order = np.argsort(-np.abs(eigenvalues))
    singular_values = np.abs(eigenvalues[order])
    if singular_values[k - 1] - singular_values[k] <= RANK_TOLERANCE * singular_values[0]:
        raise ConfigError(f"Singular values {k} and {k + 1} are equal, so the leading {k} are not unique; change k.")
    targets = _build_targets(y, len(graph), labelled)
    discarded = eigenvectors[:, order[k:]]
    missed = discarded[labelled:].T @ targets
    covered_norm = np.square(_get_column_space(discarded[:labelled].T).T @ missed).sum()
    residual = _compute_least_squares_error(eigenvectors[labelled:, order[:k]], targets)
    return _build_residual(residual, np.square(missed).sum(), covered_norm, targets)


def estimate_from_features(known: ArrayLike, novel: ArrayLike, y: ArrayLike, k: int) -> Residual:
    """Estimate the residual, with the features' `k` leading singular vectors in place of the graph's eigenvectors.

    Args:
        known: The features of the known classes' samples, shape (n_known, d).
        novel: The features of the novel classes' samples, shape (n_novel, d).
        y: The novel samples' labels, as in `graph_residual`.
        k: The embedding's dimension.

    Returns:
        The estimated residual and its decomposition.

    Raises:
        InputError: If the shapes disagree, or `k` exceeds the features' rank.
    """
    basis, known_count = compute_leading_basis(known, novel, k)
    return estimate_from_basis(basis, known_count, y)


def compute_leading_basis(known: ArrayLike, novel: ArrayLike, k: int) -> tuple[Array, int]:
    """Return the `k` leading left singular vectors of the stacked features, and the number of known rows."""
    known_features = as_finite_array(known, "known", 2)
    novel_features = as_finite_array(novel, "novel", 2)
    if known_features.shape[1] != novel_features.shape[1]:
        raise DataFormatError(
            f"known and novel must have the same number of features, got {known_features.shape[1]} and "
            f"{novel_features.shape[1]}."
        )
    features = np.vstack([known_features, novel_features], dtype=float)
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    rank = int((eigenvalues > RANK_TOLERANCE * eigenvalues[-1]).sum())
    if not 1 <= k <= rank:
        raise ConfigError(f"The features span {rank:,} dimensions, so k must be in [1, {rank}], got k={k}.")
    return features @ (eigenvectors[:, -k:] / np.sqrt(eigenvalues[-k:])), len(known_features)


def estimate_from_basis(basis: Array, known_count: int, y: ArrayLike) -> Residual:
    """Compute the residual from an orthonormal `basis` whose first `known_count` rows are known samples."""
    targets = _build_targets(y, len(basis), known_count)
    novel_basis = basis[known_count:]
    residual = _compute_least_squares_error(novel_basis, targets)
    missed_norm = max(0.0, np.square(targets).sum() - np.square(novel_basis.T @ targets).sum())
    return _build_residual(residual, missed_norm, missed_norm - residual, targets)


def _build_targets(y: ArrayLike, vertex_count: int, known_count: int) -> Array:
    """Convert labels to a matrix with one row for each unlabelled vertex."""
    if to_numpy(y, "y").ndim == 2:
        targets = as_finite_array(y, "y", 2)
    else:
        labels = as_label_array(y, "y")
        classes = list(dict.fromkeys(labels.tolist()))
        if set(classes) <= {0, 1}:
            classes = [1]
        targets = (labels[:, None] == np.array(classes, object)).astype(float)
    unlabelled_count = vertex_count - known_count
    if known_count < 0 or len(targets) != unlabelled_count or not targets.any():
        raise DataFormatError(
            f"y must label each of the {unlabelled_count:,} unlabelled vertices, and not all with 0; "
            f"it has {len(targets):,} labels."
        )
    return targets


def _get_column_space(matrix: Array) -> Array:
    left_vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return left_vectors[:, singular_values > RANK_TOLERANCE]


def _compute_least_squares_error(embedding: Array, targets: Array) -> float:
    basis = _get_column_space(embedding)
    return float(np.square(targets - basis @ (basis.T @ targets)).sum())


def _build_residual(residual: float, missed_norm: float, covered_norm: float, targets: Array) -> Residual:
    """Build the result from squared norms."""
    covered = float(np.clip(covered_norm / missed_norm, 0, 1)) if missed_norm > RANK_TOLERANCE**2 else 1.0
    return Residual(residual, float(np.sqrt(missed_norm / np.square(targets).sum())), covered)
