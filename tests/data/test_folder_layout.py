import json
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from osrbench.splits import audit, make_split
from tests.helpers.files import write_class_directories, write_images


def make_folder_split():
    return make_split("folder", data="photos", unknown="d")


def get_top_directories(split, subset):
    return set(split.subset(subset)["id"].str.partition("/")[0])


def get_class_names(split):
    return dict(zip(split.samples["id"], split.samples["class_id"].map(split.get_class_names()), strict=True))


def test_own_val_directory_is_val_subset():
    write_images(
        "photos",
        [f"{part}/{name}/{index}.png" for part in ("train", "val", "test") for name in "abcd" for index in range(4)],
    )
    split = make_folder_split()
    directories = [get_top_directories(split, subset) for subset in ("labelled", "val", "test")]
    assert directories == [{"train"}, {"val"}, {"test"}]


@pytest.mark.parametrize("metadata_name", ["metadata.csv", "metadata.jsonl"])
def test_imagefolder_labels_come_from_metadata(metadata_name):
    table = pd.DataFrame({"file_name": [f"{index}.png" for index in range(20)], "label": list("abcd") * 5})
    for part in ("train", "test"):
        write_images("photos", f"{part}/" + table["file_name"])
        lines = "".join(json.dumps(row) + "\n" for row in table.to_dict("records"))
        Path("photos", part, metadata_name).write_text(
            lines if metadata_name.endswith("l") else table.to_csv(index=False)
        )
    class_names = get_class_names(make_folder_split())
    assert all(name == "abcd"[int(Path(path).stem) % 4] for path, name in class_names.items())
    assert sum(path.startswith("test/") for path in class_names) == 20


def test_tiny_imagenet_val_annotations_label_test_set():
    write_images("photos", [f"train/{name}/images/{index}.png" for name in "abcd" for index in range(5)])
    write_images("photos", [f"{part}/images/{index}.png" for part in ("val", "test") for index in range(8)])
    lines = (f"{index}.png\t{'abcd'[index % 4]}\t0\t0\t5\t5\n" for index in range(8))
    Path("photos/val/val_annotations.txt").write_text("".join(lines))
    split = make_folder_split()
    assert get_top_directories(split, "test") == {"val"}
    assert get_class_names(split)["val/images/6.png"] == "c"
    assert split.left_out["test/"] == "its images have no labels"


def test_partitions_without_classes_raise():
    write_class_directories("photos", ["train", "val", "test"])
    with pytest.raises(ValueError, match="no classes for training"):
        make_split("folder", data="photos")


def test_resaved_copies_stay_in_one_subset():
    write_class_directories("photos", "abcd")
    for path in list(Path("photos").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    split = make_folder_split()
    assert split.samples.groupby(split.samples["id"].str[:-4])["subset"].nunique().max() == 1
    assert "FAULT" not in dict(audit(split))
