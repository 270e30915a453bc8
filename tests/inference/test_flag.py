from pathlib import Path

import pandas as pd
import pytest
from torch import nn
from torchvision.transforms.functional import to_tensor

from osrbench.inference import flag
from osrbench.splits import make_split
from tests.helpers.files import edit_json, write_class_directories
from tests.helpers.models import evaluate_small_model, make_mlp


@pytest.fixture
def model():
    write_class_directories("photos", "abcde", 20)
    return make_mlp(in_features=108, num_classes=3)


def evaluate_on_photos(model, rule):
    split = make_split("folder", data="photos", known=3)
    return evaluate_small_model(model, split, rules=rule, threshold="accept-60", out="run")


@pytest.mark.parametrize("rule", ["msp", "knn:k=3"])
def test_flag_reproduces_run_on_its_test_images(model, rule):
    record = evaluate_on_photos(model, rule)
    stored = pd.read_parquet("run/seed-0/verdicts.parquet")
    result = flag("run", "photos", model=model, transform=to_tensor)
    table = result.table.set_index("photo").loc["photos/" + stored["id"]]
    assert result.threshold == pytest.approx(record.thresholds["0"][rule])
    assert (table["verdict"] == "unknown")[stored["hop"].to_numpy() > 0].mean() == record.value("unknown_rejected")
    assert table["nearest_known"].tolist() == ["abcde"[class_id] for class_id in stored["closed"]]


@pytest.mark.parametrize("rule", ["msp", "knn:k=3"])
def test_flag_with_changed_model_raises(model, rule):
    evaluate_on_photos(model, rule)
    nn.init.normal_(model[1].weight)
    with pytest.raises(ValueError, match="have changed since run was made"):
        flag("run", "photos", model=model, transform=to_tensor)


@pytest.mark.parametrize(("all_known", "expected_count"), [(None, 5), (False, 3)])
def test_flag_learns_held_out_classes_of_probed_run(model, all_known, expected_count):
    evaluate_on_photos(nn.Flatten(), "knn")
    table = flag("run", "photos", model=nn.Flatten(), transform=to_tensor, all_known=all_known).table
    assert table["nearest_known"].nunique() == expected_count


def test_flag_does_not_import_model_that_run_names(model):
    evaluate_on_photos(model, "msp")
    Path("planted.py").write_text("open('imported', 'w').close()")
    edit_json("run/record.json", lambda record: record.update(method="planted:build"))
    with pytest.raises(ValueError, match="name it again with `model`"):
        flag("run", "photos")
    assert not Path("imported").exists()
