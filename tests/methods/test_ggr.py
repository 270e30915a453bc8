import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from osrbench.methods import GGR
from osrbench.methods.ggr.strategy import GGRStrategy
from tests.helpers.commands import run_cli
from tests.helpers.golden import load_golden
from tests.helpers.training import make_plan, read_run_matrix, train_briefly


class LinearProblem:
    """Runs GGR on two linear losses with given gradients, over a vector that is split between two parameters."""

    def __init__(self, size, dtype=torch.float64, **options):
        self.dtype = dtype
        self.parameters = [torch.zeros(length, dtype=dtype, requires_grad=True) for length in (2, size - 2)]
        self.ggr = GGR(self.parameters, **options)

    def compute_gradient(self, supervised, auxiliary):
        for parameter in self.parameters:
            parameter.grad = None
        losses = (
            torch.cat(self.parameters) @ torch.tensor(values, dtype=self.dtype) for values in (supervised, auxiliary)
        )
        self.ggr.backward(*losses)
        return torch.cat([parameter.grad for parameter in self.parameters]).numpy()

    def rectify(self, supervised, auxiliary):
        """Return the rectified auxiliary gradient."""
        return self.compute_gradient(supervised, auxiliary) - supervised


@pytest.mark.parametrize("case", load_golden("ggr_rectifiers")["cases"], ids=lambda case: case["name"])
def test_rectifier_matches_golden(case):
    for released_name, expected in case["out"].items():
        mode = {"pcgrad_sym": "pcgrad", "conflict_drop": "drop"}.get(released_name, released_name)
        problem = LinearProblem(7, mode=mode, subspace_dim=0, strength=case["alpha"])
        gradient = problem.compute_gradient(case["g_sup"], case["g_aux"])
        np.testing.assert_allclose(gradient, np.add(*expected.values()), rtol=1e-7, atol=1e-9, err_msg=mode)


@pytest.mark.parametrize("mode", ["osr", "csr"])
@pytest.mark.parametrize("basis", ["newest-first", "released"])
def test_subspace_rectifier_matches_golden_at_each_step(mode, basis):
    case = load_golden("ggr_subspace")
    problem = LinearProblem(9, mode=mode, subspace_dim=case["max_dim"], basis=basis)
    for step in case["steps"]:
        expected = step[basis.replace("-", "_")][mode]
        np.testing.assert_allclose(problem.rectify(step["g_sup"], step["g_aux"]), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("mode", ["vlr", "osr", "csr"])
@given(
    seed=st.integers(0, 999),
    exponents=st.lists(st.tuples(st.floats(-5.9, 3), st.floats(-9, 0)), min_size=1, max_size=14),
    is_float32=st.booleans(),
)
def test_rectified_gradient_never_opposes_supervised_one(mode, seed, exponents, is_float32):
    rng = np.random.default_rng(seed)
    problem = LinearProblem(12, torch.float32 if is_float32 else torch.float64, mode=mode)
    direction = rng.normal(size=12)
    for norm_exponent, drift_exponent in exponents:
        direction += 10**drift_exponent * rng.normal(size=12)
        direction /= np.linalg.norm(direction)
        auxiliary = 10**norm_exponent * (rng.normal(size=12) - direction)
        rectified = problem.rectify(10**norm_exponent * direction, auxiliary)
        assert rectified @ direction >= -(1e-5 if is_float32 else 1e-8) * np.linalg.norm(auxiliary)
        assert np.linalg.norm(rectified) <= 1.02 * np.linalg.norm(auxiliary)


def test_basis_ignores_repeated_and_zero_gradients():
    problem = LinearProblem(4, torch.float32, mode="osr", subspace_dim=2)
    for scale in (0.1, 0.3, 0.7):
        assert problem.rectify(scale * np.array([3, 4, 0, 0]), [4, -3, 1, 1]) == pytest.approx([4, -3, 1, 1], abs=1e-5)
    problem.rectify([0, 0, 1, 0], [0, 0, 0, 0])
    for _ in range(3):
        assert problem.rectify([0, 0, 0, 0], [3, 4, 1, 1]) == pytest.approx([0, 0, 0, 1], abs=1e-5)


def test_alignment_is_measured_before_and_after_rectification():
    problem = LinearProblem(3)
    problem.rectify([2, 0, 0], [-3, 4, 0])
    assert problem.ggr.alignment.tolist() == [[-6, 0], [-0.6, 0]]


def test_gradients_accumulate_and_only_scope_is_rectified():
    in_scope, out_of_scope, unused = (torch.zeros(2, requires_grad=True) for _ in range(3))
    ggr = GGR([in_scope, out_of_scope, unused, torch.zeros(2)], scope=[in_scope, unused])
    for _ in range(2):
        ggr.backward(in_scope[0] + out_of_scope[0], in_scope[1] - 3 * in_scope[0] - 3 * out_of_scope[0])
    assert (in_scope.grad.tolist(), out_of_scope.grad.tolist(), unused.grad) == ([2, 2], [-4, 0], None)


@pytest.mark.parametrize("get_auxiliary", [lambda loss: loss, lambda _: 0.0, lambda _: torch.tensor(0.0)])
def test_backward_without_conflict_equals_plain_backward(get_auxiliary):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(memory_format=torch.channels_last)
    reference = copy.deepcopy(model)
    images = torch.randn(5, 3, 6, 6)
    loss, reference_loss = model(images).square().mean(), reference(images).square().mean()
    GGR(model.parameters(), scope=model[0]).backward(loss, get_auxiliary(loss))
    (reference_loss + get_auxiliary(reference_loss)).backward()
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad, check_stride=True)


def test_float16_inner_product_does_not_overflow():
    parameter = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    GGR([parameter]).backward(1000 * parameter[0], 1000 * (parameter[1] - parameter[0]))
    assert parameter.grad.tolist() == [1000, 1000]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mode": "vrl"}, "did you mean 'vlr'"), ({"scope": []}, "scope"), ({"scope": nn.Linear(1, 1)}, "scope")],
)
def test_invalid_mode_or_scope_raises(options, message):
    with pytest.raises(ValueError, match=message):
        GGR(nn.Linear(1, 1).parameters(), **options)


@pytest.mark.parametrize(
    ("base", "scope", "parameter_count"),
    [
        ("iomatch", "backbone", 1_469_126),
        ("iomatch", "head", 35_463),
        ("openmatch", "all", 1_470_662),
        ("dac", "all", 1_510_146),
    ],
)
def test_strategy_scope_selects_modules(digits_split, base, scope, parameter_count):
    plan = make_plan("ggr", "cifar10", "paper", base=base, scope=scope)
    strategy = GGRStrategy(plan.method.strategy_settings, plan.build_method(digits_split, 0))
    assert sum(parameter.numel() for parameter in strategy.rectifier.scope) == parameter_count


def test_strategy_logs_conflicts_from_its_start_epoch():
    settings = "--set", "steps=64", "--set", "epochs=16"
    run_cli("eval", "--method", "ggr", "--base", "openmatch", *settings, "--report", "--out", "run")
    log = pd.read_csv("run/seed-0/log.csv")
    assert (log["epoch"].tolist(), set(log["steps"])) == (list(range(10, 16)), {4})
    assert log["conflicts_before"].mean() > 0 == log["conflicts_after"].max()
    assert log["opposition_before"].is_monotonic_increasing
    assert log["opposition_after"].max() < 1e-3 * log["opposition_before"].max()
    assert (log["cosine_after"] >= log["cosine_before"]).all()
    assert Path("run/report/conflicts.png").exists()


def test_strategy_differs_from_base_by_rectification_only():
    settings = {"steps": 6, "open_threshold": 0}
    train_briefly("iomatch", settings, out="base")
    train_briefly("ggr", settings | {"strength": 0}, out="disabled")
    train_briefly("ggr", settings, out="enabled")
    np.testing.assert_allclose(read_run_matrix("disabled"), read_run_matrix("base"), atol=1e-4)
    assert np.abs(read_run_matrix("enabled") - read_run_matrix("base")).max() > 1e-3
