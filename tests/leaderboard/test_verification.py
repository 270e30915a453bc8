import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from osrbench import leaderboard
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.evaluation.predictions import SubsetPredictions
from osrbench.leaderboard.board import load_submitted_run
from osrbench.leaderboard.ground_truth_store import get_ground_truth_key, write_ground_truth
from osrbench.leaderboard.submission import Submission, compute_table_results
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import edit_json
from tests.helpers.outputs import DIGITS_PROTOCOL, make_runs

DIRECTORY = Path("leaderboards")


@pytest.fixture
def submission_path():
    return leaderboard.submit(make_runs("a", [0]), "Mine")


def replace_submission(path, predictions, **changes):
    """Store an edited submission with a valid digest."""
    submission = Submission.load(path)
    shutil.rmtree(path)
    replace(submission, **changes).save(path, predictions)
    leaderboard.build()


def test_verify_counts_submissions(submission_path):
    assert "1 submission;" in run_cli("leaderboard", "verify").stdout


def test_verify_altered_labels_fails(submission_path):
    ground_truth, predictions = load_submitted_run(DIGITS_PROTOCOL, "Mine").predictions[0]["evaluated"]
    class_ids = np.where(ground_truth.is_known, predictions.classes["closed"], ground_truth.class_ids)
    altered = GroundTruth(ground_truth.samples.assign(class_id=class_ids))
    write_ground_truth(DIRECTORY / "test-sets", altered)
    seeds = {0: {"evaluated": SubsetPredictions(altered, predictions)}}
    test_sets = {"evaluated": get_ground_truth_key(altered)}
    replace_submission(submission_path, seeds, test_sets=test_sets, results=compute_table_results(seeds))
    assert "not measured on the test set" in run_cli_expecting_error("leaderboard", "verify")


def test_verify_results_inconsistent_with_scores_fails(submission_path):
    results = [result._replace(value=1.0) for result in Submission.load(submission_path).results]
    replace_submission(submission_path, load_submitted_run(DIGITS_PROTOCOL, "Mine").predictions, results=results)
    assert "do not follow from its scores" in run_cli_expecting_error("leaderboard", "verify")


def edit_metadata():
    edit_json(next(DIRECTORY.rglob("submission.json")), lambda content: content.update(pretraining="none"))
    leaderboard.build()


def edit_overview():
    leaderboard.build()
    (DIRECTORY / "TABLES.md").write_text("Mine is best")


def edit_table():
    path = DIRECTORY / f"{DIGITS_PROTOCOL}.csv"
    path.write_text(path.read_text().replace("Mine", "Yours"))


def edit_results():
    edit_json(next(DIRECTORY.rglob("submission.json")), lambda content: content["results"][0].update(value=1.0))
    leaderboard.build()


def edit_labels():
    (path,) = DIRECTORY.glob("test-sets/*")
    pd.read_parquet(path).assign(class_id=0).to_parquet(path)


def remove_submissions():
    shutil.rmtree(DIRECTORY / "submissions")


@pytest.mark.parametrize(
    "edit", [edit_table, edit_metadata, edit_overview, edit_results, edit_labels, remove_submissions]
)
def test_verify_edited_file_fails(submission_path, edit):
    edit()
    assert "leaderboards" in run_cli_expecting_error("leaderboard", "verify")
