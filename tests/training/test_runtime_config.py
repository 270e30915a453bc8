"""Precision, compilation, replay and separate passes do not change what is computed."""

import pytest
import torch
from torch import nn

from osrbench.errors import ConfigError
from osrbench.methods.fixmatch import FixMatch
from osrbench.training.runtime_config import RuntimeConfig, allow_repeated_backward
from osrbench.training.trainer import get_step_phase
from tests.helpers.training import PHASE_CASES, make_context, make_trainer, train_without_batch_norm

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ggr", {"passes": "shared"}),
        ("ggr", {"passes": "separate"}),
        ("ggr", {"base": "dac", "passes": "shared"}),
        ("openmatch", {"passes": "shared"}),
        ("nscl", {}),
        ("hierarchy-adversarial", {}),
    ],
)
def test_losses_compile_without_graph_break_or_recompilation(method, settings):
    torch.compiler.reset()
    eager, compiled = (make_trainer(method, steps=400, **settings) for _ in range(2))
    if settings.get("passes") == "separate":
        compiled.method.network.body.compile(fullgraph=True, backend="aot_eager")
    else:
        compiled.method.losses = torch.compile(compiled.method.losses, fullgraph=True, backend="aot_eager")
    with allow_repeated_backward():
        for step in (0, 1, 2, 50, 51, 200, 399):
            with torch.compiler.set_stance("fail_on_recompile" if step > 51 else "default"):
                torch.testing.assert_close(compiled.train_step(step), eager.train_step(step), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("method", "settings"), PHASE_CASES)
def test_steps_of_one_phase_depend_only_on_device_counters(method, settings):
    reference, trainer = (make_trainer(method, steps=16, **settings) for _ in range(2))
    compute_gradients = trainer.compute_gradients
    first_batch_by_phase = {}

    def compute_with_captured_constants(batch):
        first_batch = first_batch_by_phase.setdefault(get_step_phase(trainer.method, trainer.strategy, batch), batch)
        return compute_gradients(first_batch._replace(streams=batch.streams))

    trainer.compute_gradients = compute_with_captured_constants
    reference.fit()
    trainer.fit()
    torch.testing.assert_close(trainer.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("runtime", "device", "expected"),
    [
        (RuntimeConfig(), CUDA, True),
        (RuntimeConfig(), torch.device("cpu"), False),
        (RuntimeConfig(replay=False), CUDA, False),
    ],
)
def test_cuda_graph_is_default_on_gpu(runtime, device, expected):
    assert runtime.should_use_cuda_graph(FixMatch(FixMatch.defaults, make_context()), device) == expected


def test_cuda_graph_needs_own_phase_in_subclass():
    class Subclass(FixMatch):
        pass

    method = Subclass(FixMatch.defaults, make_context())
    assert not RuntimeConfig().should_use_cuda_graph(method, CUDA)
    with pytest.raises(ConfigError, match="Subclass needs a `phase`"):
        RuntimeConfig(replay=True).should_use_cuda_graph(method, CUDA)


def test_replay_on_cpu_raises():
    with pytest.raises(ConfigError, match="one process on a GPU"):
        make_trainer(replay=True)


@pytest.mark.parametrize("method", ["ggr", "nscl", "hierarchy-adversarial"])
def test_bfloat16_applies_to_backbone_only(method):
    trainer = make_trainer(method, precision="bfloat16")
    dtypes = {}
    for name, module in trainer.method.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_hook(
                lambda _module, _inputs, output, name=name: dtypes.update({name: output.dtype})
            )
    torch.testing.assert_close(trainer.train_step(0), make_trainer(method).train_step(0), rtol=0.03, atol=0.03)
    assert {("body" in name, dtype) for name, dtype in dtypes.items()} == {
        (True, torch.bfloat16),
        (False, torch.float32),
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"base": "fixmatch", "threshold": 0},
        {"base": "openmatch"},
        {"base": "iomatch", "open_threshold": 0},
        {"base": "dac"},
    ],
)
def test_separate_passes_equal_shared_pass_without_batch_norm(settings):
    shared, separate = (
        train_without_batch_norm("ggr", settings | {"passes": passes}) for passes in ("shared", "separate")
    )
    torch.testing.assert_close(separate, shared, rtol=1e-3, atol=2e-5)


def test_separate_backward_passes_cross_only_their_own_views():
    trainer = make_trainer("ggr", passes="separate")
    batch_sizes = []

    def record_backward_size(_module, _inputs, features):
        if features.requires_grad:
            features.register_hook(lambda gradient: batch_sizes.append(len(gradient)))

    trainer.method.network.body.register_forward_hook(record_backward_size)
    trainer.train_step(0)
    assert batch_sizes == [16, 112]
