from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.synthetic import make_synthetic_model
from osrbench.evaluation import OpenSetDetector
from osrbench.runtime.seeding import deterministic_mode
from osrbench.training import train
from osrbench.training.checkpoint import resume_trainer
from osrbench.training.cuda_graph import CudaGraphStep
from tests.helpers.training import (
    PHASE_CASES,
    TEST_VIT,
    TRAINED_METHOD_NAMES,
    make_trainer,
    read_run_matrix,
    train_briefly,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def test_gpu_batch_and_loss_match_cpu():
    cpu_trainer, gpu_trainer = (make_trainer("ggr", device=device) for device in ("cpu", "cuda"))
    cpu_view, gpu_view = (trainer.loaders["unlabelled"][0].views[1].cpu() for trainer in (cpu_trainer, gpu_trainer))
    assert ((cpu_view - gpu_view).abs() > 0.05).float().mean() < 0.002
    expected = cpu_trainer.train_step(0).supervised.item()
    assert gpu_trainer.train_step(0).supervised.item() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("method", TRAINED_METHOD_NAMES)
def test_step_does_not_synchronize(method):
    trainer = make_trainer(method, device="cuda", steps=100_000)
    for step in range(8):
        trainer.train_step(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = trainer.train_step(8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.isfinite() for loss in losses)


@pytest.mark.parametrize(("method", "settings"), PHASE_CASES)
def test_replayed_steps_equal_eager_steps(method, settings):
    eager, replayed = (make_trainer(method, "cuda", steps=16, replay=replay, **settings) for replay in (False, True))
    assert isinstance(replayed.compute_gradients, CudaGraphStep)
    with deterministic_mode(torch.device("cuda")):
        eager.fit()
        replayed.fit()
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict())


def test_compiled_run_learns_and_resumes_on_cpu():
    record = train("ggr", seeds=[0, 1], settings={"compile": True}, out="run", progress=False)
    assert record.value("closed_set_accuracy") > 0.9
    cpu_trainer = make_trainer("ggr")
    resume_trainer(cpu_trainer, Path("run/checkpoints/seed-0.pt"))
    assert cpu_trainer.global_step == record.settings["steps"]


@pytest.mark.parametrize("budget", ["last-block", "finetune"])
def test_pretrained_budget_gives_the_cpu_logits(budget, offline_backbones):
    options = {"protocol": "osr-digits-hops", "budget": budget, "backbone": TEST_VIT}
    for device in ("cpu", "cuda"):
        train_briefly("standard", device=device, out=device, **options)
    np.testing.assert_allclose(read_run_matrix("cuda"), read_run_matrix("cpu"), atol=0.05)


def test_gpu_rules_match_cpu():
    training, test = make_synthetic_model(fit_count=40_000, test_count=1200, feature_dim=64, class_count=20)
    cpu_result, gpu_result = (
        OpenSetDetector("all", device=device).fit(**training).predict(**test) for device in ("cpu", "cuda")
    )
    for name, expected in cpu_result.scores_by_rule.items():
        np.testing.assert_allclose(gpu_result.scores_by_rule[name], expected, rtol=1e-7, atol=1e-8, err_msg=name)
