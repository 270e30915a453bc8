"""A taxonomic tree, and hop distances in it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from osrbench.errors import ConfigError, DataFormatError, format_list
from osrbench.utils.arrays import Array
from osrbench.utils.text import normalize_name


class Taxonomy:
    """A tree of species.

    A taxon is identified by its whole lineage, so the gannets and the mulberries, both Morus, are distinct.

    Args:
        frame: A table with one row for each species.
        ranks: Its columns, from the coarsest rank down to the species.
        by_name: Whether to merge taxa of equal name instead, as the published hop lists did.

    Attributes:
        species: The distinct values of the last rank.
        taxa: Shape (n_ranks, n_species). `taxa[r, s]` is the sorted index of the taxon `r` ranks above `species[s]`.

    Raises:
        InputError: If a rank is missing or blank, or a species has two lineages.
    """

    def __init__(self, frame: pd.DataFrame, ranks: Sequence[str], *, by_name: bool = False) -> None:
        self.ranks = tuple(ranks)
        self.species, lineages = _extract_lineages(frame, self.ranks)
        self._species_keys = pd.Index(lineages[self.ranks[-1]])
        levels = []
        parent_taxa = np.zeros(len(lineages), dtype=np.int64)
        for rank in self.ranks:
            name_codes = pd.factorize(lineages[rank], sort=True)[0]
            keys = name_codes if by_name else parent_taxa * len(lineages) + name_codes
            parent_taxa = np.unique(keys, return_inverse=True)[1]
            levels.append(parent_taxa)
        self.taxa: Array = np.stack(levels[::-1])

    @classmethod
    def from_classes(cls, classes: pd.DataFrame, ranks: Sequence[str], *, by_name: bool = False) -> "Taxonomy":
        """Build the tree of a class table, with class ids as species. Without `ranks`, all are one hop apart."""
        return cls(classes, (*ranks, "id"), by_name=by_name)

    def hops(self, known: Iterable[Hashable]) -> dict[Any, int]:
        """Measure each other species' distance from the known ones.

        Args:
            known: The known species, in any letter case and spacing.

        Returns:
            By species, the number of ranks up to its nearest ancestor that has a known species.

        Raises:
            ConfigError: If `known` is empty, or names a species that is not in the tree.
        """
        names = pd.Index(known.tolist() if hasattr(known, "tolist") else list(known))
        if names.empty:
            raise ConfigError("Hops are measured from the known species, so name at least one.")
        keys = pd.Index([normalize_name(name) for name in names.tolist()])
        missing_names = names[~keys.isin(self._species_keys)]
        if len(missing_names):
            raise ConfigError(f"The taxonomy lacks the known species {format_list(missing_names)}; check the spelling.")
        hops = self.compute_hops(self._species_keys.isin(keys))
        return dict(zip(self.species[hops > 0].tolist(), hops[hops > 0].tolist(), strict=True))

    def compute_hops(self, known_mask: Array) -> Array:
        """Return the hop of every species, which is 0 for those in `known_mask`."""
        hops = np.full(len(self.species), len(self.ranks))
        for height in reversed(range(len(self.ranks))):
            hops[np.isin(self.taxa[height], self.taxa[height][known_mask])] = height
        return hops


def has_complete_lineages(classes: pd.DataFrame, ranks: list[str]) -> bool:
    """Return whether every class has a taxon at each of `ranks`."""
    return set(ranks) <= set(classes.columns) and not (classes[ranks].fillna("") == "").to_numpy().any()


def normalize_name_columns(frame: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return `columns` with `normalize_name` applied, once for each distinct value."""
    normalized = {}
    for column in columns:
        normalized[column] = frame[column].map({name: normalize_name(name) for name in frame[column].unique().tolist()})
    return pd.DataFrame(normalized)


def _extract_lineages(frame: pd.DataFrame, ranks: tuple[str, ...]) -> tuple["pd.Index[Any]", pd.DataFrame]:
    """Return the distinct species, and the normalized lineage of each."""
    if not ranks or len(set(ranks)) < len(ranks):
        raise ConfigError(f"ranks must name each column of the taxonomy once, from coarse to fine, got {list(ranks)}.")
    missing_ranks = [rank for rank in ranks if rank not in frame]
    if missing_ranks:
        raise DataFormatError(
            f"The taxonomy has no column {format_list(missing_ranks)}; it has {format_list(frame.columns)}."
        )
    lineages = normalize_name_columns(frame, ranks)
    for rank in ranks:
        blank_rows = lineages.index[lineages[rank].isna()]
        if len(blank_rows):
            raise DataFormatError(f"The taxonomy has no {rank} in row {format_list(blank_rows)}; fill it in.")
    is_first = ~lineages.duplicated().to_numpy()
    lineages = lineages[is_first]
    species = frame[ranks[-1]][is_first]
    species_keys = lineages[ranks[-1]]
    is_conflict = species_keys.duplicated().to_numpy()
    if is_conflict.any():
        rows = format_list(lineages.index[species_keys == species_keys[is_conflict].iloc[0]])
        raise DataFormatError(
            f"The taxonomy gives {species[is_conflict].iloc[0]} different lineages in rows {rows}; keep one."
        )
    return pd.Index([name.strip() if isinstance(name, str) else name for name in species.tolist()]), lineages
