import pytest
import torch

from osrbench.methods.iomatch import IOMatch, IOMatchOutputs, IOMatchSettings
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import make_batch, make_context, name_losses

TERMS_BY_GOLDEN_NAME = {"ce": "closed", "ova": "one_vs_all", "ui": "inlier", "op": "open", "graph": "graph"}


def make_iomatch(**settings):
    torch.manual_seed(0)
    return IOMatch(IOMatchSettings(**settings), make_context()).double()


def compute_inlier_loss(step=0, **settings):
    """Return the method and its auxiliary loss, on a batch in which every second image is a confident inlier."""
    method = make_iomatch(closed_threshold=0, open_weight=0, **settings)

    def compute_one_vs_all_logits(embeddings):
        signs = torch.arange(len(embeddings)) % 2 * 2.0 - 1
        return signs[:, None] * (torch.arange(6) > 2) + 0 * embeddings[:, :6]

    method.one_vs_all.forward = compute_one_vs_all_logits
    images = torch.randn(3, 6, 1, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    batch = make_batch(1, step, torch.arange(6) % 3, labelled=images[:1], unlabelled=images[1:])
    return method, method.losses(batch).auxiliary.item()


@pytest.mark.parametrize("case", load_golden("iomatch")["cases"], ids=["epoch 0", "epoch 1", "aligned", "graph"])
def test_iomatch_losses_match_golden(case):
    params = case["params"]
    method = make_iomatch(align=params["dist_align"], graph_weight=float(params["use_graph"]))
    inputs = make_leaf_tensors(case)
    labelled, weak, strong = (IOMatchOutputs(*(inputs.get(f"{head}_{view}") for head in "zeov")) for view in "lws")
    terms = method.compute_terms(labelled, inputs["y"], weak, strong, params["epoch"])
    losses = {golden_name: terms[name] for golden_name, name in TERMS_BY_GOLDEN_NAME.items()}
    assert_matches_golden(losses | name_losses(method.combine_terms(terms)), inputs, case)


@pytest.mark.parametrize(("step", "weight"), [(1, 0), (2, 1 / 4), (4, 3 / 4), (9, 1)])
def test_iomatch_ramps_inlier_loss(step, weight):
    _, ramped_loss = compute_inlier_loss(step, ramp_start=2, ramp_steps=4)
    assert ramped_loss == pytest.approx(weight * compute_inlier_loss()[1])


def test_iomatch_by_mask_averages_over_selected_samples():
    assert compute_inlier_loss(by_mask=True)[1] == pytest.approx(2 * compute_inlier_loss()[1])


def test_iomatch_rotation_adds_loss_without_updating_batch_norm():
    plain_method, plain_loss = compute_inlier_loss()
    method, loss = compute_inlier_loss(rotation_weight=1)
    assert loss > plain_loss + 1
    assert torch.equal(method.network.body[1].running_mean, plain_method.network.body[1].running_mean)
