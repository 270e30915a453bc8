from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from osrbench.features.checkpoint_io import read_checkpoint
from tests.helpers.models import evaluate_small_model, make_mlp
from tests.helpers.outputs import drop_keys

WEIGHTS = make_mlp().state_dict()


class PickleProbe:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("file_name", ["wrapped.pt", "plain.safetensors"])
def test_checkpoint_is_loaded_into_copy_of_model(file_name):
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in WEIGHTS.items()}}, "wrapped.pt")
    save_file(WEIGHTS, "plain.safetensors")
    model = make_mlp()
    nn.init.zeros_(model[4].weight)
    assert evaluate_small_model(model, checkpoint=file_name).results == evaluate_small_model(make_mlp()).results
    assert not model[4].weight.any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (drop_keys(WEIGHTS, "1.bias"), r"1 missing key \(1.bias\)"),
        (WEIGHTS | {"extra": torch.ones(1)}, "1 unexpected key"),
        (make_mlp(num_classes=7).state_dict(), "shapes differ for 4.weight"),
        ({"state_dict": WEIGHTS, "hook": PickleProbe()}, "never unpickled"),
        ([1, 2], "no weights by name"),
    ],
)
def test_invalid_checkpoint_raises_without_running_code(content, message):
    torch.save(content, "invalid.pt")
    with pytest.raises(ValueError, match=message):
        evaluate_small_model(make_mlp(), checkpoint="invalid.pt")
    assert not Path("unpickled").exists()


OTHER_WEIGHTS = {key: value + 1 for key, value in WEIGHTS.items()}


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "content",
    [
        {"args": Namespace(lr=0.1), "metric": np.float64(1), "state_dict": OTHER_WEIGHTS, "state_dict_ema": WEIGHTS},
        {"it": 9, "model": add_prefix("module.", OTHER_WEIGHTS), "ema_model": add_prefix("module.", WEIGHTS)},
        {"epoch": 4, "state_dict": add_prefix("model.", WEIGHTS) | {"loss.weight": torch.ones(6)}},
        {"state_dict": add_prefix("model.", OTHER_WEIGHTS) | add_prefix("ema.module.", WEIGHTS)},
    ],
    ids=["timm", "USB", "Lightning", "Lightning with an average"],
)
def test_trainer_checkpoint_gives_moving_average(content):
    torch.save(content, "best.pth.tar")
    torch.testing.assert_close(read_checkpoint(Path("best.pth.tar"), WEIGHTS.keys()).tensors, dict(WEIGHTS))


def test_checkpoint_key_selects_other_weights_and_is_recorded():
    torch.save({"model": WEIGHTS, "ema_model": OTHER_WEIGHTS}, "best.pth")
    default = evaluate_small_model(make_mlp(), checkpoint="best.pth")
    selected = evaluate_small_model(make_mlp(), checkpoint="best.pth", checkpoint_key="model")
    assert (default.settings["weights"], selected.settings["weights"]) == ("ema_model", "model")
    assert selected.results == evaluate_small_model(make_mlp()).results


def test_two_networks_without_default_raise():
    torch.save(add_prefix("student.", WEIGHTS) | add_prefix("teacher.", OTHER_WEIGHTS), "both.pt")
    with pytest.raises(ValueError, match="choose one with `checkpoint_key`"):
        read_checkpoint(Path("both.pt"), WEIGHTS.keys())
