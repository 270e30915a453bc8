"""Cosine similarity of flagged photos to the reference photos, to each other, and to the reference taxa."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from osrbench.scores.knn_search import find_nearest_by_cosine
from osrbench.scores.math import l2_norms
from osrbench.splits.label_space import KnownTaxa
from osrbench.utils.arrays import Array

NEIGHBOR_COUNT = 3
CHUNK_ELEMENTS = 1 << 24
MAX_CALIBRATION_PHOTOS = 2000
MAX_LINKED_PHOTOS = 5000  # Further photos join the group of the nearest of these, if it is near enough.
CUT_CANDIDATE_COUNT = 50
MIN_RANK_PRECISION = 0.9
MIN_RANK_PHOTOS = 20
MIN_RANK_SPECIES = 3


class ReferenceIndex:
    """Compares photos with the reference photos by the cosine of their features.

    Args:
        features: The reference features, shape (n_photos, dim).
        labels: Each one's class, from 0 and with none missing, shape (n_photos,).
    """

    def __init__(self, features: Array, labels: Array) -> None:
        self._order = np.argsort(labels, kind="stable")
        self._features = _normalize(features)[self._order]
        self._labels = labels[self._order]
        self._class_starts = np.unique(self._labels, return_index=True)[1]
        rng = np.random.default_rng(0)
        self._sampled = np.sort(rng.permutation(len(labels))[:MAX_CALIBRATION_PHOTOS])

    def find_neighbors(self, features: Array) -> Array:
        """Return the indices of each photo's nearest reference photos, the nearest first."""
        count = min(NEIGHBOR_COUNT, len(self._labels))
        return np.asarray(self._order[find_nearest_by_cosine(self._features, features, count)])

    def group_photos(self, features: Array) -> Array:
        """Number groups of photos that may each show one species, from 1 and in order of their first photo.

        The groups come from average linkage, cut where that best recovers the reference species.
        """
        from scipy.cluster.hierarchy import fcluster

        if len(features) < 2:
            return np.ones(len(features), np.int64)
        features = _normalize(features)
        cut = self._fit_linkage_cut()
        linked = features[:MAX_LINKED_PHOTOS]
        groups = np.arange(len(features)) + MAX_LINKED_PHOTOS + 1
        groups[: len(linked)] = fcluster(_link(linked), cut, "distance")
        for start in range(len(linked), len(features), MAX_LINKED_PHOTOS):
            similarities = features[start : start + MAX_LINKED_PHOTOS] @ linked.T
            is_near = 1 - similarities.max(axis=1) <= cut
            groups[start + np.flatnonzero(is_near)] = groups[similarities.argmax(axis=1)[is_near]]
        return np.asarray(pd.factorize(groups)[0] + 1)

    def identify_taxa(self, features: Array, taxa_by_rank: Mapping[str, KnownTaxa]) -> tuple[Array, Array]:
        """Return the finest taxon, and its rank, that can be vouched for in photos of new species, or empty strings.

        A photo's margin is how much nearer its nearest taxon is than any other. At each rank, the margin must reach the
        value from which 90% of reference photos get the right taxon when their own species is held out. Only the less
        familiar half of those count, because flagged photos have a close relative less often than the others.
        """
        similarities = self._compute_class_similarities(_normalize(features))
        held_out_labels = self._labels[self._sampled]
        held_out_similarities = self._compute_class_similarities(self._features[self._sampled])
        held_out_similarities[np.arange(len(held_out_labels)), held_out_labels] = -1
        nearest_similarities = held_out_similarities.max(axis=1)
        is_unfamiliar = nearest_similarities <= np.median(nearest_similarities)
        held_out_labels, held_out_similarities = held_out_labels[is_unfamiliar], held_out_similarities[is_unfamiliar]
        names, ranks = np.full((2, len(features)), "", object)
        for rank, (taxon_names, class_to_taxon) in reversed(list(taxa_by_rank.items())):
            if len(taxon_names) < 2:  # Nothing shows whether a new species would fall outside the only taxon.
                continue
            held_out_taxa, held_out_margins = _find_nearest_taxa(held_out_similarities, class_to_taxon)
            is_correct = held_out_taxa == class_to_taxon[held_out_labels]
            taxa, margins = _find_nearest_taxa(similarities, class_to_taxon)
            is_vouched = margins >= _fit_min_margin(held_out_margins, is_correct, held_out_labels)
            names[is_vouched], ranks[is_vouched] = np.array(taxon_names, object)[taxa[is_vouched]], rank
        return names, ranks

    def _compute_class_similarities(self, features: Array) -> Array:
        """Return each photo's cosine to the nearest photo of each class."""
        chunk_count = len(features) * len(self._labels) // CHUNK_ELEMENTS + 1
        chunks = np.array_split(features, chunk_count)
        return np.concatenate(
            [np.maximum.reduceat(chunk @ self._features.T, self._class_starts, 1) for chunk in chunks]
        )

    def _fit_linkage_cut(self) -> float:
        from scipy.cluster.hierarchy import fcluster
        from sklearn.metrics import adjusted_rand_score

        tree = _link(self._features[self._sampled])
        cuts = np.quantile(tree[:, 2], np.linspace(0, 1, CUT_CANDIDATE_COUNT) ** 0.5)
        labels = self._labels[self._sampled]
        return float(max(cuts, key=lambda cut: adjusted_rand_score(labels, fcluster(tree, cut, "distance"))))


def _normalize(features: Array) -> Array:
    return np.asarray(features / np.maximum(l2_norms(features), 1e-30)[:, None], np.float32)


def _link(unit_features: Array) -> Array:
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    distances = squareform((1 - unit_features @ unit_features.T).clip(0), checks=False)
    return np.asarray(linkage(distances, "average"))


def _find_nearest_taxa(class_similarities: Array, class_to_taxon: Array) -> tuple[Array, Array]:
    """Return each row's nearest taxon, and its margin over the nearest other one."""
    taxa = class_to_taxon[class_similarities.argmax(axis=1)]
    other_similarities = np.where(class_to_taxon == taxa[:, None], -1, class_similarities)
    return taxa, class_similarities.max(axis=1) - other_similarities.max(axis=1)


def _fit_min_margin(margins: Array, is_correct: Array, labels: Array) -> float:
    """Return the least margin from which enough photos of enough species are right, or infinity."""
    order = np.argsort(-margins)
    counts = np.arange(1, len(order) + 1)
    is_first_of_species = np.isin(counts - 1, np.unique(labels[order], return_index=True)[1])
    is_sufficient = is_correct[order].cumsum() >= MIN_RANK_PRECISION * (counts + 1)
    is_sufficient &= (counts >= MIN_RANK_PHOTOS) & (is_first_of_species.cumsum() >= MIN_RANK_SPECIES)
    return float(margins[order][is_sufficient].min(initial=np.inf))
