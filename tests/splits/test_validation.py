import pytest

from osrbench.data.sources.digits import Digits
from osrbench.evaluation import evaluate
from osrbench.splits import audit, make_split
from osrbench.tasks import TASKS
from tests.helpers.training import train_briefly


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", [0, 1])
class TestValidationSplit:
    @pytest.fixture
    def split(self, task, seed):
        return make_split("digits", task, seed=seed, validation=True)

    def test_val_has_unknown_classes_of_its_own(self, split, task, seed):
        original_unknown_ids = set(make_split("digits", task, seed=seed).class_ids("unknown"))
        val_ids, test_ids, labelled_ids = (set(split.subset(name)["class_id"]) for name in ("val", "test", "labelled"))
        known_ids = set(split.class_ids("known"))
        assert known_ids < val_ids
        assert (val_ids - known_ids).isdisjoint(test_ids | original_unknown_ids | labelled_ids)
        assert test_ids - known_ids == original_unknown_ids

    def test_val_holds_unused_training_images(self, split):
        val_ids = split.subset("val")["id"]
        assert val_ids.str.startswith("train/").all()
        assert set(val_ids).isdisjoint(split.samples["id"][split.samples["subset"] != "val"])
        assert "FAULT" not in dict(audit(split))


def test_training_on_val_never_loads_test_images(monkeypatch):
    split = make_split("digits", validation=True)
    loaded_ids = []
    load_pixels = Digits.load_pixels

    def record_loaded_ids(source, sample_ids):
        loaded_ids.extend(sample_ids)
        return load_pixels(source, sample_ids)

    monkeypatch.setattr(Digits, "load_pixels", record_loaded_ids)
    train_briefly(split=split, on="val")
    assert {sample_id.partition("/")[0] for sample_id in loaded_ids} == {"train"}


def test_training_on_val_measures_val_subset():
    split = make_split("digits", validation=True)
    record = train_briefly(split=split, on="val", out="run")
    assert (record.evaluated_on, record.protocol) == ("val", None)
    assert sum(record.counts["all"].values()) == len(split.subset("val"))
    assert evaluate("run/seed-0/outputs.parquet", split=split, on="val", rules="msp").results == record.results
