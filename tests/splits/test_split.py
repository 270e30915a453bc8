"""Saving and loading a split."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from osrbench.splits import Split, make_split
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import read_tree, truncate_file


def test_split_round_trip(digits_split):
    digits_split.save("split")
    loaded = Split.load("split")
    pd.testing.assert_frame_equal(loaded.classes, digits_split.classes)
    pd.testing.assert_frame_equal(loaded.samples, digits_split.samples)
    assert (loaded.hash, loaded.parameters) == (digits_split.hash, digits_split.parameters)


@pytest.mark.parametrize(
    ("source_options", "other_options"), [(["digits"], ["--seed", 1]), (["inat2021", "--taxon", "birds"], ["--mini"])]
)
def test_make_splits_is_idempotent_and_never_overwrites(source_options, other_options):
    command = ["make-splits", *source_options, "--out", "split"]
    run_cli(*command)
    files = read_tree("split")
    run_cli(*command)
    assert "already holds something else" in run_cli_expecting_error(*command, *other_options)
    assert read_tree("split") == files


def test_default_directory_distinguishes_splits():
    for options in ([], ["--seed", 1], ["--known", 4], ["--labels-per-class", 2], []):
        run_cli("make-splits", "digits", *options)
    assert len(list(Path("splits").iterdir())) == 4
    assert Path("splits/ossl-digits-6-4-n5-seed1").is_dir()


def test_split_saves_to_working_directory(digits_split):
    run_cli("make-splits", "digits", "--out", ".")
    assert Split.load(".").hash == digits_split.hash


def test_save_adds_missing_names_and_escapes_formulas(digits_split):
    replace(digits_split, classes=digits_split.classes.drop(columns="name")).save("split")
    names = ["=1+1", "'=x", "-a", "@b", "'t Zand", "NA", "007", "a,b", 'a"b', "Kākā"]
    replace(digits_split, classes=digits_split.classes.assign(name=names)).save("split")
    assert Split.load("split").classes["name"].tolist() == names
    assert pd.read_csv("split/classes.csv")["name"][:4].tolist() == ["'=1+1", "''=x", "'-a", "'@b"]


def test_failed_save_leaves_no_files(digits_split):
    with pytest.raises(TypeError):
        replace(digits_split, parameters={"not JSON": object()}).save("split")
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("column", ["id", "subset", "class_id", "position", "repeats"])
def test_load_edited_sample_column_raises(digits_split, column):
    digits_split.save("split")
    samples = digits_split.samples.copy()
    samples.loc[0, column] = "test" if column in ("id", "subset") else 9
    samples.to_parquet("split/samples.parquet")
    with pytest.raises(ValueError, match="does not match its hash"):
        Split.load("split")


@pytest.mark.parametrize("file_name", ["split.json", "classes.csv", "samples.parquet"])
def test_load_truncated_file_raises(digits_split, file_name):
    digits_split.save("split")
    truncate_file(Path("split", file_name), 20)
    with pytest.raises(ValueError, match="is corrupt"):
        Split.load("split")


def test_load_newer_format_raises():
    make_split("inat2021", taxon="birds").save("split")
    Path("split/split.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        Split.load("split")
