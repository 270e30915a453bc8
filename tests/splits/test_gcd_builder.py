import hashlib

import numpy as np
import pytest

from osrbench.splits import audit, get_protocol, make_split
from tests.helpers.files import write_class_directories


@pytest.mark.parametrize(
    ("protocol", "sizes", "hash_prefix"),
    [
        ("gcd-cifar10", (12_500, 37_500), "a9445e700da87338"),
        ("gcd-cifar100", (20_000, 30_000), "35b995ca3b73b37a"),
        ("gcd-cub", (1498, 4496), "bd2484ab086cb07a"),
    ],
)
def test_labelled_samples_are_published_draw(request, protocol, sizes, hash_prefix):
    split = get_protocol(protocol).split(0, request.getfixturevalue("cifar_directory") if "cifar" in protocol else None)
    positions = np.sort(split.subset("labelled")["position"]).astype("<i8")
    assert (len(positions), len(split.subset("unlabelled"))) == sizes
    assert hashlib.sha256(positions.tobytes()).hexdigest().startswith(hash_prefix)


def test_own_data_has_known_and_novel_classes_unlabelled():
    write_class_directories("photos", "abcd")
    split = make_split("folder", "gcd", data="photos", unknown="d")
    labelled, unlabelled = split.subset("labelled"), split.subset("unlabelled")
    assert (set(labelled["class_id"]), set(unlabelled["class_id"])) == ({0, 1, 2}, {0, 1, 2, 3})
    assert not set(labelled["id"]) & set(unlabelled["id"])
    assert "FAULT" not in dict(audit(split))
