from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from pytorch_ood import detector
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import ToTensor
from torchvision.transforms.functional import to_tensor

from osrbench.evaluation import Record
from osrbench.evaluation.predictions import EVALUATION_SUBSET
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.inference import evaluate_model
from osrbench.splits import make_split, torch_dataset
from tests.helpers.commands import run_cli
from tests.helpers.models import evaluate_small_model, make_mlp


class Temperature(nn.Module):
    def forward(self, logits):
        return logits / 2


@pytest.mark.parametrize(
    ("output_layers", "temperature"), [([], 1), ([nn.Softmax(1)], 1), ([nn.LogSoftmax(1)], 1), ([Temperature()], 2)]
)
def test_module_is_read_at_last_linear_layer(output_layers, temperature):
    model = make_mlp(*output_layers)
    record = evaluate_small_model(model, rules="all")
    images, labels = next(iter(DataLoader(torch_dataset(make_split("digits", "osr"), "test"), 500)))
    with torch.no_grad():
        features = model.eval()[:4](images)
        energies = (model[4](features) / temperature).logsumexp(1)
    for rule, values in (("energy", energies), ("feature-norm", features.norm(dim=1))):
        assert record.value("auroc", rule) == pytest.approx(roc_auc_score(labels >= 0, values), abs=1e-4)
    assert (record.threshold_rule, record.settings["probe"]) == ("accept-95-val", False)
    assert ("react" in record.rules) == (temperature == 1)  # A scaled output is not the head's.


def test_module_is_not_modified():
    model = make_mlp()
    evaluate_small_model(model)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_headless_module_gets_linear_probe():
    assert evaluate_small_model(nn.Flatten()).value("closed_set_accuracy") > 0.95


def test_head_for_other_classes_raises():
    with pytest.raises(ValueError, match="1,000 logits for 6 known classes; give `probe`"):
        evaluate_small_model(make_mlp(num_classes=1000))


def test_probe_replaces_head():
    model = make_mlp(num_classes=1000)
    assert evaluate_small_model(model, probe=True).results == evaluate_small_model(model[:3]).results


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (None, "needs the preprocessing"),
        (transforms.Compose([transforms.RandomHorizontalFlip(), to_tensor]), "at random"),
        (lambda image: image, "into a tensor"),
        (lambda image: to_tensor(image.resize((5, 5))), r"failed on images of shape \(2, 1, 5, 5\)"),
    ],
)
def test_invalid_transform_raises(transform, message):
    with pytest.raises(ValueError, match=message):
        evaluate_small_model(make_mlp(), transform=transform)


@pytest.mark.parametrize(("num_classes", "report_options"), [(6, []), (0, ["--no-report"])])
def test_eval_timm_checkpoint_uses_head_or_probe(num_classes, report_options):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=num_classes).state_dict(), "weights.pt")
    model_options = "--model", "timm:test_resnet", "--checkpoint", "weights.pt", "--image-size", 16
    run_cli("eval", *model_options, "--protocol", "osr-digits-hops", "--out", "run", *report_options)
    record = Record.load("run")
    assert record.settings["probe"] == (num_classes == 0)
    assert record.settings["input"] == [3, 16, 16]
    assert record.pretraining == "not stated"
    assert {"knn", "vim", "msp"} <= record.rules.keys()
    assert Path("run/report/report.html").exists() == (not report_options)


def test_eval_model_by_import_path():
    Path("my_model.py").write_text(
        "import torch\nfrom torchvision.transforms import ToTensor\ndef build(): return torch.nn.Flatten(), "
        "ToTensor()\n"
    )
    run_cli("eval", "--model", "my_model:build", "--protocol", "osr-digits-hops", "--no-report", "--out", "run")
    assert Record.load("run").value("auroc", "knn") > 0.8


def test_evaluate_model_keeps_precision_settings(request):
    observed = set()

    class RecordingModel(torch.nn.Flatten):
        def forward(self, images):
            observed.add(torch.backends.cudnn.conv.fp32_precision)
            return super().forward(images)

    convolutions = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, convolutions, "fp32_precision", convolutions.fp32_precision))
    convolutions.fp32_precision = "ieee"
    evaluate_model(RecordingModel(), transform=ToTensor(), protocol="osr-digits-hops", rules="knn")
    assert observed == {"ieee"}


def test_probe_is_cross_fitted_and_led_by_knn():
    record = evaluate_model(torch.nn.Flatten(), transform=ToTensor(), protocol="osr-digits-hops")
    assert (record.primary_rule, record.threshold_rule) == ("knn", "accept-95-cross-fitted")
    for rule in ("knn", "msp", "mahalanobis"):
        assert record.value("known_accepted", rule) == pytest.approx(0.955, abs=0.03)


def test_odin_matches_pytorch_ood():
    model, split = make_mlp().eval(), make_split("digits", "osr")
    transform = transforms.Compose([ToTensor(), transforms.Normalize(0.3, 0.2)])
    rule = "odin:temperature=10:epsilon=0.01"
    record = evaluate_small_model(model, split, transform, rules=f"{rule},msp", out="run")
    images, _ = next(iter(DataLoader(torch_dataset(split, "test"), 500)))
    expected = -detector.ODIN(model, eps=0.01, temperature=10, norm_std=[0.2])((images - 0.3) / 0.2)
    predictions = RunDirectory(Path("run")).load_predictions(0)[EVALUATION_SUBSET]
    order = pd.Index(split.subset("test")["id"]).get_indexer(predictions.ground_truth.ids)
    np.testing.assert_allclose(expit(predictions.predictions.scores[rule]), expected[order], rtol=1e-5)
    assert record.rules[rule]["settings"] == {"temperature": 10, "epsilon": 0.01}
    assert rule in record.thresholds["0"]


def test_odin_without_step_is_msp_of_probe():
    record = evaluate_small_model(nn.Flatten(), rules="odin:temperature=1:epsilon=0,msp")
    assert record.value("auroc") == pytest.approx(record.value("auroc", "msp"), abs=1e-4)


def test_bfloat16_stays_within_tolerance():
    results = [evaluate_small_model(make_mlp(), precision=precision) for precision in ("float32", "bfloat16")]
    assert results[1].settings["precision"] == "bfloat16"
    assert results[1].value("auroc") == pytest.approx(results[0].value("auroc"), abs=0.005)
