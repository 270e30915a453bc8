import numpy as np
import pytest
import torch

from osrbench.inference import evaluate_model, flag
from osrbench.methods.spec import get_method_task
from osrbench.splits import make_split
from osrbench.training import load_model
from tests.helpers.files import write_class_directories
from tests.helpers.training import (
    METHOD_NAMES,
    TEST_RESNET,
    TEST_VIT,
    make_photo_split,
    read_run_matrix,
    read_run_outputs,
    train_briefly,
)


def compute_exported_logits(split):
    model, transform = load_model("run")
    sample_ids = read_run_outputs("run").query("subset == 'test'")["id"]
    source = split.open()
    with torch.no_grad():
        return model(torch.stack([transform(source.load_image(sample_id)) for sample_id in sample_ids])).numpy()


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_exported_network_gives_stored_logits(method):
    split = make_split("digits", get_method_task(method).name)
    train_briefly(method, split=split, out="run")
    np.testing.assert_allclose(compute_exported_logits(split), read_run_matrix("run"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("method", ["standard", "iomatch", "nscl", "simgcd", "probe"])
@pytest.mark.parametrize(
    ("budget", "backbone"),
    [("last-block", TEST_VIT), ("finetune", TEST_VIT), ("finetune", TEST_RESNET), ("cpu", TEST_RESNET)],
)
def test_exported_backbone_gives_stored_logits_from_images(offline_backbones, method, budget, backbone):
    split = make_photo_split(get_method_task(method))
    settings = {} if method == "probe" else {"batch_size": 4}
    record = train_briefly(method, settings, split=split, budget=budget, backbone=backbone, image_size=32, out="run")
    expected = read_run_matrix("run")
    assert backbone.removeprefix("timm:") in record.pretraining
    assert record.image_size == 32
    np.testing.assert_allclose(compute_exported_logits(split), expected, atol=0.01 * np.abs(expected).max())


def test_evaluate_model_reproduces_training_run():
    record = train_briefly("standard", {"steps": 60}, rules="energy", out="run")
    assert evaluate_model("run", rules="energy").value("auroc") == pytest.approx(record.value("auroc"), abs=1e-4)


def test_evaluate_model_on_trained_images_raises():
    write_class_directories("photos", "abcd", 20)
    split, other_split = (make_split("folder", data="photos", unknown="d", seed=seed) for seed in (0, 1))
    settings = {"steps": 2, "batch_size": 2}
    train_briefly("standard", settings, split=split, budget="paper", out="run")
    with pytest.raises(ValueError, match="The run trained on"):
        evaluate_model("run", split=other_split)


def test_flag_takes_training_run(offline_backbones):
    write_class_directories("photos", "abcd", 20)
    split = make_split("folder", data="photos", unknown="d")
    options = {"budget": "last-block", "backbone": TEST_VIT, "image_size": 32, "threshold": "accept-60"}
    train_briefly("standard", split=split, out="run", **options)
    table = flag("run", "photos").table.set_index("photo")
    predicted_columns = read_run_matrix("run").argmax(1)
    photos = "photos/" + read_run_outputs("run").query("subset == 'test'")["id"]
    assert np.mean(table["nearest_known"][photos] == np.array(list("abc"))[predicted_columns]) > 0.9


def test_load_model_of_missing_seed_raises():
    train_briefly(out="run")
    with pytest.raises(ValueError, match="seed"):
        load_model("run", seed=3)
