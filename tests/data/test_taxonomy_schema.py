"""Published checklists and exports give the same lineages as a clean table."""

from pathlib import Path

import pandas as pd
import pytest

from osrbench.data.taxonomy_table import read_taxonomy_table

CLEAN = pd.DataFrame(
    [
        ("Suliformes", "Sulidae", "Morus", "Morus bassanus"),
        ("Suliformes", "Sulidae", "Sula", "Sula sula"),
        ("Passeriformes", "Corvidae", "Corvus", "Corvus corax"),
        ("Passeriformes", "Corvidae", "Corvus", "Corvus corone"),
    ],
    columns=["order", "family", "genus", "species"],
)
SPECIES = CLEAN["species"].tolist()
EPITHETS = CLEAN["species"].str.split().str[1]
IOC_OUTLINE = """Order,Family (Scientific),Genus,Species (Scientific),Subspecies
SULIFORMES,,,,
,Sulidae,,,
,,Morus,,
,,,bassanus,
,,Sula,,
,,,sula,
,,,,rubripes
PASSERIFORMES,,,,
,Corvidae,,,
,,Corvus,,
,,,corax,
,,,corone,
"""
TABLES = {
    "eBird": {"CATEGORY": "species", "SCI_NAME": SPECIES, "ORDER1": CLEAN["order"], "FAMILY": CLEAN["family"]},
    "Darwin Core": {
        "scientificName": CLEAN["species"] + " (Linnaeus, 1758)",
        **CLEAN[["order", "family", "genus"]],
        "specificEpithet": EPITHETS,
        "countryCode": ["NO", "NO", "SE", "SE"],
    },
    "iNaturalist": {
        "user_login": ["a", "a", "b", "b"],
        "scientific_name": SPECIES,
        **CLEAN.rename(columns="taxon_{}_name".format),
    },
}


def assert_lineages_are_clean(path, class_names=SPECIES):
    lineages, schema = read_taxonomy_table(Path(path), class_names, None)
    pd.testing.assert_frame_equal(lineages.map(str.title), CLEAN.drop(columns="species"), check_dtype=False)
    return schema


@pytest.mark.parametrize("standard", TABLES)
def test_standard_is_read_by_its_column_names(standard):
    pd.DataFrame(TABLES[standard]).to_csv("table.csv", index=False)
    assert assert_lineages_are_clean("table.csv").standard == standard


def test_ioc_outline_is_filled_down():
    Path("table.csv").write_text(IOC_OUTLINE)
    assert assert_lineages_are_clean("table.csv").standard == "IOC"


def test_stray_quote_in_tsv_loses_no_row():
    rows = CLEAN.assign(remark=['"seen', "twice", 'at 3"', ""]).to_numpy().tolist()
    Path("table.tsv").write_text("".join("\t".join(row) + "\n" for row in [[*CLEAN, "remark"], *rows]))
    assert_lineages_are_clean("table.tsv")


def test_table_on_second_sheet_is_found():
    with pd.ExcelWriter("table.xlsx") as workbook:
        pd.DataFrame({"About": ["The birds of the reserve"]}).to_excel(workbook, sheet_name="Notes", index=False)
        CLEAN.to_excel(workbook, sheet_name="List", index=False)
    assert_lineages_are_clean("table.xlsx")


@pytest.mark.parametrize("pattern", ["001.{}", "{} (Linnaeus, 1758)"])
def test_directory_number_and_authorship_are_ignored(pattern):
    CLEAN.to_csv("table.csv", index=False)
    assert_lineages_are_clean("table.csv", [pattern.format(name) for name in SPECIES])


def test_name_is_not_matched_by_suffix():
    CLEAN.assign(species=["Gannet", "Booby", "Raven", "Crow"]).to_csv("table.csv", index=False)
    with pytest.raises(ValueError, match=r"no row for 1 class \(Fish Crow\)"):
        read_taxonomy_table(Path("table.csv"), ["Gannet", "Booby", "Raven", "Fish Crow"], None)


def test_table_without_header_raises():
    CLEAN.to_csv("table.csv", index=False, header=False)
    with pytest.raises(ValueError, match="no header row"):
        read_taxonomy_table(Path("table.csv"), SPECIES, None)


def test_two_classes_of_one_species_raise():
    CLEAN.assign(species=[*SPECIES[:3], SPECIES[2]], directory=list("abcd")).to_csv("table.csv", index=False)
    with pytest.raises(ValueError, match="both known and unknown"):
        read_taxonomy_table(Path("table.csv"), list("abcd"), None)
