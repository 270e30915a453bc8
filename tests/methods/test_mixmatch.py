"""MixMatch and MTC against their formulas, written out in NumPy."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import beta, kstest

from osrbench.methods import MethodContext
from osrbench.methods.mixmatch import MixMatch, MixMatchSettings, interleave_chunks, sample_mixture
from osrbench.methods.mtc import MTC, MTCSettings
from tests.helpers.training import PassThroughNetwork, make_batch

RNG = np.random.default_rng(0)
LABELLED, DOMAIN = RNG.normal(size=(2, 4, 3))
FIRST, SECOND = RNG.normal(size=(2, 8, 3))
LABELS = np.array([0, 2, 1, 2])
PARTNERS = RNG.permutation(20)
CONTEXT = MethodContext(PassThroughNetwork(), 3, {"labelled": 5, "unlabelled": 15}, {"labelled": 4}, total_steps=100)


@pytest.fixture(autouse=True)
def fixed_mixture(monkeypatch):
    mixture = torch.tensor(0.3, dtype=torch.float64), torch.from_numpy(PARTNERS)
    monkeypatch.setattr("osrbench.methods.mixmatch.sample_mixture", lambda *_: mixture)


def compute_losses(method, epoch, step):
    streams = {"labelled": [LABELLED], "unlabelled": [FIRST, SECOND], "domain": [DOMAIN]}
    streams = {name: [torch.tensor(view) for view in views] for name, views in streams.items()}
    losses = method.losses(make_batch(epoch, step, torch.tensor(LABELS), torch.arange(4), **streams))
    return [loss.item() for loss in losses]


def compute_expected_mixmatch_losses(ramp):
    guesses = ((softmax(FIRST, 1) + softmax(SECOND, 1)) / 2) ** 2
    guesses /= guesses.sum(1, keepdims=True)
    inputs, targets = np.vstack([LABELLED, FIRST, SECOND]), np.vstack([np.eye(3)[LABELS], guesses, guesses])
    probabilities = softmax(0.7 * inputs + 0.3 * inputs[PARTNERS], 1)
    targets = 0.7 * targets + 0.3 * targets[PARTNERS]
    supervised = -(targets[:4] * np.log(probabilities[:4])).sum(1).mean()
    return supervised, ramp * ((probabilities[4:] - targets[4:]) ** 2).mean()


@pytest.mark.parametrize("separate_passes", [False, True])
@pytest.mark.parametrize(("step", "ramp"), [(0, 0), (10, 0.25), (70, 1)])
def test_mixmatch_losses_match_formula(step, ramp, separate_passes):
    method = MixMatch(MixMatchSettings(), CONTEXT._replace(separate_passes=separate_passes))
    assert compute_losses(method, 0, step) == pytest.approx(compute_expected_mixmatch_losses(ramp))


def test_mixture_weight_is_smaller_part_of_beta():
    torch.manual_seed(0)
    weights = [sample_mixture(2, torch.device("cpu"))[0].item() for _ in range(2000)]
    assert kstest(weights, lambda weight: 2 * beta(0.5, 0.5).cdf(weight)).pvalue > 0.01


def test_interleave_swaps_slices_with_first_chunk():
    chunks = interleave_chunks(torch.arange(12).split(4))
    assert [chunk.tolist() for chunk in chunks] == [[0, 5, 10, 11], [4, 1, 6, 7], [8, 9, 2, 3]]


@pytest.mark.parametrize("epoch", [2, 3])
def test_mtc_losses_match_formula(epoch):
    method = MTC(MTCSettings(), CONTEXT).double()
    soft_labels = np.linspace(0.1, 0.9, 15)
    method.soft_labels.copy_(torch.tensor(soft_labels))
    weight, bias = (parameter.detach().numpy()[0] for parameter in method.inlier_head.parameters())
    labelled, domain = expit(LABELLED @ weight + bias), expit(DOMAIN @ weight + bias)
    unlabelled_loss = -(soft_labels[:4] * np.log(domain) + (1 - soft_labels[:4]) * np.log(1 - domain)).mean()
    domain_loss = (5 * -np.log(labelled).mean() + 15 * unlabelled_loss) / 20
    supervised, consistency = compute_expected_mixmatch_losses(1) if epoch >= 3 else (0, 0)
    assert compute_losses(method, epoch, 70) == pytest.approx([supervised, consistency + domain_loss])
    np.testing.assert_allclose(method.current_record, np.append(domain, np.zeros(11)))


def test_mtc_selects_by_mean_of_five_records():
    method = MTC(MTCSettings(), CONTEXT)
    records = torch.rand(6, 15, generator=torch.Generator().manual_seed(0)) / 5
    records[:, 10:] += 0.8
    selections = []
    for epoch, record in enumerate(records, 1):
        method.current_record.copy_(record)
        selections.append(method.start_epoch(epoch, None))
    assert selections[:4] == [{}] * 4
    assert set(selections[-1]["unlabelled"].tolist()) >= set(range(10, 15))
    assert len(selections[-1]["unlabelled"]) <= 6
    torch.testing.assert_close(method.soft_labels, records[1:].mean(0))


def test_mtc_score_is_sigmoid_of_inlier_head():
    method = MTC(MTCSettings(), CONTEXT).double()
    expected = expit(method.inlier_head(torch.tensor(FIRST)).detach().numpy()[:, 0])
    np.testing.assert_allclose(method.predict(torch.tensor(FIRST))["score:mtc"].detach(), expected)
