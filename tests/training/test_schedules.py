from dataclasses import replace

import pytest

from osrbench.training.recipes.base import RECIPES
from tests.helpers.golden import load_golden

OSSL_PAPER = RECIPES["ossl/cifar10/paper"]
NCD_PAPER = RECIPES["ncd/cifar10/paper"]


@pytest.mark.parametrize("case", load_golden("lr_ossl")["cases"])
def test_ossl_schedule_matches_golden(case):
    recipe = replace(
        OSSL_PAPER, learning_rate=case["base_lr"], steps=case["total_steps"], warmup_steps=case["warmup_steps"]
    )
    assert [recipe.get_learning_rate(step) for step in case["steps"]] == pytest.approx(case["lr"], rel=1e-7)


def test_ossl_paper_recipe_keeps_published_epochs_and_momenta():
    assert [OSSL_PAPER.get_epoch(step) for step in (0, 1023, 1024, 262_143)] == [0, 0, 1, 255]
    assert OSSL_PAPER.get_ema_decay() == 0.999
    assert OSSL_PAPER.get_min_running_momentum() < 0.001


def test_shortened_recipe_scales_epochs_and_ema():
    recipe = replace(OSSL_PAPER, steps=300)
    assert {recipe.get_epoch(step) for step in range(300)} == set(range(256))
    assert recipe.get_ema_decay() ** 300 < 1e-8


@pytest.mark.parametrize("case", load_golden("lr_nscl")["cases"])
def test_ncd_schedule_matches_golden(case):
    steps = case["epochs"] * case["steps_per_epoch"]
    recipe = replace(NCD_PAPER, steps=steps, epochs=case["epochs"], warmup_epochs=case["warmup_epochs"])
    rates = [recipe.get_learning_rate(step) for step in case["steps"]]
    assert rates == pytest.approx(case["table"], rel=1e-7, abs=1e-12)


@pytest.mark.parametrize(("labelled_count", "batch_sizes"), [(25_000, [256, 256]), (40_000, [409, 103])])
def test_ncd_paper_recipe_has_published_batches_and_steps(labelled_count, batch_sizes):
    subset_sizes = {"labelled": labelled_count, "unlabelled": 50_000 - labelled_count}
    assert list(NCD_PAPER.get_batch_sizes(subset_sizes).values()) == batch_sizes
    assert NCD_PAPER.resolve_steps(subset_sizes).steps == 1200 * 97


def test_osr_paper_recipe_has_published_schedule():
    recipe = RECIPES["osr/*/paper"].resolve_steps({"labelled": 189_290})
    assert recipe.steps == 100 * 2958
    rates = [recipe.get_learning_rate(epoch * 2958 + offset) for epoch in (30, 60, 90) for offset in (-1, 0)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001, 0.001, 0.0001])
