import zipfile
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from osrbench.splits import audit, dataset_dict, make_split, torch_dataset
from tests.helpers.commands import run_cli_expecting_error
from tests.helpers.files import make_image_bytes

CLASS_NAMES = ["wren", "crow", "owl", "robin"]


COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def hub_commit(monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: SimpleNamespace(sha=COMMIT))


def make_hub_split(name, row_count, labels=None):
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=CLASS_NAMES)})
    images = [make_image_bytes(f"{name}/{row}") for row in range(row_count)]
    return datasets.Dataset.from_dict(
        {"image": images, "label": labels or [row % 4 for row in range(row_count)]}, features
    )


@pytest.mark.parametrize("task", ["osr", "ossl", "ncd"])
def test_hub_id_and_parquet_files_give_same_split(monkeypatch, task):
    hub_splits = {
        "train": make_hub_split("train", 40),
        "validation": make_hub_split("validation", 8),
        "test": make_hub_split("test", 3, [-1] * 3),
    }
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, revision: {("someone/birds", None, COMMIT): hub_splits}[name, config, revision],
    )
    for name, dataset in hub_splits.items():
        dataset.to_parquet(f"copy/data/{name}-00000-of-00001.parquet")
    split = make_split("hub", task, data="someone/birds")
    assert split.hash == make_split("hub", task, data="copy").hash
    assert split.classes["name"].tolist() == CLASS_NAMES
    assert split.subset("test")["id"].tolist() == [f"validation/{row}" for row in range(8)]
    assert list(split.left_out) == ["test/"]
    assert "FAULT" not in dict(audit(split))
    assert dataset_dict(split)["test"][3]["image"].tobytes() == hub_splits["validation"][3]["image"].tobytes()


class TestPlainParquet:
    @pytest.fixture
    def split(self):
        images = [*map(make_image_bytes, range(61)), b"not an image"]
        table = pd.DataFrame({"photo": images, "species": [*CLASS_NAMES * 15, None, "owl"]})
        table.assign(Site=table.index // 8).to_parquet("photos.parquet")
        return make_split("hub", data="photos.parquet", label_column="species", group_by="Site")

    def test_string_labels_are_sorted(self, split):
        assert split.classes["name"].tolist() == sorted(CLASS_NAMES)

    def test_invalid_rows_are_left_out(self, split):
        assert split.left_out == {"train/60": "it has no label", "train/61": "it is not an image"}

    def test_group_stays_in_one_subset(self, split):
        assert split.samples.groupby(split.samples["position"] // 8)["subset"].nunique().max() == 1

    def test_images_can_be_batched(self, split):
        images, _ = next(iter(DataLoader(torch_dataset(split, "test"), batch_size=4)))
        assert images.shape == (4, 3, 6, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`label_column`: photo, species"),
        ({"label_column": "specie"}, "did you mean 'species'"),
        ({"label_column": "photo"}, "one class for each image"),
        ({"label_column": "species", "group_by": "site"}, "no column 'site'"),
    ],
)
def test_wrong_column_raises(options, message):
    pd.DataFrame({"photo": map(make_image_bytes, range(4)), "species": CLASS_NAMES}).to_parquet("photos.parquet")
    with pytest.raises(ValueError, match=message):
        make_split("hub", data="photos.parquet", **options)


def test_unreachable_hub_fails_with_one_line(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("Couldn't reach it.\nMore detail")

    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    message = run_cli_expecting_error("make-splits", "hub", "--data", "someone/birds")
    assert "someone/birds could not be loaded (Couldn't reach it)" in message


def test_split_pins_revision(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": make_hub_split("train", 40)})
    assert make_split("hub", data="someone/birds").location["revision"] == COMMIT


def test_reordered_rows_raise():
    dataset = make_hub_split("train", 40)
    dataset.to_parquet("photos.parquet")
    split = make_split("hub", data="photos.parquet")
    dataset.shuffle(seed=0).to_parquet("photos.parquet")
    with pytest.raises(ValueError, match="changed or were reordered"):
        torch_dataset(split, "test")[0]


def test_eval_files_are_test_subset():
    for name, row_count in (("train", 40), ("eval", 8)):
        make_hub_split(name, row_count).to_parquet(f"copy/{name}-00000.parquet")
    assert make_split("hub", data="copy").subset("test")["id"].tolist() == [f"eval/{row}" for row in range(8)]


def test_several_configurations_are_listed():
    for config in ("day", "night"):
        make_hub_split(config, 40).to_parquet(f"copy/{config}/train-00000.parquet")
    message = run_cli_expecting_error("make-splits", "hub", "--data", "copy")
    assert "(day, night); choose one with --config" in message


def test_images_in_zip_archive_are_read():
    with zipfile.ZipFile("images.zip", "w") as archive:
        for row in range(40):
            archive.writestr(f"{row}.png", make_image_bytes(row))
    cells = [{"bytes": None, "path": f"zip://{row}.png::{Path('images.zip').absolute()}"} for row in range(40)]
    images = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    pq.write_table(pa.table({"image": images, "label": CLASS_NAMES * 10}), "photos.parquet")
    split = make_split("hub", data="photos.parquet")
    assert not split.left_out
    assert torch_dataset(split, "test")[0][0].shape == (3, 6, 6)
