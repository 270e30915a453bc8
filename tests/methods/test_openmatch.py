import pytest
import torch

from osrbench.methods.openmatch import OpenMatch, OpenMatchSettings
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import make_batch, make_context, name_losses


@pytest.mark.parametrize("case", load_golden("openmatch")["cases"], ids=["epoch 0", "epoch 10"])
def test_openmatch_losses_match_golden(case):
    inputs = make_leaf_tensors(case)
    method = OpenMatch(OpenMatchSettings(consistency_weight=case["params"]["lambda_socr"]), make_context())
    method.forward_heads = lambda outputs: outputs.split([3, 6], 1)
    method.network.forward = lambda logits: (logits, logits)
    batch = make_batch(
        case["params"]["epoch"],
        labels=inputs["y"],
        labelled=torch.cat([inputs["z_l"], inputs["o_l"]], 1).chunk(2),
        unlabelled=[torch.nn.functional.pad(inputs[name], (3, 0)) for name in ("o_u0", "o_u1")],
        selected=[inputs["z_w"], inputs["z_s"]],
    )
    assert_matches_golden(name_losses(method.losses(batch)), inputs, case)


def test_openmatch_reselects_inliers_when_due():
    method = OpenMatch(OpenMatchSettings(select_every=4), make_context())
    outputs = {"score:openmatch": torch.tensor([0.9, 0.5, 0.2, 0.6])}
    selections = {}
    for epoch in (0, 9, 10, 13, 15, 17, 18):
        if selection := method.start_epoch(epoch, lambda *_: outputs):
            selections[epoch] = selection["selected"].tolist()
    assert selections == {10: [0, 3], 15: [0, 3], 18: [0, 3]}
