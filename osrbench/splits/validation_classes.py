"""Choosing the known classes that stand in for unknown ones while settings are tuned."""

import math
from itertools import chain, zip_longest

import numpy as np

from osrbench.errors import ConfigError
from osrbench.splits.hops import HOLDOUT_DIVISOR, select_known_classes
from osrbench.splits.taxonomy import Taxonomy
from osrbench.utils.arrays import Array


def select_validation_classes(taxonomy: Taxonomy, known_mask: Array, image_counts: Array, seed: int) -> Array:
    """Return a mask of a fifth of the known classes, rounded up, at as many hops from the others as possible.

    Raises:
        ConfigError: If fewer than two known classes would remain.
    """
    known_count = int(known_mask.sum())
    if known_count < 3:
        raise ConfigError(
            f"`validation` takes its unknown classes from the known ones, so it needs three, got {known_count}."
        )
    quota = math.ceil(known_count / HOLDOUT_DIVISOR)
    rng = np.random.RandomState(seed)
    is_held_out = np.zeros_like(known_mask)
    if len(taxonomy.ranks) > 1:
        # The hop algorithm holds out a fifth at every rank. Its taxa are taken from each hop in turn while they fit.
        hops = taxonomy.compute_hops(select_known_classes(taxonomy, known_mask, image_counts, seed)) * known_mask
        taxa_by_hop = []
        for hop in range(hops.max(), 0, -1):
            taxa = taxonomy.taxa[hop - 1]
            taxa_by_hop.append(
                [known_mask & (taxa == taxon) for taxon in rng.permutation(np.unique(taxa[hops == hop]))]
            )
        for taxon_mask in chain.from_iterable(zip_longest(*taxa_by_hop, fillvalue=is_held_out)):
            if (is_held_out | taxon_mask).sum() <= quota:
                is_held_out = is_held_out | taxon_mask
    kept_indices = rng.permutation(np.flatnonzero(known_mask & ~is_held_out))[: known_count - quota]
    return np.asarray(known_mask & ~np.isin(np.arange(len(known_mask)), kept_indices))
