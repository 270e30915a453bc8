"""Rules that search for the nearest training features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from osrbench.scores.base import Rule, register
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.knn_search import ExactKNNIndex
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded, one_of
from osrbench.utils.arrays import Array


@register("knn")
@dataclass(frozen=True)
class KNN(Rule):
    """The negative distance to the k-th nearest training feature (Sun et al., 2022), or the mean over all k."""

    k: int | None = bounded(None, 1)
    normalize: bool = True
    reduce: str = one_of("max", "mean")
    needs: ClassVar = ("features",)
    learns_from: ClassVar = ("features",)

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        k = self.k or select_neighbor_count(bank)
        index = bank.get_neighbor_index(normalize=self.normalize)
        return {"k": k, "index": index, "ranking": index.add_distance_ranking(k)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        queries = inputs.normalized_features if self.normalize else inputs.features
        kth_only = self.reduce == "max"
        similarities = _search(self.fitted_state, inputs, queries, kth_only=kth_only)
        if kth_only:
            similarities = similarities[:, :1]
        return np.asarray(-np.sqrt(-2 * similarities).mean(axis=1))


@register("nnguide")
@dataclass(frozen=True)
class NNGuide(Rule):
    """The energy times the mean of the k largest energy-weighted cosines to training features (Park et al., 2023)."""

    k: int | None = bounded(None, 1)
    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("logits", "features")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        k = self.k or select_neighbor_count(bank)
        index = bank.get_neighbor_index(normalize=True)
        return {"k": k, "index": index, "ranking": index.add_inner_product_ranking(k, bank.logit_summary.energies)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        similarities = _search(self.fitted_state, inputs, inputs.normalized_features)
        return np.asarray(inputs.energy * similarities.mean(axis=1))


def select_neighbor_count(bank: TrainingStatistics) -> int:
    """Return a third of the square root of the class size. A k near the class size would reach into other classes."""
    return max(1, round(math.sqrt(bank.class_size or 1) / 3))


def _search(state: Mapping[str, Any], inputs: ScoreInputs, queries: Array, *, kth_only: bool = False) -> Array:
    """Return the neighbors' similarities. The first rule to search an index does so for all the others too."""
    index: ExactKNNIndex = state["index"]
    if index not in inputs.cache:
        inputs.cache[index] = index.find_candidates(queries)
    candidates = inputs.cache[index][state["ranking"]]
    return index.select_neighbors(queries, state["ranking"], candidates, state["k"], kth_only=kth_only).similarities
