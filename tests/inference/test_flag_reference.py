"""`flag` on a directory of reference photos. A species is a color pattern, and the model its pixels."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from osrbench.errors import ConfigError
from osrbench.inference import flag
from osrbench.inference.flag_files import GALLERY_MARKER, check_new_files
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import truncate_file


def write_species_photos(directory, species, count, noise=14):
    """Write photos of one species. Species with the same tens digit are of one genus."""
    genus_pattern = np.random.default_rng(1000 + species // 10).uniform(50, 200, (6, 6, 3))
    pattern = genus_pattern + np.random.default_rng(species).normal(0, 18, (6, 6, 3))
    rng = np.random.default_rng([species, *directory.encode()])
    Path(directory, f"s{species}").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = (pattern + rng.normal(0, noise, pattern.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(Path(directory, f"s{species}", f"{index}.png"))


def flag_photos(reference="reference", **options):
    return flag(reference, "new", model=nn.Flatten(), transform=to_tensor, **options)


def get_true_species(table):
    return table["photo"].str.split("/").str[1]


KNOWN_SPECIES = [10 * genus + index for genus in range(4) for index in range(3)]


@pytest.fixture
def photos():
    for species in KNOWN_SPECIES:
        write_species_photos("reference", species, 1 if species == 0 else 12)
        write_species_photos("new", species, 10)
    for species in (5, 70):
        write_species_photos("new", species, 6)


@pytest.mark.usefixtures("photos")
class TestReferenceDirectory:
    def test_new_species_are_flagged_first(self):
        table = flag_photos().table
        assert set(get_true_species(table)[:12]) == {"s5", "s70"}
        assert (table["verdict"][:12] == "unknown").all()
        assert (table["verdict"][12:] == "known").mean() > 0.85

    def test_every_species_is_named_even_from_one_photo(self):
        table = flag_photos().table[12:]
        assert table["nearest_known"].tolist() == get_true_species(table).tolist()

    def test_flagged_photos_are_grouped_by_species(self):
        table = flag_photos().table[:12]
        assert len(set(zip(get_true_species(table), table["group"], strict=True))) == table["group"].nunique() == 2

    def test_new_species_of_known_genus_is_identified_to_genus(self):
        rows = [(f"G{species // 10}", f"s{species}") for species in KNOWN_SPECIES]
        pd.DataFrame(rows, columns=["genus", "species"]).to_csv("taxonomy.csv", index=False)
        table = flag_photos(taxonomy="taxonomy.csv").table
        identified = table[["identified_as", "identified_rank"]].groupby(get_true_species(table)).agg(set)
        assert identified.loc["s5"].tolist() == [{"G0"}, {"genus"}]
        assert identified.loc["s70"].tolist() == [{""}, {""}]

    def test_error_rates_are_estimated(self):
        false_alarm_rate, miss_rate = flag_photos().error_rates
        assert 0.02 < false_alarm_rate <= 0.05
        assert miss_rate < 0.05

    def test_unreadable_files_are_listed(self):
        truncate_file("new/s1/0.png", 60)
        truncate_file("reference/s1/0.png", 60)
        Path("new/notes.txt").write_text("A note.")
        table = flag_photos().table
        assert set(table["photo"][table["verdict"] == "not read"]) == {"new/s1/0.png", "new/notes.txt"}

    def test_file_names_stay_text(self):
        Path("new/s5/0.png").rename("new/s5/<img src=x onerror=alert(1)>.png")
        Path("reference/s1").rename("reference/=SUM(1)<b>")
        flag_photos(out="flags.csv")
        page = Path("flags.html").read_text()
        assert "&lt;img src=x onerror" in page
        assert "<b>" not in page
        assert ",=SUM" not in Path("flags.csv").read_text()

    def test_features_are_exported(self):
        result = flag_photos(features="features.npz")
        with np.load("features.npz") as exported:
            assert exported["is_reference"].sum() == 11 * 12 + 1
            assert exported["photo"][-1] == result.table["photo"].iloc[-1]
            np.testing.assert_allclose(exported["features"][-1], to_tensor(Image.open(exported["photo"][-1])).flatten())

    def test_existing_table_is_not_overwritten(self):
        Path("flags.csv").write_text("My notes.")
        assert "flags.csv exists" in run_cli_expecting_error("flag", "reference", "new", "--out", "flags.csv")
        assert Path("flags.csv").read_text() == "My notes."

    def test_command_states_expected_errors(self, offline_backbones):
        result = run_cli(
            "flag", "reference", "new", "--model", "timm:test_vit", "--image-size", 32, "--out", "flags.csv"
        )
        assert "Expect false alarms for" in result.stderr
        assert list(pd.read_csv("flags.csv")) == ["photo", "verdict", "nearest_known", "score", "remark", "group"]


def test_acceptance_holds_on_average_with_few_photos():
    rates = []
    for draw in range(12):
        for species in range(100 * draw, 100 * draw + 10):
            write_species_photos(f"reference{draw}", species, 5, noise=30)
            write_species_photos(f"new{draw}", species, 10, noise=30)
        table = flag(f"reference{draw}", f"new{draw}", model=nn.Flatten(), transform=to_tensor).table
        rates.append((table["verdict"] == "known").mean())
    assert 0.94 <= np.mean(rates) < 1


def test_too_few_photos_raise():
    for species in range(3):
        write_species_photos("reference", species, 3)
    write_species_photos("new", 0, 1)
    with pytest.raises(ValueError, match="cannot keep the stated acceptance rate"):
        flag_photos()


def test_earlier_gallery_does_not_allow_overwriting_unrelated_file():
    Path("flags.html").write_text(GALLERY_MARKER)
    np.savez("mine.npz", values=[1])
    check_new_files("flags.csv", None)
    with pytest.raises(ConfigError, match=r"mine\.npz exists"):
        check_new_files("flags.csv", "mine.npz")
