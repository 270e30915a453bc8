import pickle
import shutil

import numpy as np
import pytest
from sklearn.datasets import load_digits

from osrbench.splits import dataset_dict, make_split, torch_dataset
from tests.helpers.files import write_class_directories

KNOWN_DIGITS = [1, 2, 4, 5, 6, 7, 8, 9]


@pytest.fixture(scope="module")
def split():
    return make_split("digits", unknown="0,3")


@pytest.mark.parametrize("subset", ["labelled", "unlabelled", "test"])
def test_datasets_yield_image_and_known_class_index(split, subset):
    digits = load_digits()
    dataset = pickle.loads(pickle.dumps(torch_dataset(split, subset)))  # As a spawned DataLoader worker gets it.
    rows = dataset_dict(split)[subset]
    assert dataset.ids == list(rows["id"]) == split.subset(subset)["id"].tolist()
    for index in range(0, len(dataset), 7):
        position = int(dataset.ids[index].partition("/")[2])
        class_id = -1 if subset == "unlabelled" else digits.target[position]
        image, label = dataset[index]
        row = rows[index]
        assert label == row["label"] == (KNOWN_DIGITS.index(class_id) if class_id in KNOWN_DIGITS else -1)
        assert row["class_id"] == class_id
        np.testing.assert_allclose(16 * image[0], digits.images[position], atol=0.04)
        np.testing.assert_allclose(np.asarray(row["image"]) / 255, image[0], atol=1e-6)


def test_torch_dataset_unknown_subset_raises(split):
    with pytest.raises(ValueError, match="no subset 'train'; choose from labelled, test, unlabelled"):
        torch_dataset(split, "train")


@pytest.fixture
def moved_images():
    write_class_directories("photos", "abc")
    make_split("folder", data="photos").save("split")
    shutil.move("photos", "moved")


def test_torch_dataset_with_moved_images_raises(moved_images):
    with pytest.raises(ValueError, match="no directory"):
        torch_dataset("split", "test")


def test_saving_split_again_updates_location(moved_images):
    expected, _ = torch_dataset("split", "test", data="moved")[0]
    make_split("folder", data="moved").save("split")
    assert torch_dataset("split", "test")[0][0].equal(expected)
