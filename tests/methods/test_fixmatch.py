import pytest

from osrbench.methods import MethodContext
from osrbench.methods.fixmatch import FixMatch, FixMatchSettings
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import make_batch


@pytest.mark.parametrize("case", load_golden("fixmatch")["cases"], ids=["soft", "hard"])
def test_fixmatch_losses_match_golden(case):
    inputs = make_leaf_tensors(case)
    settings = FixMatchSettings(targets="hard" if case["params"]["hard_label"] else "soft")
    method = FixMatch(settings, MethodContext(lambda logits: (logits, logits), 3, {}, {}))
    batch = make_batch(labels=inputs["y"], labelled=[inputs["z_l"]], unlabelled=[inputs["z_w"], inputs["z_s"]])
    supervised, auxiliary = method.losses(batch)
    assert_matches_golden({"sup": supervised, "unsup": auxiliary, "total": supervised + auxiliary}, inputs, case)
