import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from osrbench.data.sources import cub
from osrbench.splits import get_protocol, make_split, torch_dataset
from tests.helpers.files import make_image_bytes, make_tar_bytes


def test_hops_protocol_has_expected_sizes_without_images():
    split = get_protocol("osr-cub-hops").split(0)
    hops = split.classes.set_index("id")["hop"]
    assert hops.value_counts().sort_index().tolist() == [104, 40, 27, 24, 5]
    assert split.subset("test")["class_id"].map(hops).value_counts().sort_index().tolist() == [
        3007,
        1168,
        807,
        662,
        150,
    ]


@pytest.mark.parametrize("protocol", ["ossl-cub-hops-n5", "ncd-cub-hops"])
def test_hops_protocols_share_known_classes(protocol):
    expected = get_protocol("osr-cub-hops").split(0).classes[["id", "role", "hop"]]
    pd.testing.assert_frame_equal(get_protocol(protocol).split(0).classes[["id", "role", "hop"]], expected)


def test_ssb_classes_are_published_ones(shared_data):
    published = json.loads((shared_data / "cub" / "cub_ssb_splits.json").read_text())
    split = get_protocol("osr-cub-ssb").split(0)
    categories, unknown = cub.CUB.get_class_categories(split.classes), published["unknown_classes"]
    assert list(split.class_ids("known")) == sorted(published["known_classes"])
    assert categories == {"easy": sorted(unknown["Easy"]), "hard": sorted(unknown["Medium"] + unknown["Hard"])}


def test_packaged_lists_equal_official_ones(shared_data):
    Path("data/CUB_200_2011").mkdir(parents=True)
    for name in cub.LIST_NAMES:
        Path("data/CUB_200_2011", name).write_bytes(gzip.decompress((shared_data / "cub" / f"{name}.gz").read_bytes()))
    assert make_split("cub", data="data").hash == make_split("cub").hash == get_protocol("osr-cub-hops").split(0).hash


def test_first_image_downloads_archive(file_server, monkeypatch):
    split = make_split("cub")
    sample_id = split.subset("test")["id"].iloc[0]
    members = {"attributes.txt": b"", f"CUB_200_2011/images/{sample_id}": make_image_bytes("bird", 9, "JPEG")}
    monkeypatch.setattr(cub, "ARCHIVE", file_server.add_file("CUB_200_2011.tgz", make_tar_bytes(members), "md5"))
    assert torch_dataset(split, "test")[0][0].shape == (3, 9, 9)


def test_other_directory_raises():
    Path("data").mkdir()
    with pytest.raises(ValueError, match="neither CUB_200_2011 nor its parent"):
        make_split("cub", data="data")
