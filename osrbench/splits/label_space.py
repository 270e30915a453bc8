"""The mapping between a model's logit columns and a split's classes or taxa."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.splits.split import Split
from osrbench.splits.taxonomy import Taxonomy, has_complete_lineages
from osrbench.utils.arrays import Array
from osrbench.utils.text import normalize_name


class KnownTaxa(NamedTuple):
    """The taxa of one rank that have a known class.

    Attributes:
        names: Their names, sorted. This is the order of a coarse model's logits.
        class_to_taxon: The index in `names` of each known class's taxon, in ascending order of class id.
    """

    names: list[str]
    class_to_taxon: Array


class ClassMatch(NamedTuple):
    """The result of looking up labels that may be ids or names.

    Attributes:
        columns: Each label's logit column, or -1.
        is_ambiguous: Whether reading them as names would match as many, but other, columns.
    """

    columns: Array
    is_ambiguous: bool = False


@dataclass(frozen=True, eq=False)
class LabelSpace:
    """The known classes, and the rank at which a model predicts them.

    Attributes:
        class_labels: How outputs spell each known class, in ascending order of id.
        class_ids: The known classes' ids, ascending.
        taxa: The known taxa by rank, from fine to coarse.
        rank: The rank that the model predicts, or None if it predicts the classes.
        class_names: The known classes' names, if they have any besides `class_labels`.
    """

    class_labels: Sequence[str]
    class_ids: Array
    taxa: dict[str, KnownTaxa] = field(default_factory=dict)
    rank: str | None = None
    class_names: Sequence[str] = ()

    @classmethod
    def from_split(cls, split: Split, rank: str | None = None) -> "LabelSpace":
        """Build the label space of a split's known classes, or of their taxa at `rank`."""
        class_ids = split.class_ids("known")
        taxa = get_known_taxa(split)
        if rank is not None:
            rank = rank.casefold()
            if not taxa:
                raise ConfigError(
                    f"`rank={rank}` needs a split whose classes have lineages; create it with a taxonomy."
                )
            if rank not in taxa:
                raise make_unknown_name_error("rank above the classes named", rank, taxa)
        class_labels = [str(class_id) for class_id in class_ids.tolist()]
        return cls(class_labels, class_ids, taxa, rank, split.get_class_names()[class_ids].tolist())

    @property
    def column_labels(self) -> Sequence[str]:
        """The label of each logit column."""
        return self.taxa[self.rank].names if self.rank else self.class_labels

    @property
    def column_names(self) -> Sequence[str]:
        """The name that readers see for each logit column."""
        return self.column_labels if self.rank or not self.class_names else self.class_names

    def match_labels(self, labels: Sequence[str]) -> ClassMatch:
        """Look up distinct labels, all as ids or all as names in any letter case, whichever matches more of them."""
        by_id = pd.Index(self.column_labels).drop_duplicates().get_indexer(pd.Index(labels))
        if len(set(self.column_labels)) < len(self.column_labels):
            by_id = np.full(len(labels), -1)  # Two taxa share a name, so a name does not identify a column.
        names = pd.Index([normalize_name(name) for name in self.column_names])
        if not names.is_unique:
            return ClassMatch(by_id)
        by_name = names.get_indexer(pd.Index([normalize_name(label) for label in labels]))
        id_count, name_count = (by_id >= 0).sum(), (by_name >= 0).sum()
        if name_count > id_count:
            return ClassMatch(by_name)
        return ClassMatch(by_id, is_ambiguous=bool(name_count == id_count and (by_id != by_name).any()))

    def get_columns(self, class_ids: Array) -> Array:
        """Return the logit column of each of these known classes."""
        class_indices = np.searchsorted(self.class_ids, class_ids)
        return np.asarray(self.taxa[self.rank].class_to_taxon[class_indices] if self.rank else class_indices)

    def get_ancestor_taxa(self) -> list[Array]:
        """Return, for each rank above the model's, the taxon index of each logit column."""
        ranks = [rank for rank in self._get_predictable_ranks() if rank != self.rank]
        return [self.taxa[rank].class_to_taxon[self._get_example_classes()] for rank in ranks]

    def compute_correct_by_rank(self, predicted_columns: Array, class_ids: Array) -> dict[str, Array]:
        """Return, for the model's rank and those above, whether each prediction lies in the true class's taxon."""
        predicted_classes = self._get_example_classes()[predicted_columns]
        true_classes = np.searchsorted(self.class_ids, class_ids).clip(max=len(self.class_ids) - 1)
        correct_by_rank = {}
        for rank in self._get_predictable_ranks():
            names, class_to_taxon = self.taxa[rank]
            if len(names) > 1:
                correct_by_rank[rank] = class_to_taxon[predicted_classes] == class_to_taxon[true_classes]
        return correct_by_rank

    def _get_predictable_ranks(self) -> list[str]:
        ranks = list(self.taxa)
        return ranks[ranks.index(self.rank) :] if self.rank else ranks

    def _get_example_classes(self) -> Array:
        """Return the index of one class in each logit column."""
        return np.unique(self.get_columns(self.class_ids), return_index=True)[1]


def get_known_taxa(split: Split) -> dict[str, KnownTaxa]:
    """Return the known taxa by rank, from fine to coarse. The result is empty if the split has no lineages."""
    known_classes = split.classes[split.classes["role"] == "known"].sort_values("id")
    if not has_complete_lineages(known_classes, split.ranks):
        return {}
    taxonomy = Taxonomy.from_classes(known_classes, split.ranks)
    taxa_by_rank = {}
    for rank, taxa in zip(reversed(split.ranks), taxonomy.taxa[1:], strict=True):
        names = known_classes[rank].to_numpy(str)[np.unique(taxa, return_index=True)[1]]
        order = np.argsort(names, kind="stable")
        taxa_by_rank[rank] = KnownTaxa(names[order].tolist(), np.argsort(order)[taxa])
    return taxa_by_rank
