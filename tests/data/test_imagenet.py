import gzip
from pathlib import Path

import numpy as np
import pytest

from osrbench.data.sources import imagenet
from osrbench.splits import Split, audit, dataset_dict, get_protocol, make_split, torch_dataset
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import write_images


def assert_images_load(split):
    findings = audit(split)
    assert "FAULT" not in dict(findings)
    assert any("images can be read" in finding.message for finding in findings)
    assert torch_dataset(split, "test")[0][0].shape == (3, 6, 6)
    assert dataset_dict(split)["labelled"][0]["image"].size == (6, 6)


@pytest.mark.parametrize(("percent", "line_count", "distinct_count"), [(1, 260, 250), (5, 1300, 1028)])
def test_imagenet30_lists_give_published_counts(shared_data, percent, line_count, distinct_count):
    options = "--labelled-percent", percent, "--metadata", shared_data / "imagenet30"
    run_cli("make-splits", "imagenet30", *options, "--out", "split")
    split = Split.load("split")
    assert split.counts()["samples"] == {"labelled": distinct_count, "unlabelled": 39_000, "test": 3000}
    assert split.subset("labelled")["repeats"].sum() == line_count
    assert split.class_ids("known").tolist() == list(range(20))
    assert split.classes["name"][[0, 29]].tolist() == ["acorn", "volcano"]
    assert f"{distinct_count:,} distinct of {line_count:,}" in run_cli("audit", "split").stdout


def test_imagenet30_lists_are_downloaded_with_pinned_checksums(shared_data, file_server, monkeypatch):
    for name, pinned in list(imagenet.FILE_LISTS.items()):
        content = gzip.decompress((shared_data / "imagenet30" / f"{name}.txt.gz").read_bytes())
        remote = file_server.add_file(pinned.name, content)
        assert remote.checksum == pinned.checksum
        monkeypatch.setitem(imagenet.FILE_LISTS, name, remote)
    protocol = get_protocol("ossl-imagenet30-20-10-p5")
    assert protocol.matches_split(protocol.split(2), 2)


@pytest.fixture
def small_imagenet30():
    train_rows = [(f"one_class_train/c{label:02}/{index}.JPEG", label) for label in range(30) for index in range(4)]
    test_rows = [(f"one_class_test/c{label:02}/n{label}/0.JPEG", label) for label in range(30)]
    labelled_rows = [(path, label) for path, label in train_rows if label < 20 and path.endswith(("0.JPEG", "1.JPEG"))]
    lists = {
        "train_unlabeled_full": train_rows,
        "test": test_rows,
        "train_labeled_p1": labelled_rows + labelled_rows[:3],
    }
    root = Path("imagenet30")
    write_images(root, [path for path, _ in train_rows + test_rows])
    (root / "filelist").mkdir()
    for name, rows in lists.items():
        (root / f"filelist/{name}.txt").write_text(
            "".join(f"data/imagenet30/{path} {label}\r\n" for path, label in rows)
        )
    return root


@pytest.mark.parametrize("options", [{}, {"validation": True}, {"task": "ncd"}, {"task": "osr"}])
def test_imagenet30_split_loads_images(small_imagenet30, options):
    assert_images_load(make_split("imagenet30", data=small_imagenet30, **options))


def test_imagenet30_dataset_keeps_repeated_lines(small_imagenet30):
    assert len(torch_dataset(make_split("imagenet30", data=small_imagenet30), "labelled")) == 43


def test_imagenet30_protocol_with_other_lists_fails(small_imagenet30):
    options = "--protocol", "ossl-imagenet30-20-10-p1", "--data", small_imagenet30
    assert "does not give the split of" in run_cli_expecting_error("eval", "--outputs", "x.csv", *options)


@pytest.fixture(scope="module")
def small_imagenet(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    templates = ("train/n{:08}/0.JPEG", "train/n{:08}/1.JPEG", "val/n{:08}/0.JPEG")
    write_images(root, [*(path.format(label) for path in templates for label in range(1000)), "test/0.JPEG"])
    return root


@pytest.mark.parametrize("source", ["imagenet100", "imagenet1k"])
@pytest.mark.parametrize("options", [{"labels_per_class": 1}, {"task": "ncd"}, {"task": "osr", "validation": True}])
def test_imagenet_split_loads_images(small_imagenet, source, options):
    assert_images_load(make_split(source, data=small_imagenet, **options))


def test_imagenet100_has_published_classes(small_imagenet):
    np.random.seed(0)
    expected_ids = sorted(np.random.choice(range(1000), 100, replace=False))
    split = make_split("imagenet100", "ncd", data=small_imagenet)
    assert split.classes["id"].tolist() == expected_ids
    assert split.class_ids("known").tolist() == expected_ids[:50]
    assert split.classes["name"].tolist() == [f"n{class_id:08}" for class_id in expected_ids]


def test_imagenet1k_known_classes_follow_seed(small_imagenet):
    first, repeated, other = (
        make_split("imagenet1k", "ncd", data=small_imagenet, known=500, seed=seed) for seed in (0, 0, 1)
    )
    assert first.hash == repeated.hash
    assert 200 < len(set(first.class_ids("known")) & set(other.class_ids("known"))) < 300
