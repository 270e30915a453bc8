"""Each budget on real or synthetic images, with its real network and input size."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from torch import nn

from osrbench.methods.spec import get_method_task
from osrbench.models.pretrained import get_backbone_info, load_backbone
from osrbench.splits import make_split
from osrbench.tasks import OSSL
from osrbench.training import load_model
from osrbench.training.plan import TrainingPlan
from osrbench.training.recipes.inputs import FROZEN_BACKBONE
from tests.helpers.training import (
    METHOD_NAMES,
    TEST_RESNET,
    TEST_VIT,
    make_photo_split,
    make_plan,
    read_run_matrix,
    train_briefly,
)


def assert_test_features_are_distinct(record, run="run"):
    assert len(np.unique(read_run_matrix(run, "features"), axis=0)) == sum(record.counts["all"].values())


@pytest.mark.parametrize(
    ("method", "source", "network"),
    [("ggr", "cifar10", "wrn_28_2"), ("dac", "cifar100", "wrn_28_2"), ("nscl", "cifar10", "cifar_resnet_18")],
)
def test_paper_budget_trains_on_cifar(cifar_directory, method, source, network):
    split = make_split(source, get_method_task(method).name, data=cifar_directory)
    small_split = replace(split, samples=split.samples[split.samples.groupby("subset").cumcount() < 40])
    record = train_briefly(method, {"steps": 3, "batch_size": 4}, split=small_split, budget="paper", out="run")
    assert (record.settings["network"], record.budget) == (network, "paper-modified")
    assert sum(record.counts["all"].values()) == 40
    assert_test_features_are_distinct(record)


@pytest.mark.parametrize("source", ["cifar10", "cifar100"])
@pytest.mark.parametrize(
    ("method", "network"), [("ggr", "wrn_28_2"), ("nscl", "cifar_resnet_18"), ("standard", "cifar_resnet_18")]
)
def test_short_budget_trains_on_cifar_at_32_pixels(cifar_directory, method, source, network):
    split = make_split(source, get_method_task(method).name, data=cifar_directory)
    small_split = replace(split, samples=split.samples[split.samples.groupby("subset").cumcount() < 40])
    record = train_briefly(method, {"steps": 3, "batch_size": 4}, split=small_split, budget="short", out="run")
    assert (record.settings["network"], record.settings["inputs"]["size"]) == (network, 32)
    assert_test_features_are_distinct(record)


@pytest.mark.parametrize(
    ("method", "network", "batch_size"),
    [("openmatch", "resnet_18", 2), ("nscl", "resnet_18", 4), ("hierarchy-adversarial", "resnet_50", 2)],
)
def test_paper_budget_trains_on_photos_at_224_pixels(method, network, batch_size):
    input_shapes = set()

    def record_input_shape(module, inputs):
        if getattr(module, "in_channels", 0) == 3:
            input_shapes.add(inputs[0].shape[1:])

    split = make_photo_split(get_method_task(method))
    with nn.modules.module.register_module_forward_pre_hook(record_input_shape):
        record = train_briefly(method, {"steps": 2, "batch_size": batch_size}, split=split, budget="paper", out="run")
    assert (record.settings["network"], input_shapes) == (network, {(3, 224, 224)})
    assert_test_features_are_distinct(record)


@pytest.fixture
def backbone_batch_sizes(monkeypatch):
    """Replaces the pretrained backbone with a random projection, and collects the sizes of its batches."""
    batch_sizes = []
    weights = torch.randn(
        3 * 8 * 8, get_backbone_info(FROZEN_BACKBONE).num_features, generator=torch.Generator().manual_seed(0)
    )

    def project(images):
        batch_sizes.append(len(images))
        return nn.functional.adaptive_avg_pool2d(images, 8).flatten(1) @ weights

    monkeypatch.setattr("osrbench.training.data.frozen_features.load_frozen_backbone", lambda *_: project)
    return batch_sizes


def test_frozen_backbone_has_assumed_feature_dim():
    backbone = timm.create_model(FROZEN_BACKBONE, num_classes=0).eval()
    assert backbone(torch.zeros(1, 3, 96, 96)).shape == (1, get_backbone_info(FROZEN_BACKBONE).num_features)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_cpu_budget_trains_on_photos(backbone_batch_sizes, method):
    record = train_briefly(method, split=make_photo_split(get_method_task(method)), budget="cpu", out="run")
    assert record.pretraining == f"frozen {FROZEN_BACKBONE}"
    assert_test_features_are_distinct(record)


def test_frozen_feature_cache_serves_every_task_without_changing_results(backbone_batch_sizes):
    split = make_photo_split(OSSL)
    first = train_briefly("fixmatch", split=split, budget="cpu")
    expected_image_count = 4 * 20 + 5  # Four copies of each training image, and one of each test image.
    assert sum(backbone_batch_sizes) == expected_image_count
    assert train_briefly("fixmatch", split=split, budget="cpu").results == first.results
    for method, task in (("nscl", "ncd"), ("standard", "osr")):
        train_briefly(
            method, {"steps": 2}, split=make_split("folder", task, data="photos", unknown="b,e"), budget="cpu"
        )
    assert sum(backbone_batch_sizes) == expected_image_count


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_last_block_budget_trains_on_photos(offline_backbones, method):
    split = make_photo_split(get_method_task(method))
    record = train_briefly(method, split=split, budget="last-block", backbone=TEST_VIT, image_size=32, out="run")
    assert (record.pretraining, record.image_size) == (TEST_VIT.removeprefix("timm:"), 32)
    assert_test_features_are_distinct(record)


def test_last_block_budget_trains_only_last_block(offline_backbones):
    split = make_photo_split(get_method_task("standard"))
    train_briefly("standard", split=split, budget="last-block", backbone=TEST_VIT, image_size=32, out="run")
    pretrained = load_backbone(TEST_VIT.removeprefix("timm:"), 32).state_dict()
    model, _ = load_model("run")
    for key, weight in model.frozen.transformer.state_dict().items():
        assert weight.equal(pretrained[key])
    for key, weight in model.body.block.state_dict().items():
        assert not weight.equal(pretrained[f"blocks.5.{key}"]), key


@pytest.mark.parametrize(("backbone", "expected"), [(TEST_RESNET, 1e-3), (TEST_VIT, 1e-5)])
@pytest.mark.parametrize("method", ["standard", "fixmatch", "nscl", "simgcd"])
def test_finetune_budget_trains_transformer_at_lower_rate(method, backbone, expected):
    recipe = TrainingPlan.create(method, get_method_task(method), "folder", "finetune", {}, backbone=backbone).recipe
    assert recipe.learning_rate * recipe.backbone_rate == pytest.approx(expected)


def test_backbone_is_fed_its_own_normalization():
    inputs = make_plan("standard", "folder", "finetune").recipe.with_backbone("vit_base_patch16_clip_224.openai").inputs
    assert inputs.mean == timm.data.OPENAI_CLIP_MEAN


@pytest.mark.parametrize(("method", "source"), [("dac", "cifar100"), ("nscl", "cifar100"), ("standard", "cifar100")])
def test_short_budget_keeps_cifar_size_and_shared_pass(method, source):
    recipe = make_plan(method, source, "short").recipe
    assert (recipe.inputs.size, recipe.uses_separate_passes) == (32, False)
