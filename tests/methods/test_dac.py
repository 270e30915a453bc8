import numpy as np
import pytest
import torch

from osrbench.methods.dac import DAC, DACSettings
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import make_batch, make_context, name_losses

GOLDEN_BUFFER_NAMES = ("d_bank", "m_bank", "w_bank", "queue_e", "queue_t")


@pytest.mark.parametrize("case", load_golden("dac")["cases"], ids=["epoch 0", "soft", "joint and hard"])
def test_dac_losses_and_state_match_golden(case):
    params, inputs = case["params"], make_leaf_tensors(case)
    settings = DACSettings(3, 4, queue_batches=2, weighting=params["mask_type"], joint=params["use_joint"])
    method = DAC(settings, make_context({"unlabelled": 14}, {"unlabelled": 8})).double()
    buffers = dict(zip(GOLDEN_BUFFER_NAMES, method.buffers(recurse=False), strict=True))
    for name, buffer in buffers.items():
        buffer.copy_(torch.tensor(case["state_before"][name], dtype=torch.float64))
    method.forward_heads = lambda outputs: (outputs[:, :3], outputs[:, 3:7], outputs[:, 7:].view(-1, 3, 3))
    labelled, *unlabelled = (
        torch.cat([inputs[f"z_{view}"], inputs.get(f"e_{view}", torch.zeros(8, 4)), inputs[f"c_{view}"].flatten(1)], 1)
        for view in "lws"
    )
    step = case["state_before"]["queue_ptr"] // 8
    batch = make_batch(
        params["epoch"], step, inputs["y"], inputs["idx"], labelled=labelled.chunk(2), unlabelled=unlabelled
    )
    assert_matches_golden(name_losses(method.losses(batch)), inputs, case)
    for name, buffer in buffers.items():
        np.testing.assert_allclose(buffer, case["state_after"][name], rtol=1e-7, atol=1e-9)


def test_dac_keeps_last_occurrence_of_repeated_sample():
    method = DAC(DACSettings(), make_context({"unlabelled": 3}, {"unlabelled": 5})).eval()
    images = torch.randn(5, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    indices = torch.tensor([2, 0, 2, 1, 0])
    method.losses(
        make_batch(labels=torch.zeros(5).long(), indices=indices, labelled=[images] * 2, unlabelled=[images] * 2)
    )
    confidences = method.forward_heads(images).head_logits.softmax(2).mean(1).amax(1)
    torch.testing.assert_close(method.confidences, confidences[[4, 3, 2]])


def test_dac_committee_does_not_train_backbone():
    method = DAC(DACSettings(), make_context({"unlabelled": 9}, {"unlabelled": 3}))
    method.forward_heads(torch.randn(4, 1, 16, 16)).head_logits.sum().backward()
    trained_modules = {
        name.partition(".")[0] for name, parameter in method.named_parameters() if parameter.grad is not None
    }
    assert trained_modules == {"projector", "committee"}
