import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from osrbench.splits.stratify import stratified_group_holdout


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=60), st.integers(0, 99))
def test_holdout_divides_no_group_and_empties_no_class(rows, seed):
    samples = pd.DataFrame(rows, columns=["class_id", "leakage_group"])
    is_held_out = stratified_group_holdout(samples, 0.3, seed)
    assert set(samples["leakage_group"][is_held_out]).isdisjoint(samples["leakage_group"][~is_held_out])
    assert set(samples["class_id"][~is_held_out]) == set(samples["class_id"])


def test_holdout_takes_fraction_of_every_class():
    samples = pd.DataFrame({"class_id": np.repeat(range(5), [1, 2, 9, 50, 1001])})
    assert np.bincount(samples["class_id"], stratified_group_holdout(samples, 0.2, 0)).tolist() == [0, 1, 2, 10, 200]
