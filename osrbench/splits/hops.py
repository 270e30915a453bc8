"""Holding out taxa at every rank, so that unknown species lie at every distance (Lang et al., 2024)."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from osrbench.splits.taxonomy import Taxonomy
from osrbench.utils.arrays import Array

# At each rank, the fifth of the taxa with the most images is protected, and another fifth is held out.
HOLDOUT_DIVISOR = 5


def select_known_classes(
    taxonomy: Taxonomy,
    candidate_mask: Array,
    image_counts: Array,
    seed: int,
    order_taxa: Callable[[set[int]], list[int]] = sorted,
) -> Array:
    """Select the known species by holding out taxa from the coarsest rank to the finest.

    Args:
        taxonomy: The tree of all species.
        candidate_mask: The species that may be known, shape (n_species,).
        image_counts: Each species' number of training images, shape (n_species,).
        seed: The seed of NumPy's legacy generator.
        order_taxa: Orders the taxa before each draw. The published lists need `list`, which is CPython's set order.

    Returns:
        A mask of the known species, shape (n_species,).
    """
    rng = np.random.RandomState(seed)
    known_mask = candidate_mask.copy()
    parents = np.vstack([taxonomy.taxa[1:], np.zeros_like(taxonomy.taxa[0])])
    for taxa, parent_taxa in zip(taxonomy.taxa[::-1], parents[::-1], strict=True):
        distinct_taxa, taxon_indices = np.unique(taxa[candidate_mask], return_inverse=True)
        quota = len(distinct_taxa) // HOLDOUT_DIVISOR
        if quota == 0:
            continue
        taxon_sizes = np.bincount(taxon_indices, image_counts[candidate_mask])
        taxa_by_size = distinct_taxa[np.argsort(taxon_sizes, kind="stable")]
        already_held_out = set(taxa[candidate_mask & ~known_mask].tolist())
        eligible_taxa = order_taxa(set(taxa_by_size[:-quota].tolist()) - already_held_out)

        # One child of every parent is protected, so that holding out a taxon never removes its parent too.
        parent_by_taxon = dict(zip(taxa[candidate_mask].tolist(), parent_taxa[candidate_mask].tolist(), strict=True))
        children = defaultdict(list)
        for taxon in eligible_taxa:
            children[parent_by_taxon[taxon]].append(taxon)
        protected_taxa = {int(rng.choice(children[parent])) for parent in sorted(children)}
        eligible_taxa = order_taxa(set(eligible_taxa) - protected_taxa)

        holdout_count = quota if quota < len(eligible_taxa) else len(eligible_taxa) // 2
        known_mask &= ~np.isin(taxa, rng.choice(eligible_taxa, holdout_count, replace=False))
    return known_mask
