import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from osrbench.data import SOURCES
from osrbench.data.sources import outlier_sets
from osrbench.splits import PROTOCOLS, Split, get_protocol, make_split
from tests.helpers.files import write_class_directories


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_hub_copy_gives_official_split_and_images(cifar_directory, name):
    official = make_split(name, data=cifar_directory)
    sample_ids = official.samples["id"].tolist()
    official_pixels = official.open().load_pixels(sample_ids)
    for source in (name, "hub"):
        hub_copy = make_split(source, "ossl", data=cifar_directory / "uoft-cs" / name)
        assert hub_copy.hash == official.hash
        assert hub_copy.classes.equals(official.classes)
    assert np.array_equal(hub_copy.open().load_pixels(sample_ids), official_pixels)


@pytest.mark.parametrize("same_label", [False, True])
def test_hub_copy_with_swapped_rows_raises(cifar_directory, same_label):
    Path("copy").mkdir()
    for path in (cifar_directory / "uoft-cs" / "cifar10").rglob("*.parquet"):
        table = pq.read_table(path)
        labels = table["label"].to_numpy()
        swapped_row = np.flatnonzero((labels == labels[0]) == same_label)[1]
        order = np.arange(len(table))
        order[[0, swapped_row]] = swapped_row, 0
        pq.write_table(table.take(order), Path("copy", path.name))
    with pytest.raises(ValueError, match="in any order that can be identified"):
        make_split("cifar10", data=Path("copy").absolute())


@pytest.fixture
def served_cifar10(cifar_directory, file_server, monkeypatch):
    with tarfile.open("served.tar", "w") as archive:
        archive.add(cifar_directory / "cifar-10-batches-py", "cifar-10-batches-py")
    remote = file_server.add_file("cifar-10-python.tar.gz", Path("served.tar").read_bytes(), "md5")
    monkeypatch.setattr("torchvision.datasets.CIFAR10.url", remote.url)
    monkeypatch.setattr("torchvision.datasets.CIFAR10.tgz_md5", remote.checksum.removeprefix("md5:"))


def test_cifar_is_downloaded_to_cache(served_cifar10):
    assert PROTOCOLS["ossl-cifar10-6-4-n5"].matches_split(make_split("cifar10"), 0)
    assert Path("cache/cifar-10-batches-py/test_batch").is_file()


def test_outlier_sets_join_test_subset_as_unknown_classes(cifar_directory, file_server, monkeypatch, tmp_path):
    svhn = np.random.default_rng(0).integers(256, size=(32, 32, 3, 40), dtype=np.uint8)
    savemat("svhn.mat", {"X": svhn, "y": np.ones((40, 1))})
    monkeypatch.setattr(
        outlier_sets, "SVHN_TEST", file_server.add_file("test_32x32.mat", Path("svhn.mat").read_bytes())
    )
    monkeypatch.setattr(outlier_sets, "MAX_IMAGES", 30)
    write_class_directories("scenes", ["bedroom", "church"], 4)
    make_split("cifar10", data=cifar_directory, outliers="SVHN, gaussian,uniform,scenes").save("split")

    monkeypatch.chdir(cifar_directory)  # The relative path "scenes" no longer resolves.
    split, plain_split = Split.load(tmp_path / "split"), make_split("cifar10", data=cifar_directory)
    assert split.subset("test")[:10_000].equals(plain_split.subset("test"))
    assert split.subset("unlabelled").equals(plain_split.subset("unlabelled"))
    assert split.class_ids("unknown").tolist() == [0, 1, 8, 9, 10, 11, 12, 13]
    outliers = split.subset("test")[10_000:]
    assert outliers["class_id"].value_counts().to_dict() == {10: 30, 11: 30, 12: 30, 13: 8}
    pixels = split.open().load_pixels(outliers["id"].tolist())
    assert np.array_equal(pixels[:30], svhn.transpose(3, 2, 0, 1)[outliers["position"][:30]])
    assert (pixels[30:60] == 255).mean() == pytest.approx(0.31, abs=0.02)  # The clipped tail of N(0.5, 1).
    assert pixels[60:90].std() == pytest.approx(255 / 12**0.5, rel=0.02)


@pytest.mark.parametrize(("count", "correlated", "multiple"), [(50, True, 20), (12, False, 5)])
def test_cifar100_known_count_dividing_superclasses_unevenly_raises(count, correlated, multiple):
    with pytest.raises(ValueError, match=f"multiple of {multiple}"):
        SOURCES["cifar100"]().get_semi_supervised_classes(count, correlated)


def test_cifar100_hops_follow_official_superclasses(cifar_directory, shared_data):
    split = get_protocol("osr-cifar100-hops").split(0, cifar_directory)
    superclasses = pd.read_csv(shared_data / "cifar" / "cifar100_classes.csv")["coarse_name"]
    is_known = split.classes["role"] == "known"
    expected_hops = np.select([is_known, superclasses.isin(superclasses[is_known])], [0, 1], 2)
    assert split.classes["superclass"].tolist() == superclasses.tolist()
    assert split.classes["hop"].tolist() == expected_hops.tolist()
    assert split.counts()["unknown_classes_by_hop"] == {"1": 20, "2": 20}
