import io
from pathlib import Path

import pandas as pd
import pytest

from osrbench.splits import make_split
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import write_class_directories

TABLE = """family,genus,species
Sulidae,Morus,Morus bassanus
Sulidae,Morus,Morus capensis
Sulidae,Sula,Sula sula
Turdidae,Turdus,Turdus merula
Corvidae,Corvus,Corvus corax
Corvidae,Pica,Pica pica
"""
FRAME = pd.read_csv(io.StringIO(TABLE))
DIRECTORY_NAMES = FRAME["species"].str.replace(" ", "_")
EXPECTED_HOPS = {"Morus_capensis": 1, "Sula_sula": 2, "Turdus_merula": 3}
CUSTOM_FRAME = FRAME.set_axis(["big group", "small group", "folder"], axis=1)
KINGDOM_TABLE = FRAME.assign(kingdom="Animalia")[["kingdom", *FRAME]].to_csv(index=False)
EQUIVALENT_TABLES = {
    "clean": TABLE,
    "saved by Excel": "\ufeffBirds of the reserve;;\n;;\n" + TABLE.title().replace(",", ";") + ";;\n",
    "spaces and case": TABLE.replace("Sulidae,Sula", " SULIDAE , Sula").replace("Morus,Morus c", "morus ,Morus  c"),
    "repeated species": TABLE + "Sulidae,Sula,Sula sula\n",
    "incomplete unused species": TABLE + "Laridae,,Larus fuscus\n",
    "fine to coarse": FRAME.iloc[:, ::-1].to_csv(index=False),
    "epithets": FRAME.assign(species=FRAME["species"].str.split().str[-1]).to_csv(index=False),
    "index and unrelated column": FRAME.assign(seen=list("nynyny")).to_csv(),
    "directory column": FRAME.assign(folder=DIRECTORY_NAMES).to_csv(index=False),
    "custom ranks": CUSTOM_FRAME.to_csv(index=False),
    "custom ranks under a title": "Birds, 2026, all sites, final\n\n" + CUSTOM_FRAME.to_csv(index=False),
    "custom ranks, fine to coarse": CUSTOM_FRAME.iloc[:, ::-1].to_csv(index=False),
    "class column named class": TABLE.replace("species", "class"),
}


@pytest.fixture(autouse=True)
def class_directories(empty_working_directory):
    write_class_directories("photos", DIRECTORY_NAMES, 3)


def compute_hops(text, **options):
    Path("table.csv").write_text(text, encoding="utf-8")
    split = make_split("folder", data="photos", taxonomy="table.csv", unknown=",".join(EXPECTED_HOPS), **options)
    unknown = split.classes[split.classes["role"] == "unknown"]
    return dict(zip(unknown["name"], unknown["hop"], strict=True))


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES)
def test_equivalent_table_gives_same_hops(text):
    assert compute_hops(text) == EXPECTED_HOPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("Sulidae,Sula", "Sulidae,"), "no genus in row 4"),
        (TABLE.replace("Turdidae", "NA").replace("Corvidae,Pica", "?,Pica"), "no family in row 5, 7"),
        (TABLE + "Sulidae,Morus,Sula sula\n", "Sula_sula different lineages in rows 4, 8"),
        (
            TABLE.replace("Sulidae,Morus,Morus c", "Laridae,Morus,Morus c"),
            r"genus Morus in more than one family \(Sulidae, Laridae, in rows 2, 3",
        ),
        (TABLE.replace("Pica pica", "Pica pika"), r"no row for 1 class \(Pica_pica\)"),
        (FRAME.assign(realm=["sea"] * 3 + ["land"] * 3).to_csv(index=False), "'realm'.*`ranks`"),
        (FRAME[["species"]].assign(number=range(6)).to_csv(index=False), "no rank above"),
        ("species\nSula sula\n", "two or more columns"),
        (
            KINGDOM_TABLE.replace("Animalia", "Animala", 1),
            r"in more than one kingdom \(Animala, Animalia, in rows 2, 3",
        ),
    ],
)
def test_ambiguous_table_raises(text, message):
    with pytest.raises(ValueError, match=message):
        compute_hops(text)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [("Family", {"Morus_capensis": 1, "Sula_sula": 1, "Turdus_merula": 2}), ("family, genus, species", EXPECTED_HOPS)],
)
def test_ranks_option_selects_columns(ranks, expected):
    assert compute_hops(TABLE, ranks=ranks) == expected


def test_ranks_in_wrong_order_raise():
    with pytest.raises(ValueError, match="more than one genus"):
        compute_hops(TABLE, ranks="genus,family")


def test_kingdoms_may_share_genus_name():
    write_class_directories("photos", ["Morus_alba"], 3)
    Path("table.csv").write_text(KINGDOM_TABLE + "Plantae,Moraceae,Morus,Morus alba\n")
    split = make_split("folder", data="photos", taxonomy="table.csv", unknown="Morus alba")
    assert split.counts()["unknown_classes_by_hop"] == {"4": 1}


@pytest.mark.parametrize("task_options", [["osr"], ["ossl", "--labels-per-class", 1], ["ncd"]])
def test_make_splits_prints_ranks_and_empty_hops(task_options):
    Path("table.csv").write_text(TABLE)
    command = ["make-splits", "folder", "--data", "photos", "--taxonomy", "table.csv", "--task", *task_options]
    assert "Ranks: family > genus > species." in run_cli(*command).stdout
    assert "Hops 2, 3 are empty" in run_cli(*command, "--unknown", "Morus capensis").stdout


def test_corrupt_workbook_fails():
    Path("species.xlsx").write_bytes(b"PK\x03\x04 truncated")
    message = run_cli_expecting_error("make-splits", "folder", "--data", "photos", "--taxonomy", "species.xlsx")
    assert "species.xlsx is corrupt" in message
