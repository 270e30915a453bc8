"""Exact nearest-neighbor search. A float32 matrix product finds candidates, and float64 determines their order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.backend import NUMPY_BACKEND, ArrayBackend, DeviceArray
from osrbench.scores.chunks import MATMUL_ROWS, map_matrix
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import l2_norms, rowwise_dot
from osrbench.utils.arrays import Array

BANK_BLOCK_ROWS = 1 << 15  # Limits each thread to 64 MB of products, whatever the bank's size.
GROUP_SIZE = 16
EXTRA_CANDIDATES = 8  # Candidates beyond the k-th show whether rounding could have hidden a closer one.
RERANK_ELEMENTS = 1 << 17
MAX_UNCENTERED_OFFSET = 4  # In units of the bank's spread. A larger common offset would exhaust float32's precision.


class Neighbors(NamedTuple):
    """Search results of shape (n_queries, k), ordered from the k-th nearest neighbor to the nearest."""

    similarities: Array
    indices: Array


class NeighborBank:
    """The vectors among which neighbors are searched. A float32 matrix in host memory is not copied.

    Args:
        features: Shape (n_samples, feature_dim). It must not change afterwards.
        norms: The norm of each row.
        backend: Where the products run.
    """

    def __init__(self, features: Array, norms: Array, backend: ArrayBackend = NUMPY_BACKEND) -> None:
        self.features = features
        self.norms = norms
        self.backend = backend
        with np.errstate(over="ignore"):
            rows = features.astype(np.float32, copy=False)
        self._float32_rows = backend.to_device(rows) if backend.can_hold(rows.nbytes) else rows

    def get_block(self, rows: slice, dtype: str) -> DeviceArray:
        """Return some rows on the device."""
        return self.backend.to_device((self._float32_rows if dtype == "float32" else self.features)[rows], dtype)


class Ranking:
    """One order of the bank's rows: that of `scales * (centered query . row) + offsets`.

    Attributes:
        scales: The factor on each row before it is compared with a query, or None for 1.
        offsets: The term that does not depend on the query, or None if it is the same for all rows.
        is_distance: Whether similarity is minus half the squared distance, instead of the inner product.
        candidate_count: How many rows the float32 search returns.
    """

    def __init__(self, bank: NeighborBank, scales: Array | None, offsets: Array | None, *, is_distance: bool) -> None:
        self.scales = scales
        self.offsets = offsets
        self.is_distance = is_distance
        self.candidate_count = 0
        factors = np.ones(1) if scales is None else np.abs(scales)
        self._max_scale = float(factors.max())
        self._max_scaled_norm = float((factors * bank.norms).max())
        self._max_norm = float(bank.norms.max())
        self._max_offset = 0.0 if offsets is None else float(np.abs(offsets).max())
        self._backend = bank.backend
        self._device_terms = [None if terms is None else bank.backend.to_device(terms) for terms in (scales, offsets)]

    def transform(self, products: DeviceArray, rows: slice, dtype: str, *, in_place: bool) -> DeviceArray:
        """Convert the products with some rows to values in this order."""
        scales, offsets = (
            None if terms is None else self._backend.to_device(terms[rows], dtype) for terms in self._device_terms
        )
        if not in_place:
            products = products * (1 if scales is None else scales)
        elif scales is not None:
            products *= scales
        if offsets is not None:
            products += offsets
        return products

    def compute_tolerances(self, centered_queries: Array) -> Array:
        """Bound each query's float32 rounding error. The bound is infinite where a value could overflow."""
        float32 = np.finfo(np.float32)
        norms = l2_norms(centered_queries)
        magnitudes = norms * self._max_scaled_norm + self._max_offset
        underflows = float(float32.tiny) * (1 + self._max_scale * (1 + norms) + self._max_scaled_norm)
        # The rounding error of a dot product grows with the square root of its length (Higham and Mary, 2019).
        tolerances = 4 * np.sqrt(centered_queries.shape[1]) * (self._backend.float32_epsilon * magnitudes + underflows)
        largest = np.maximum(magnitudes, (1 + norms) * (1 + self._max_norm)) + self._max_scale + 1 / self._max_scale
        return np.where(largest < float(float32.max) / 4, tolerances, np.inf)


class ExactKNNIndex:
    """Searches a bank under several rankings, which share one matrix product.

    Args:
        bank: The vectors.
        normalize: Whether they are scaled to unit norm. The queries must then have unit norm too.
    """

    def __init__(self, bank: NeighborBank, *, normalize: bool) -> None:
        self._bank = bank
        self._unit_scales = 1 / bank.norms if normalize else None
        self._rankings: list[Ranking] = []
        sample = self._get_rows(slice(None, None, max(1, len(bank.features) // MATMUL_ROWS)), self._unit_scales)
        center = sample.mean(axis=0)
        has_large_offset = center @ center > MAX_UNCENTERED_OFFSET**2 * sample.var(axis=0).sum()
        self._center = center if has_large_offset else np.zeros_like(center)

    def add_distance_ranking(self, k: int) -> Ranking:
        """Prepare to find up to `k` neighbors by Euclidean distance."""
        ranking = next((ranking for ranking in self._rankings if ranking.is_distance), None)
        if ranking is None:
            offsets = None
            if self._center.any():
                offsets = self._map_rows(lambda rows: l2_norms(rows - self._center) ** 2 / -2, self._unit_scales)
            elif self._unit_scales is None:
                offsets = self._bank.norms**2 / -2
            ranking = Ranking(self._bank, self._unit_scales, offsets, is_distance=True)
        return self._add_ranking(ranking, k)

    def add_inner_product_ranking(self, k: int, weights: Array) -> Ranking:
        """Prepare to find the `k` largest inner products, each multiplied by its row's weight."""
        scales = weights if self._unit_scales is None else weights * self._unit_scales
        offsets = self._map_rows(lambda rows: rows @ self._center, scales) if self._center.any() else None
        return self._add_ranking(Ranking(self._bank, scales, offsets, is_distance=False), k)

    def find_candidates(self, queries: Array) -> dict[Ranking, Neighbors]:
        """Approximately search for a chunk of float64 `queries`, under every ranking."""
        return self._search(queries - self._center, self._rankings, "float32")

    def select_neighbors(
        self, queries: Array, ranking: Ranking, candidates: Neighbors, k: int, *, kth_only: bool = False
    ) -> Neighbors:
        """Find the exact `k` neighbors from `candidates`. With `kth_only`, only the first column is valid."""
        approximate, indices = candidates.similarities, candidates.indices.copy()
        centered = queries - self._center
        tolerances = ranking.compute_tolerances(centered)[:, None]
        margins = approximate - approximate[:, -k, None]
        is_uncertain = ~(margins[:, 0] < -tolerances[:, 0])  # The negated comparison is also true for NaN.
        if is_uncertain.any() and ranking.candidate_count < len(self._bank.features):
            indices[is_uncertain] = self._search(centered[is_uncertain], [ranking], "float64")[ranking].indices

        needs_rerank = margins >= -tolerances
        if kth_only:
            needs_rerank &= margins <= tolerances
        query_rows, columns = np.nonzero(needs_rerank | is_uncertain[:, None])
        similarities = np.where(margins > 0, np.inf, -np.inf)
        batch_size = max(1, RERANK_ELEMENTS // queries.shape[1])
        for start in range(0, len(query_rows), batch_size):
            batch_rows = query_rows[start : start + batch_size]
            batch_columns = columns[start : start + batch_size]
            similarities[batch_rows, batch_columns] = self._compute_similarities(
                queries[batch_rows], indices[batch_rows, batch_columns], ranking
            )
        order = similarities.argsort(axis=1)[:, -k:]
        return Neighbors(np.take_along_axis(similarities, order, 1), np.take_along_axis(indices, order, 1))

    def _add_ranking(self, ranking: Ranking, k: int) -> Ranking:
        row_count = len(self._bank.features)
        if k > row_count:
            raise RuleNotApplicableError(f"k is {k:,}, but there are only {row_count:,} fit samples; lower k.")
        ranking.candidate_count = max(ranking.candidate_count, min(k + EXTRA_CANDIDATES, row_count))
        if ranking not in self._rankings:
            self._rankings.append(ranking)
        return ranking

    def _search(self, centered_queries: Array, rankings: Sequence[Ranking], dtype: str) -> dict[Ranking, Neighbors]:
        """Return each ranking's largest values in the precision of `dtype`, ascending, and their rows."""
        backend = self._bank.backend
        queries = backend.to_device(centered_queries, dtype)
        block_size = BANK_BLOCK_ROWS if dtype == "float32" else BANK_BLOCK_ROWS // 8
        best: dict[Ranking, Neighbors] = {}
        for start in range(0, len(self._bank.features), block_size):
            rows = slice(start, start + block_size)
            products = queries @ self._bank.get_block(rows, dtype).T
            for ranking in rankings:
                values = ranking.transform(products, rows, dtype, in_place=ranking is rankings[-1])
                columns = _shortlist_largest(values, ranking.candidate_count, backend)
                found = Neighbors(backend.take_columns(values, columns), start + columns)
                if ranking in best:
                    found = Neighbors(
                        *(backend.xp.concat(pair, axis=1) for pair in zip(best[ranking], found, strict=True))
                    )
                kept = backend.find_largest(found.similarities, ranking.candidate_count)
                best[ranking] = Neighbors(*(backend.take_columns(array, kept) for array in found))
        return {ranking: _sort_ascending(*map(backend.to_numpy, found)) for ranking, found in best.items()}

    def _compute_similarities(self, queries: Array, indices: Array, ranking: Ranking) -> Array:
        if not ranking.is_distance:
            return rowwise_dot(self._get_rows(indices, ranking.scales), queries)
        rows = self._get_rows(indices, None)
        if self._unit_scales is not None:
            rows /= self._bank.norms[indices, None]  # As for the queries, so that a copy has the distance 0.
        rows -= queries
        return rowwise_dot(rows, rows) / -2

    def _get_rows(self, indices: Array | slice, scales: Array | None) -> Array:
        rows = self._bank.features[indices]
        return rows.astype(np.float64) if scales is None else np.asarray(rows * scales[indices, None])

    def _map_rows(self, function: Callable[[Array], Array], scales: Array | None) -> Array:
        return map_matrix(
            lambda inputs: function(self._get_rows(inputs.indices, scales)), "features", self._bank.features
        )


def find_nearest_by_cosine(features: Array, queries: Array, k: int) -> Array:
    """Return the indices of the `k` rows of `features` with the largest cosine to each query, the nearest first."""
    norms = np.maximum(l2_norms(features), np.finfo(np.float32).tiny, dtype=float)
    index = ExactKNNIndex(NeighborBank(features, norms), normalize=False)
    ranking = index.add_inner_product_ranking(k, 1 / norms)

    def search_chunk(inputs: ScoreInputs) -> Array:
        candidates = index.find_candidates(inputs.features)[ranking]
        return index.select_neighbors(inputs.features, ranking, candidates, k).indices[:, ::-1]

    return map_matrix(search_chunk, "features", queries, "searching")


def _sort_ascending(values: Array, indices: Array) -> Neighbors:
    order = values.argsort(axis=1)
    return Neighbors(np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1))


def _shortlist_largest(values: DeviceArray, count: int, backend: ArrayBackend) -> DeviceArray:
    """Return the columns of a superset of each row's `count` largest values.

    The columns are divided into strided groups. The largest values lie in the groups with the largest maxima.
    """
    xp = backend.xp
    row_count, column_count = values.shape
    group_count = column_count // GROUP_SIZE
    if group_count < 2 * count:
        return backend.find_largest(values, count)
    grouped_count = group_count * GROUP_SIZE
    group_maxima = xp.max(xp.reshape(values[:, :grouped_count], (row_count, GROUP_SIZE, group_count)), axis=1)
    best_groups = backend.find_largest(group_maxima, count)
    group_columns = best_groups[:, None, :] + xp.arange(0, grouped_count, group_count, device=values.device)[:, None]
    remaining_columns = xp.arange(grouped_count, column_count, device=values.device)
    remaining_columns = xp.broadcast_to(remaining_columns, (row_count, column_count - grouped_count))
    return xp.concat([xp.reshape(group_columns, (row_count, -1)), remaining_columns], axis=1)
