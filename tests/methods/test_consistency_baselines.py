"""SoftMatch, CoMatch, SimMatch, UAGreg and Safe-Student against the released code's values."""

import pytest
import torch
from torch import nn

from osrbench.methods import MethodContext
from osrbench.methods.comatch import CoMatch, CoMatchSettings
from osrbench.methods.safe_student import SafeStudent, SafeStudentSettings
from osrbench.methods.simmatch import SimMatch, SimMatchSettings
from osrbench.methods.softmatch import SoftMatch, SoftMatchSettings
from osrbench.methods.uagreg import UAGreg, UAGregSettings
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import PassThroughNetwork, make_batch, make_context

GOLDEN = load_golden("ossl_other_methods")


def assert_losses_match(method, batch, inputs, case):
    supervised, auxiliary = method.losses(batch)
    assert_matches_golden({"sup": supervised, "total": supervised + auxiliary}, inputs, case)


def as_double(values):
    return torch.tensor(values, dtype=torch.float64)


def join_outputs(inputs, view, *prefixes):
    """Concatenate one view's outputs. Those that the case lacks are unused, and filled with ones."""
    row_count = max(len(inputs.get(f"{prefix}_{view}", ())) for prefix in prefixes)
    parts = [inputs.get(f"{prefix}_{view}", torch.ones(row_count, 4 if prefix == "e" else 3)) for prefix in prefixes]
    return torch.cat(parts, 1)


@pytest.mark.parametrize("case", GOLDEN["softmatch"], ids=["first step", "second step", "confident"])
def test_softmatch_losses_match_golden(case):
    inputs, state = make_leaf_tensors(case), case["state_before"]
    method = SoftMatch(SoftMatchSettings(), MethodContext(PassThroughNetwork(), 3, {}, {})).double()
    method.confidence_mean.fill_(state["mu"])
    method.confidence_variance.fill_(state["var"])
    method.align.mean.copy_(as_double(state["p_mean"] or 0))
    batch = make_batch(labels=inputs["y"], labelled=[inputs["z_l"]], unlabelled=[inputs["z_w"], inputs["z_s"]])
    assert_losses_match(method, batch, inputs, case)


def test_comatch_losses_match_golden():
    (case,) = GOLDEN["comatch"]
    inputs, state = make_leaf_tensors(case), case["state_before"]
    settings = CoMatchSettings(threshold=case["params"]["tau"], embedding_width=4, queue_batches=1)
    method = CoMatch(settings, make_context(batch_sizes={"unlabelled": 16})).double()
    method.queue_embeddings.copy_(as_double(state["queue_e"]))
    method.queue_targets.copy_(as_double(state["queue_p"]))
    method.forward_heads = lambda outputs: outputs.split([3, 4], 1)
    labelled, *unlabelled = (join_outputs(inputs, view, "z", "e") for view in ("l", "w", "s", "s2"))
    assert_losses_match(
        method, make_batch(1, labels=inputs["y"], labelled=[labelled], unlabelled=unlabelled), inputs, case
    )


def test_simmatch_losses_match_golden():
    (case,) = GOLDEN["simmatch"]
    inputs, state = make_leaf_tensors(case), case["state_before"]
    settings = SimMatchSettings(threshold=case["params"]["tau"], embedding_width=4)
    method = SimMatch(settings, make_context({"labelled": 6})).double()
    method.bank_embeddings.copy_(as_double(state["bank_e"]))
    method.bank_labels.copy_(torch.tensor(state["bank_y"]))
    method.forward_heads = lambda outputs: outputs.split([3, 4], 1)
    method.set_teacher(method)
    labelled, *unlabelled = (join_outputs(inputs, view, "z", "e") for view in "lws")
    batch = make_batch(1, labels=inputs["y"], indices=torch.arange(4), labelled=[labelled], unlabelled=unlabelled)
    assert_losses_match(method, batch, inputs, case)
    assert method.bank_labels.tolist() == inputs["y"].tolist() + state["bank_y"][4:]


def make_uagreg_batch(inputs):
    labelled, *unlabelled = (join_outputs(inputs, view, "z", "v", "e") for view in ("l", "w", "s", "s2"))
    return make_batch(labels=inputs["y"], labelled=labelled.chunk(2), unlabelled=unlabelled)


def make_uagreg(thresholds):
    method = UAGreg(UAGregSettings(), make_context()).double()
    method.thresholds.copy_(as_double(thresholds))
    method.forward_heads = lambda outputs: outputs.split([3, 3, 4], 1)
    return method


def test_uagreg_losses_match_golden():
    (case,) = GOLDEN["uagreg"]
    inputs = make_leaf_tensors(case)
    method = make_uagreg([case["params"]["t_lo"], case["params"]["t_hi"]])
    assert_losses_match(method, make_uagreg_batch(inputs), inputs, case)


def test_uagreg_outlier_loss_is_zero_without_outliers():
    method = make_uagreg([0, 0.8])
    method.losses(make_uagreg_batch(make_leaf_tensors(GOLDEN["uagreg"][0])))
    assert method.logged_values["outlier_loss"] == 0


def test_safe_student_losses_match_golden():
    (case,) = GOLDEN["safestudent"]
    inputs = make_leaf_tensors(case)
    method = SafeStudent(SafeStudentSettings(), MethodContext(PassThroughNetwork(), 3, {"unlabelled": 8}, {})).double()
    method.outlier_weights.copy_(inputs["w"].detach())
    method.set_teacher(nn.ModuleDict({"network": PassThroughNetwork()}))
    streams = {"seen": [inputs["z_teacher"], inputs["z_seen"]], "unseen": [inputs["z_unseen"]]}
    batch = make_batch(1, labels=inputs["y"], indices=torch.arange(8), labelled=[inputs["z_l"]], **streams)
    assert_losses_match(method, batch, inputs, case)


def test_safe_student_selects_pools_by_score():
    method = SafeStudent(SafeStudentSettings(), make_context({"unlabelled": 10}))
    method.set_teacher(SafeStudent(SafeStudentSettings(), make_context({"unlabelled": 10})))
    scores = torch.arange(10.0, 0, -1)
    pools = method.start_epoch(1, lambda *_: {"score:safe-student": scores})
    assert (pools["seen"].tolist(), pools["unseen"].tolist()) == ([5, 4, 3, 2, 1, 0], [9, 8, 7])
    torch.testing.assert_close(method.outlier_weights[7:], torch.exp(1 - scores[7:] / 4))
