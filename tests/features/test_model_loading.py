import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image

from osrbench.features.loaded_model import ModelRequest
from osrbench.features.model_loading import load_requested_model
from osrbench.inference import evaluate_model
from osrbench.splits import make_split
from tests.helpers.files import write_class_directories
from tests.helpers.training import TEST_VIT

VIT_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


@pytest.fixture
def split():
    write_class_directories("photos", ["wren", "crow", "owl", "robin"])
    return make_split("folder", data="photos", unknown="robin")


def save_transformers_model(network):
    network.save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("model")
    return network.eval()


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT_SIZES)),
        lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VIT_SIZES)),
        lambda: transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
    ],
    ids=["Dinov2Model", "CLIPVisionModel", "ResNetModel"],
)
def test_transformers_backbone_is_probed_on_pooled_output(split, build):
    save_transformers_model(build())
    record = evaluate_model("hf:model", split=split, rules="vim", bootstrap=0)
    assert (record.settings["probe"], record.rules["vim"]["settings"]["dimensions"]) == (True, 8)


def test_transformers_classifier_is_matched_by_class_names(split):
    config = transformers.ViTConfig(**VIT_SIZES, id2label={0: "wren", 1: "owl", 2: "crow"})
    network = transformers.ViTForImageClassification(config)
    network.classifier.bias.data[0] = 100
    save_transformers_model(network)
    evaluate_model("hf:model", split=split, rules="max-logit", bootstrap=0, out="run")
    wren_id = split.classes.set_index("name")["id"]["wren"]
    assert set(pd.read_parquet("run/seed-0/verdicts.parquet")["closed"]) == {wren_id}


@pytest.mark.parametrize("image_size", [None, 64])
def test_vit_checkpoint_runs_at_own_or_other_size(image_size):
    torch.save(timm.create_model("test_vit", img_size=32, num_classes=3).state_dict(), "weights.pt")
    loaded = load_requested_model(ModelRequest(model=TEST_VIT, checkpoint="weights.pt", image_size=image_size))
    image = loaded.transform(Image.fromarray(np.zeros((90, 70, 3), np.uint8)))
    assert (image.shape[-1], loaded.network(image[None]).shape) == (image_size or 32, (1, 3))


def test_size_that_is_no_multiple_of_patch_raises():
    with pytest.raises(ValueError, match="image_size=50"):
        load_requested_model(ModelRequest(model=TEST_VIT, image_size=50))
