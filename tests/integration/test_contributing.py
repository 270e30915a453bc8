"""From an outside model's outputs to a merged row."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from osrbench import leaderboard
from osrbench.utils.csv_io import read_csv_records
from tests.helpers.commands import extract_code_blocks, run_shell
from tests.helpers.environment import REPOSITORY
from tests.helpers.outputs import DIGITS_PROTOCOL, make_runs

TABLE_PATH = f"leaderboards/{DIGITS_PROTOCOL}.csv"


@pytest.fixture
def clone(monkeypatch):
    """Makes the working directory a clone of a fork that holds the committed digits rows."""
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.org")
    run_shell("git init -q --bare -b main fork.git && git clone -q fork.git clone")
    monkeypatch.chdir("clone")
    for directory in ("test-sets", f"submissions/{DIGITS_PROTOCOL}"):
        shutil.copytree(REPOSITORY / "leaderboards" / directory, f"leaderboards/{directory}")
    shutil.copy(REPOSITORY / ".gitignore", ".")
    leaderboard.build()
    run_shell("git switch -qC main && git add -A && git commit -qm start")


def fill_in_template(directory):
    """Train a logistic regression for each seed, from the template's files alone."""
    images = load_digits().data
    classes = pd.read_csv(directory / "classes.csv")

    def get_pixels(table):
        return images[table["id"].str.partition("/")[2].astype(int)]

    for seed in range(3):
        training = pd.read_csv(directory / f"training-{seed}.csv")
        assert training["class_id"].isna().equals(training["subset"] == "unlabelled")
        labelled = training.dropna()
        model = LogisticRegression(max_iter=500).fit(get_pixels(labelled), labelled["class_id"])
        assert model.classes_.tolist() == classes["class_id"].tolist()
        outputs = pd.read_csv(directory / f"outputs-{seed}.csv")
        outputs[classes["column"]] = model.decision_function(get_pixels(outputs))
        outputs.to_csv(directory / f"outputs-{seed}.csv", index=False)
    meta_path = directory / "meta.toml"
    meta_path.write_text(meta_path.read_text().replace('pretraining = ""', 'pretraining = "none"'))


def test_contributing_guide_pushes_branch_with_ranked_row(clone):
    template_commands, *remaining_commands = extract_code_blocks(REPOSITORY / "CONTRIBUTING.md", "sh")
    run_shell(template_commands)
    fill_in_template(Path("runs/mine"))
    run_shell("\n".join(remaining_commands))

    file_names = ("submission.json", "seed-0.parquet", "seed-1.parquet", "seed-2.parquet")
    added_paths = [f"leaderboards/submissions/{DIGITS_PROTOCOL}/my-model/{name}" for name in file_names]
    changed_paths = run_shell("git diff --name-only main origin/my-row").split()
    assert set(changed_paths) == {"leaderboards/TABLES.md", TABLE_PATH, *added_paths}
    row = next(row for row in read_csv_records(Path(TABLE_PATH)) if row["name"] == "My model")
    assert (row["rank"], row["budget"], row["pretraining"], row["command"]) == ("1", "external", "none", "")
    assert float(row["closed_set_accuracy"]) > 80


def test_concurrent_submissions_conflict_in_generated_files_only(clone):
    initial_count = leaderboard.verify()
    for name, margin in (("one", 1), ("two", 2)):
        run_shell(f"git switch -qc {name} main")
        leaderboard.submit(make_runs(f"runs/{name}", margin=margin), name)
        run_shell(f"git add -A && git commit -qm {name}")
    merge_output = subprocess.run(["git", "merge", "one"], capture_output=True, text=True).stdout
    assert set(re.findall(r"conflict in (\S+)", merge_output)) <= {"leaderboards/TABLES.md", TABLE_PATH}
    leaderboard.build()
    assert leaderboard.verify() == initial_count + 2
