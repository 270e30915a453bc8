import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from osrbench.splits import Split, audit, dataset_dict, make_split, torch_dataset
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import make_image_bytes, write_class_directories, write_images

CLASS_NAMES = ["crow", "kākā", "owl", "robin", "wren"]
TASK_NAMES = ["osr", "ossl", "ncd"]


def make_folder_split(task="osr", **options):
    return make_split("folder", task, data="photos", **options)


def count_partitions(split, get_key):
    """Return the largest number of partitions (training, val, test) that the samples of one key span."""
    partitions = split.samples["subset"].replace({"labelled": "train", "unlabelled": "train"})
    return partitions.groupby(split.samples["id"].map(get_key)).nunique().max()


@pytest.fixture
def class_directories():
    write_class_directories("photos", CLASS_NAMES)


@pytest.mark.parametrize(
    ("task", "subset_sizes"),
    [
        ("osr", {"labelled": 21, "val": 3, "test": 26}),
        ("ossl", {"labelled": 15, "unlabelled": 40, "test": 10}),
        ("ncd", {"labelled": 24, "unlabelled": 16, "test": 10}),
    ],
)
def test_class_directories_give_split_for_task(class_directories, task, subset_sizes):
    split = make_folder_split(task)
    assert split.counts()["samples"] == subset_sizes
    class_names = split.samples["class_id"].map(dict(enumerate(CLASS_NAMES)))
    assert (split.samples["id"].str.partition("/")[0] == class_names).all()
    assert "FAULT" not in dict(audit(split))


@pytest.mark.parametrize("task", TASK_NAMES)
def test_make_splits_prints_each_class(class_directories, task):
    output = run_cli("make-splits", "folder", "--task", task, "--data", "photos", "--out", "split").stdout
    roles = Split.load("split").classes["role"]
    expected = [[name, roles[class_id], str(class_id)] for class_id, name in enumerate(CLASS_NAMES)]
    assert [line.split()[:3] for line in output.splitlines()[1:6]] == expected


def test_hash_depends_on_seed_and_not_on_location(class_directories):
    shutil.copytree("photos", "elsewhere/copy")
    assert (
        make_folder_split().hash == make_split("folder", data="elsewhere/copy").hash != make_folder_split(seed=1).hash
    )


def test_unknown_classes_can_be_named(class_directories):
    assert make_folder_split(unknown="Owl, KĀKĀ").class_ids("unknown").tolist() == [1, 2]


def test_known_classes_can_be_counted(class_directories):
    assert len(make_folder_split(known=4).class_ids("known")) == 4


def test_misspelled_unknown_class_raises(class_directories):
    with pytest.raises(ValueError, match="did you mean 'robin'"):
        make_folder_split(unknown="robbin")


def test_system_files_are_ignored(class_directories):
    expected_hash = make_folder_split().hash
    write_images("photos", ["crow/._0.png", "crow/.DS_Store", "crow/Thumbs.db", "__MACOSX/crow/0.png", ".git/x.png"])
    split = make_folder_split()
    assert (split.hash, split.left_out) == (expected_hash, {})


def test_unusable_files_are_left_out_and_named(class_directories):
    expected_ids = set(make_folder_split().samples["id"])
    jpeg = make_image_bytes("jpeg", 64, "JPEG")
    unusable_files = {
        "owl/truncated.jpg": jpeg[:-300],
        "owl/truncated.png": make_image_bytes("png")[:-40],
        "owl/empty.jpg": b"",
        "owl/a.raw": jpeg,
        "loose.jpg": jpeg,
    }
    for name, content in unusable_files.items():
        Path("photos", name).write_bytes(content)
    Path("photos/swift").mkdir()
    Path("photos/wren/dangling.png").symlink_to("nowhere")
    Path("photos/wren/loop").symlink_to(".")
    Path(os.fsdecode(b"photos/wren/caf\xe9.png")).write_bytes(jpeg)
    output = run_cli("make-splits", "folder", "--data", "photos", "--out", "split").stdout
    split = Split.load("split")
    expected_paths = {*unusable_files, "swift/", "wren/dangling.png", "wren/loop/", "wren/caf\\udce9.png"}
    assert split.left_out.keys() == expected_paths
    assert all(f"Left out {path}: " in output for path in expected_paths)
    assert set(split.samples["id"]) == expected_ids


@pytest.fixture
def train_and_test_directories():
    write_class_directories("photos/Train", CLASS_NAMES)
    write_images("photos", [f"test/{name.upper()}/{index}.JPG" for name in CLASS_NAMES for index in range(2)])


def test_test_directory_is_test_subset(train_and_test_directories):
    split = make_folder_split("ncd")
    assert split.classes["name"].tolist() == CLASS_NAMES
    assert split.counts()["samples"] == {"labelled": 30, "unlabelled": 20, "test": 10}


def test_training_copy_of_test_image_is_left_out(train_and_test_directories):
    shutil.copy("photos/test/OWL/1.JPG", "photos/Train/crow/copy.png")
    split = make_folder_split("ncd")
    assert split.left_out == {"Train/crow/copy.png": "it is a copy of the test image test/OWL/1.JPG"}
    assert "Train/crow/copy.png" not in set(split.samples["id"])


def test_classes_only_in_test_directory_are_unknown():
    write_class_directories("photos/train", CLASS_NAMES[:4], 3)
    write_images("photos", [f"test/{name}/0.png" for name in CLASS_NAMES])
    assert make_folder_split().class_ids("unknown").tolist() == [4]


def test_class_may_be_named_train_or_test():
    write_class_directories("photos", ["bus", "test", "train"])
    assert make_folder_split().classes["name"].tolist() == ["bus", "test", "train"]


@pytest.mark.parametrize("task", TASK_NAMES)
def test_identical_files_share_a_partition(task):
    write_class_directories("photos", CLASS_NAMES, 20)
    for path in list(Path("photos").glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    split = make_folder_split(task, validation=True)
    assert count_partitions(split, lambda sample_id: sample_id.replace(" copy", "")) == 1
    assert "FAULT" not in dict(audit(split))


@pytest.mark.parametrize("task", TASK_NAMES)
@pytest.mark.parametrize("format_path", [str, lambda path: f"C:\\Photos\\{path}".replace("/", "\\"), os.path.basename])
def test_group_shares_a_partition(task, format_path):
    paths = [f"{name}/{name}-{index}.png" for name in CLASS_NAMES for index in range(20)]
    write_images("photos", paths)
    cameras = {path: f"cam {index % 10}" for index, path in enumerate(paths)}
    mixed_case_cameras = [name.upper() if index % 3 else name for index, name in enumerate(cameras.values())]
    metadata = pd.DataFrame({"Photo": map(format_path, paths), "Camera": mixed_case_cameras})
    metadata.to_csv("photos/metadata.csv", sep=";", index=False)
    split = make_folder_split(task, group_by="camera", validation=True)
    assert count_partitions(split, cameras) == 1
    assert split.subset("test")["id"].map(cameras).nunique() == 2
    assert count_partitions(make_folder_split(task), cameras) > 1


def test_test_directory_sharing_groups_with_training_is_redrawn():
    paths = [f"{part}/{name}/{index}.png" for part in ("train", "test") for name in CLASS_NAMES for index in range(5)]
    write_images("photos", paths)
    sites = {path: Path(path).stem for path in paths}
    pd.DataFrame(sites.items(), columns=["file", "site"]).to_csv("sites.csv", index=False)
    split = make_folder_split(group_by="site", metadata="sites.csv")
    assert count_partitions(split, sites) == 1
    assert "shares 5 groups with training" in split.notes[-1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,sight\n0.png,a\n", "did you mean 'sight'"),
        ("file,site\n0.png,a\n", "no site for 5 images (first: crow/1.png)"),
        ("file,site\n0.png,a\n1.png,NA\n", "no site for 5 images"),
        ("file,site\n0.png,a\n1.png,b\n0.png,c\n", "more than one site (rows 2, 4)"),
        ("file,site\n0.png,a\n1.png,a\n", "is left to test on"),
    ],
)
def test_malformed_group_table_fails(table, message):
    write_class_directories("photos", CLASS_NAMES, 2)
    Path("photos/metadata.csv").write_text(table)
    assert message in run_cli_expecting_error("make-splits", "folder", "--data", "photos", "--group-by", "site")


class TestRealPhotos:
    RANKS = ("class", "order", "family", "genus")

    @pytest.fixture
    def categories(self, shared_data):
        table = pd.read_csv(shared_data / "inat2021" / "categories.csv")
        table[[*self.RANKS, "name"]].rename(columns={"name": "species"}).to_csv("taxonomy.csv", index=False)
        return table

    @pytest.fixture
    def summary(self, inat_directory, categories):
        return run_cli(
            "make-splits", "folder", "--data", inat_directory, "--taxonomy", "taxonomy.csv", "--out", "split"
        ).stdout

    def test_hops_follow_lineages(self, summary, categories):
        split = Split.load("split")
        assert (len(split.classes), len(split.subset("test"))) == (115, 1150)
        assert "Hop 5 is empty" in summary
        lineages = categories.set_index("image_dir_name").loc[split.classes["name"], list(self.RANKS)].to_numpy()
        shared_depths = (
            (lineages[:, None] == lineages[split.class_ids("known")]).cumprod(axis=2).sum(axis=2).max(axis=1)
        )
        assert split.classes["hop"].tolist() == ((5 - shared_depths) * (split.classes["role"] == "unknown")).tolist()

    def test_audit_passes_and_plots(self, summary):
        assert "FAULT" not in run_cli("audit", "split", "--plot", "hops.png").stdout
        with Image.open("hops.png") as plot:
            assert plot.width > plot.height

    def test_torch_and_hugging_face_datasets_agree(self, summary):
        image, label = torch_dataset("split", "labelled", transform=lambda image: image)[7]
        row = dataset_dict("split")["labelled"][7]
        assert (row["image"].convert("RGB").tobytes(), row["label"]) == (image.tobytes(), label)
