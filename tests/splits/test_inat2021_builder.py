import json

import pytest

from osrbench.splits import Split, get_protocol, make_split
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.environment import REPOSITORY
from tests.helpers.golden import load_golden, load_synthetic_categories

SCIENTIFIC_TAXA = {"birds": "aves", "insects": "insecta"}


def get_class_lists(split):
    """Return the known classes, and the unknown ones at each hop."""
    unknown = split.classes[split.classes["role"] == "unknown"]
    return split.class_ids("known").tolist(), [unknown["id"][unknown["hop"] == hop].tolist() for hop in range(1, 8)]


@pytest.fixture
def category_table(shared_data):
    return shared_data / "inat2021" / "categories.csv"


@pytest.mark.parametrize("taxon", SCIENTIFIC_TAXA)
@pytest.mark.parametrize("is_computed", [True, False])
def test_published_lists_are_reproduced(category_table, taxon, is_computed):
    metadata_options = ["--metadata", category_table] if is_computed else []
    run_cli("make-splits", "inat2021", "--taxon", taxon, *metadata_options, "--out", "split")
    split = Split.load("split")
    known_ids, unknown_ids_by_hop = get_class_lists(split)
    for hop, unknown_ids in enumerate(unknown_ids_by_hop, start=1):
        path = category_table.parent / "published" / f"inat21-osr-{SCIENTIFIC_TAXA[taxon]}-id-{hop}hop.json"
        assert json.loads(path.read_text()) == {"train_categories": known_ids, "test_categories": unknown_ids}
    assert split.hash == Split.load(REPOSITORY / "splits" / f"osr-inat2021-{taxon}").hash


@pytest.mark.parametrize(
    ("taxon", "list_sizes", "omitted_count"),
    [
        ("birds", [745, 297, 180, 170, 94, 930, 2972, 4607], 5),
        ("insects", [1501, 505, 333, 99, 88, 226, 2636, 4587], 25),
    ],
)
def test_packaged_lists_have_published_sizes(taxon, list_sizes, omitted_count):
    split = make_split("inat2021", taxon=taxon)
    known_ids, unknown_ids_by_hop = get_class_lists(split)
    assert [len(class_ids) for class_ids in (known_ids, *unknown_ids_by_hop)] == list_sizes
    assert len(split.class_ids("omitted")) == omitted_count
    assert get_protocol(f"osr-inat2021-{taxon}").matches_split(split, 2)


@pytest.mark.parametrize("taxon", SCIENTIFIC_TAXA)
def test_synthetic_taxonomy_split_matches_golden(taxon):
    categories = load_synthetic_categories().sample(frac=1, random_state=0)
    categories.rename(columns=str.title).to_csv("table.csv", sep=";", index=False)
    expected = load_golden("osr_splits")["released_seed_1"][SCIENTIFIC_TAXA[taxon]]
    assert get_class_lists(make_split("inat2021", taxon=taxon, metadata="table.csv")) == tuple(expected.values())


@pytest.mark.parametrize(
    ("taxon", "rank", "name"),
    [("Mammalia", "class", "Mammalia"), ("plants", "kingdom", "Plantae"), ("animalia/Larus", "genus", "Larus")],
)
def test_known_taxon_may_have_any_rank(category_table, taxon, rank, name):
    classes = make_split("inat2021", taxon=taxon, metadata=category_table).classes
    assert set(classes[rank][classes["role"] == "known"]) == {name}
    assert set(classes["role"]) == {"known", "unknown"}
    assert 1 in set(classes["hop"][classes[rank] == name])


def test_homonymous_taxon_raises(category_table):
    with pytest.raises(ValueError, match=r"matches 2 taxa.*sulidae/morus, plantae/"):
        make_split("inat2021", taxon="Morus", metadata=category_table)


def test_unpublished_seed_separates_homonyms_and_omits_nothing(category_table):
    split = make_split("inat2021", taxon="birds", seed=2, metadata=category_table)
    assert set(split.classes["hop"][split.classes["kingdom"] == "Plantae"]) == {7}
    assert not len(split.class_ids("omitted"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.drop(columns="n_train"), "lacks the column n_train"),
        (lambda table: table.assign(id=table["id"].replace(8, 2)), "rows 4, 10"),
        (
            lambda table: table.assign(n_train=table["n_train"].mask(table["id"] == 4)),
            "nothing under 'n_train' in row 6",
        ),
        (lambda table: table.assign(family=table["family"].mask(table["id"] == 4)), "no family in row 6"),
        (lambda table: table[table["class"] != "Aves"], "no taxon 'aves'"),
    ],
)
def test_malformed_category_table_fails(corrupt, message):
    corrupt(load_synthetic_categories()).to_csv("table.csv", index=False)
    assert message in run_cli_expecting_error("make-splits", "inat2021", "--taxon", "birds", "--metadata", "table.csv")
