import numpy as np
from sklearn.datasets import load_digits

from osrbench.data.array_source import ArrayDataset
from osrbench.data.sources.digits import Digits
from osrbench.splits import make_split
from tests.helpers.commands import run_cli


def test_digits_has_one_stratified_partition(digits_split):
    train_samples, test_samples = digits_split.subset("unlabelled"), digits_split.subset("test")
    assert (len(train_samples), len(test_samples)) == (1297, 500)
    assert sorted([*train_samples["position"], *test_samples["position"]]) == list(range(1797))
    assert test_samples["class_id"].value_counts().between(48, 51).all()
    assert make_split("digits", seed=5).subset("test").equals(test_samples)


def test_digits_labels_five_images_of_first_six_classes(digits_split):
    assert digits_split.subset("labelled")["class_id"].tolist() == np.repeat(range(6), 5).tolist()


def test_digits_positions_index_scikit_learn_images(digits_split):
    samples = digits_split.subset("test")
    pixels = Digits().load_pixels(samples["id"].tolist())
    np.testing.assert_allclose(pixels[:, 0] * (16 / 255), load_digits().images[samples["position"]], atol=0.04)


def test_make_splits_says_digit_tree_is_derived():
    assert "derived from the training images" in run_cli("make-splits", "digits", "--task", "osr").stdout


def test_digit_tree_does_not_use_test_images(monkeypatch):
    split = make_split("digits", "osr")
    assert split.counts()["unknown_classes_by_hop"] == {"1": 2, "2": 2}
    class_names, subsets = Digits().load_dataset()
    without_test_images = ArrayDataset(class_names, subsets | {"test": subsets["test"]._replace(images=None)})
    monkeypatch.setattr(Digits, "load_dataset", lambda _: without_test_images)
    assert make_split("digits", "osr").classes.equals(split.classes)
