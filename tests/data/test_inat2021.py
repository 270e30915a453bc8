import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import train_test_split

from osrbench.data.sources import inat2021
from osrbench.evaluation import evaluate
from osrbench.splits import Split, audit, make_split, torch_dataset
from osrbench.splits.protocols import find_protocol
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import make_tar_bytes
from tests.helpers.golden import load_golden, load_synthetic_categories

CATEGORIES = load_synthetic_categories()
IMAGES_PER_CLASS = {"train": CATEGORIES["n_train"] + 10, "train_mini": 12, "val": 4}


def make_annotations(part):
    """List the images in a random order, and their annotations in the reverse of it."""
    labels = np.random.default_rng(0).permutation(np.repeat(CATEGORIES["id"], IMAGES_PER_CLASS[part])).tolist()
    images = [
        {"id": index + 7, "file_name": f"{part}/{label:05}_x/{index}.jpg", "latitude": None}
        for index, label in enumerate(labels)
    ]
    annotations = [{"id": index, "image_id": index + 7, "category_id": label} for index, label in enumerate(labels)]
    categories = CATEGORIES.drop(columns="n_train").assign(name="A species").to_dict("records")
    return {"images": images, "annotations": annotations[::-1], "categories": categories}


def get_directory_label(file_name):
    return int(file_name.split("/")[1][:5])


@pytest.fixture(scope="module")
def annotation_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("annotations")
    for part in IMAGES_PER_CLASS:
        (directory / f"{part}.json").write_text(json.dumps(make_annotations(part)))
    return directory


@pytest.fixture(scope="module")
def birds_split(annotation_directory):
    return make_split("inat2021", taxon="birds", metadata=annotation_directory)


def test_val_subset_matches_scikit_learn_partition_in_file_order(birds_split):
    known_ids = load_golden("osr_splits")["released_seed_1"]["aves"]["known"]
    assert birds_split.class_ids("known").tolist() == known_ids
    all_names = [image["file_name"] for image in make_annotations("train")["images"]]
    names = [name for name in all_names if get_directory_label(name) in known_ids]
    labelled, val = train_test_split(
        names, test_size=0.1, stratify=list(map(get_directory_label, names)), random_state=0
    )
    assert set(birds_split.subset("labelled")["id"]) == set(labelled)
    assert set(birds_split.subset("val")["id"]) == set(val)


def test_annotations_are_joined_by_image_id(birds_split):
    assert (birds_split.samples["id"].map(get_directory_label) == birds_split.samples["class_id"]).all()
    assert birds_split.subset("test")["position"].tolist() == list(range(4 * 171))


@pytest.mark.parametrize("hop", [1, 6])
def test_balanced_subsamples_larger_group_with_published_draw(birds_split, hop):
    test_samples = birds_split.subset("test")
    hops = birds_split.classes["hop"].to_numpy()[test_samples["class_id"]]
    smaller, larger = sorted((test_samples["id"][hops == value].to_numpy() for value in (0, hop)), key=len)
    np.random.seed(0)
    subsample = larger[np.random.choice(len(larger), len(smaller), replace=False)]
    assert sorted(birds_split.balanced(hop)["id"]) == sorted([*smaller, *subsample])


def test_files_archives_and_downloads_give_same_split(birds_split, annotation_directory, file_server, monkeypatch):
    Path("archives").mkdir()
    for part in IMAGES_PER_CLASS:
        archive = make_tar_bytes({f"{part}.json": (annotation_directory / f"{part}.json").read_bytes()})
        Path("archives", f"{part}.json.tar.gz").write_bytes(archive)
        monkeypatch.setitem(inat2021.ANNOTATION_ARCHIVES, part, file_server.add_file(f"{part}.json.tar.gz", archive))
    file_server.byte_limits = [500]
    for options in (
        {"metadata": annotation_directory / "train.json"},
        {"metadata": "archives"},
        {"metadata": "archives/train.json.tar.gz"},
        {"download": True},
        {"data": annotation_directory},
    ):
        assert make_split("inat2021", taxon="birds", **options).hash == birds_split.hash
    assert {path for path, _ in file_server.requests} == {"/train.json.tar.gz", "/val.json.tar.gz"}


def test_mini_takes_classes_from_full_training_counts(annotation_directory):
    options = {"taxon": "Insecta", "seed": 4, "metadata": annotation_directory}
    mini_split = make_split("inat2021", mini=True, **options)
    assert mini_split.classes_hash == make_split("inat2021", **options).classes_hash
    assert mini_split.subset("labelled")["id"].str.startswith("train_mini/").all()


def test_mini_without_full_annotations_raises(annotation_directory):
    shutil.copytree(annotation_directory, "partial", ignore=shutil.ignore_patterns("train.json"))
    with pytest.raises(ValueError, match=r"no train\.json.*even with `mini`"):
        make_split("inat2021", taxon="Insecta", seed=4, metadata="partial", mini=True)


def test_validation_holds_out_known_species_at_several_hops(birds_split, annotation_directory):
    split = make_split("inat2021", taxon="birds", metadata=annotation_directory, validation=True)
    validation_ids = set(split.subset("val")["class_id"]) - set(split.class_ids("known"))
    assert validation_ids == set(birds_split.class_ids("known")) - set(split.class_ids("known"))
    assert split.classes["hop"][list(validation_ids)].nunique() > 1
    assert "FAULT" not in dict(audit(split))


@pytest.mark.parametrize(
    ("serialize", "message"),
    [
        (lambda content: json.dumps(content)[:900], "truncated"),
        (lambda content: "", "truncated"),
        (lambda content: json.dumps(content | {"annotations": content["annotations"][1:]}), "exactly one"),
        (lambda content: json.dumps(content | {"annotations": content["annotations"] * 2}), "exactly one"),
        (lambda content: json.dumps({"images": content["images"]}), "annotations"),
    ],
)
def test_corrupt_annotation_file_fails(annotation_directory, serialize, message):
    shutil.copytree(annotation_directory, "files")
    Path("files/val.json").write_text(serialize(make_annotations("val")))
    error = run_cli_expecting_error("make-splits", "inat2021", "--taxon", "birds", "--metadata", "files")
    assert "files/val.json" in error
    assert message in error


class TestTorchvisionLayout:
    @pytest.fixture
    def official_split(self, inat_directory):
        Path("torchvision").mkdir()
        Path("torchvision/2021_train_mini").symlink_to(inat_directory / "train_mini")
        Path("torchvision/2021_valid").symlink_to(inat_directory / "val")
        return make_split("inat2021", taxon="birds", mini=True, data=inat_directory)

    def test_split_has_official_classes_and_ids(self, official_split):
        split = make_split("inat2021", taxon="birds", mini=True, data="torchvision")
        assert split.classes_hash == official_split.classes_hash == make_split("inat2021", taxon="birds").hash
        assert set(split.samples["id"]) == set(official_split.samples["id"])
        assert "not the published ones" in split.notes[0]
        assert official_split.notes == []
        split.save("split")
        assert "FAULT" not in dict(audit("split"))

    def test_incomplete_data_has_no_protocol(self, official_split):
        assert find_protocol(official_split) is None

    def test_images_are_found(self, official_split):
        expected, _ = torch_dataset(official_split, "test")[5]
        assert torch_dataset(official_split, "test", data="torchvision")[5][0].equal(expected)

    def test_outputs_may_use_its_paths_as_ids(self, official_split):
        samples = official_split.subset("test")
        outputs = {
            "id": samples["id"].str.replace("val/", "2021_valid/"),
            "score": -official_split.get_sample_hops(samples),
        }
        assert evaluate(pd.DataFrame(outputs), split=official_split).value("auroc", subset="hop-1") == 1


def test_full_size_annotations_give_published_counts(shared_data):
    subprocess.run([sys.executable, shared_data / "inat2021" / "make_metadata.py", "files"], check=True)
    try:
        run_cli("make-splits", "inat2021", "--taxon", "birds", "--metadata", "files", "--out", "birds")
        other_splits = [
            make_split("inat2021", taxon=taxon, mini=mini, metadata="files")
            for taxon, mini in (("birds", True), ("insects", False), ("insects", True))
        ]
    finally:
        shutil.rmtree("files")  # It takes 1.3 GB.
    split = Split.load("birds")
    assert (len(split.subset("labelled")), len(split.subset("val"))) == (189_290, 21_033)
    sizes_by_hop = split.get_sample_hops(split.subset("test")).value_counts().sort_index()
    assert sizes_by_hop.tolist() == [7450, 2970, 1800, 1700, 940, 9300, 29_720, 46_070]
    assert len(split.balanced(1)) == 2 * 2970
    names = [find_protocol(each).name.removeprefix("osr-inat2021-") for each in (split, *other_splits)]
    assert names == ["birds", "birds-mini", "insects", "insects-mini"]
