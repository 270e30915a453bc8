import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from osrbench.splits import Taxonomy
from osrbench.splits.hops import select_known_classes
from tests.helpers.golden import load_golden, load_synthetic_categories


def test_hops_between_single_species_match_golden():
    golden = load_golden("osr_splits")
    taxonomy = Taxonomy(load_synthetic_categories(), [*golden["ranks"][::-1], "id"], by_name=True)
    species = golden["hop_species"]
    assert [[taxonomy.hops([known]).get(other, 0) for other in species] for known in species] == golden["hop_matrix"]


@given(st.lists(st.tuples(*[st.sampled_from("abc")] * 3), min_size=1, max_size=60), st.integers(0, 99))
def test_hops_match_lineage_comparison(lineages, seed):
    ranks = ["order", "family", "genus", "species"]
    rows = [(*lineage, species) for species, lineage in enumerate(lineages)]
    taxonomy = Taxonomy(pd.DataFrame(rows, columns=ranks), ranks)
    known = np.flatnonzero(select_known_classes(taxonomy, np.ones(len(rows), bool), np.arange(len(rows)) % 7, seed))
    expected = {
        species: min(hop for hop in range(5) for other in known if rows[other][: 4 - hop] == row[: 4 - hop])
        for species, row in enumerate(rows)
        if species not in known
    }
    assert taxonomy.hops(known) == expected


def test_taxonomy_normalizes_spellings_and_repeated_rows():
    frame = pd.DataFrame({"genus": ["Süla", " SU\u0308LA. ", "süla"], "species": ["sula", " nebouxii", "Sula"]})
    assert Taxonomy(frame, ["genus", "species"]).hops(["sula"]) == {"nebouxii": 1}


@pytest.mark.parametrize(
    ("genera", "known", "message"),
    [
        (["A", "B", "B"], ["x"], "x different lineages in rows 0, 2"),
        (["A", "B", "A"], ["z"], "lacks the known species z"),
    ],
)
def test_ambiguous_taxonomy_or_missing_species_raises(genera, known, message):
    with pytest.raises(ValueError, match=message):
        Taxonomy(pd.DataFrame({"genus": genera, "species": ["x", "y", "x"]}), ["genus", "species"]).hops(known)
