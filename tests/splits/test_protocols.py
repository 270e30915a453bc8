import pytest

from osrbench.splits import PROTOCOLS, get_protocol
from tests.helpers.outputs import DIGITS_PROTOCOL


@pytest.fixture
def get_data(request):
    """Returns the `data` that a source's protocols need."""

    def get_source_data(source):
        if source.startswith("cifar"):
            return request.getfixturevalue("cifar_directory")
        if source == "imagenet30":
            return request.getfixturevalue("shared_data") / "imagenet30"
        return None

    return get_source_data


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
def test_protocol_gives_pinned_hashes(get_data, protocol):
    for seed in protocol.seeds:
        assert protocol.matches_split(protocol.split(seed, get_data(protocol.source)), seed)


def test_protocol_rejects_split_of_another_seed(digits_split):
    assert not PROTOCOLS[DIGITS_PROTOCOL].matches_split(digits_split, 1)


@pytest.mark.parametrize(
    ("name", "known_count", "subset_sizes"),
    [
        ("ncd-cifar10-5", 5, [25_000, 25_000, 10_000]),
        ("ncd-cifar100-80", 80, [40_000, 10_000, 10_000]),
        ("ncd-cifar100-50", 50, [25_000, 25_000, 10_000]),
        ("ncd-digits-5", 5, [650, 647, 500]),
    ],
)
def test_ncd_protocol_labels_first_classes(get_data, name, known_count, subset_sizes):
    protocol = get_protocol(name)
    split = protocol.split(1, get_data(protocol.source))
    assert list(split.counts()["samples"].values()) == subset_sizes
    assert set(split.subset("labelled")["class_id"]) == set(split.class_ids("known")) == set(range(known_count))
    assert split.subset("unlabelled")["class_id"].min() == known_count
