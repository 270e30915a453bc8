"""Protocols whose test images are not packaged, and are pinned by the first submission."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from osrbench import leaderboard
from osrbench.evaluation import evaluate
from osrbench.splits import get_protocol
from tests.helpers.commands import run_cli, run_cli_expecting_error

BIRDS_PROTOCOL = "osr-inat2021-birds"


def make_birds_run(out, file_prefix):
    classes = get_protocol(BIRDS_PROTOCOL).split(0).classes
    sample_ids = [
        f"val/{class_id:05}_Lineage/{file_prefix}{index}.jpg" for class_id in classes["id"] for index in range(10)
    ]
    values = np.random.default_rng(0).normal(-np.repeat(classes["hop"].fillna(0).to_numpy(float), 10))
    evaluate({"id": sample_ids, "score": values}, protocol=BIRDS_PROTOCOL, out=out, bootstrap=0)
    return out


def test_empty_table_says_first_submission_will_pin_images():
    Path("leaderboards").mkdir()
    run_cli("leaderboard", "build")
    text = leaderboard.show(BIRDS_PROTOCOL)
    assert re.search(f"No row yet.* --protocol {BIRDS_PROTOCOL} .*\n.*will pin their hash", text)


def test_template_lists_classes_without_images():
    assert "official validation image" in run_cli("template", BIRDS_PROTOCOL).stdout
    assert len(pd.read_csv(f"{BIRDS_PROTOCOL}/classes.csv")) == 745


def test_first_submission_pins_test_images():
    output = run_cli("submit", make_birds_run("first", "a"), "--name", "First").stdout
    (ground_truth_path,) = Path("leaderboards/test-sets").iterdir()
    assert f"pinned their hash, {ground_truth_path.stem}" in output
    assert "AUROC, hop 7" in output
    assert "other test samples" in run_cli_expecting_error("submit", make_birds_run("second", "b"), "--name", "Second")
    assert leaderboard.verify() == 1


def test_verify_merged_first_submissions_fails():
    leaderboard.submit(make_birds_run("first", "a"), "First")
    leaderboard.submit(make_birds_run("second", "b"), "Second", leaderboards="other")
    shutil.copytree("other", "leaderboards", dirs_exist_ok=True)
    leaderboard.build()
    assert "not measured on the test set" in run_cli_expecting_error("leaderboard", "verify")
