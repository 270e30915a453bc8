from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from osrbench.methods import MethodContext
from osrbench.methods.hierarchy import AdversarialSettings, HierarchyAdversarial, HierarchySupportive
from osrbench.methods.standard import Standard, StandardSettings
from osrbench.models import Network
from osrbench.splits import make_split
from osrbench.training import train
from tests.helpers.files import write_class_directories
from tests.helpers.golden import load_golden, make_leaf_tensors
from tests.helpers.training import make_batch, make_context, make_plan, read_run_matrix, train_briefly


def compute_golden_loss(method_class, settings, case, features, labels, heads, epoch=0):
    """Compute the loss with two `heads` that each span all ranks: one for the classes, and one for the rest."""
    rank_sizes = case["rank_sizes"]
    taxa = np.zeros((len(rank_sizes) - 1, rank_sizes[0]), np.int64)
    taxa[:, labels[:, 0]] = labels[:, 1:].T
    context = MethodContext(Network(nn.Identity(), 1, 1), 6, {}, {}, epochs=100, ancestor_taxa=list(taxa))
    method = method_class(settings, context)
    for rank, layer in enumerate([method.network.classifier, *method.coarse]):
        columns = slice(sum(rank_sizes[:rank]), sum(rank_sizes[: rank + 1]))
        head = heads[min(rank, 1)]
        layer.forward = lambda inputs, head=head, columns=columns: head(inputs)[:, columns]
    return sum(method.losses(make_batch(epoch, labels=labels[:, 0], labelled=[features])))


@pytest.mark.parametrize("case", load_golden("hierarchy_supportive")["cases"])
def test_supportive_loss_matches_golden(case):
    inputs = make_leaf_tensors(case)
    settings = StandardSettings(case["temperature"])
    loss = compute_golden_loss(HierarchySupportive, settings, case, inputs["z"], inputs["y"], [nn.Identity()] * 2)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-7)
    np.testing.assert_allclose(torch.autograd.grad(loss, inputs["z"])[0], case["grad_z"], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(("reversal", "variant"), [("chained", "released"), ("shared", "intended")])
@pytest.mark.parametrize("case", load_golden("hierarchy_adversarial")["cases"])
def test_adversarial_loss_matches_golden(case, reversal, variant):
    inputs = make_leaf_tensors(case)
    settings = AdversarialSettings(case["temperature"], alpha=case["alpha_max"], reversal=reversal)
    heads = [partial(linear, weight=inputs[weight], bias=inputs[bias]) for weight, bias in (("W", "b"), ("V", "c"))]
    epoch = round(100 * case["progress"])
    loss = compute_golden_loss(HierarchyAdversarial, settings, case, inputs["f"], inputs["y"], heads, epoch)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-7)
    loss.backward()
    for name, expected in case[variant]["grads"].items():
        np.testing.assert_allclose(inputs[name].grad, expected, rtol=1e-7, atol=1e-9)


def test_label_smoothing_goes_to_other_classes():
    logits = torch.tensor([[2.0, 1, 0]])
    method = Standard(StandardSettings(smoothing=0.2), make_context())
    expected = -logits.log_softmax(1)[0] @ torch.tensor([0.1, 0.8, 0.1])
    assert method.compute_cross_entropy(logits, torch.tensor([1])) == pytest.approx(expected)


def test_paper_budget_uses_released_reversal():
    settings = make_plan("hierarchy-adversarial", "inat2021", "paper").method.settings
    assert (settings.reversal, settings.alpha) == ("chained", 0.25)


def test_cpu_budget_uses_shared_reversal():
    assert train_briefly("hierarchy-adversarial", {"steps": 2}).settings["reversal"] == "shared"


def test_split_without_taxonomy_raises():
    write_class_directories("photos", "abcd")
    with pytest.raises(ValueError, match="`taxonomy`"):
        train("hierarchy-supportive", split=make_split("folder", data="photos"), budget="cpu")


def test_coarse_supervision_learns_taxa():
    split = make_split("digits", "osr", known=8)
    record = train_briefly("standard", {"steps": 100}, split=split, rank="lookalikes", out="run")
    assert record.value("closed_set_accuracy_lookalikes") > 0.9
    assert read_run_matrix("run").shape[1] <= 5
    assert record.changed == {"steps": 100, "rank": "lookalikes"}
