import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from osrbench import leaderboard
from osrbench.evaluation import compare, evaluate
from osrbench.evaluation.predictions import Predictions
from osrbench.splits import get_protocol, make_split
from osrbench.utils.csv_io import read_csv_records
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import edit_json, read_tree
from tests.helpers.outputs import DIGITS_PROTOCOL, get_logits, make_runs, make_synthetic_outputs
from tests.helpers.training import train_briefly

TABLE_PATH = Path(f"leaderboards/{DIGITS_PROTOCOL}.csv")


def read_rows_by_name():
    with TABLE_PATH.open(encoding="utf-8") as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_submit_recomputes_metrics_from_scores(digits_split):
    runs = make_runs("a")
    edit_json("a0/record.json", lambda record: [row.update(value=1.0) for row in record["results"]])
    run_cli("submit", *runs, "--name", "Mine")
    aurocs = []
    for seed in range(3):
        table = make_synthetic_outputs(digits_split, ("test", "unlabelled"), seed).query("subset == 'test'")
        aurocs.append(100 * roc_auc_score(table["true_class"] < 6, get_logits(table).max(axis=1)))
    mean, std = f"{np.mean(aurocs):.2f}", f"{np.std(aurocs, ddof=1):.2f}"
    row = read_rows_by_name()["Mine"]
    assert (row["auroc"], row["auroc_sd"]) == (mean, std)
    assert f"{mean} ± {std}" in run_cli("leaderboard", "show").stdout


def test_table_ranks_only_complete_comparable_rows():
    Path("meta.toml").write_text('Pretraining = "ImageNet-1k"')
    weak_runs, strong_runs = make_runs("weak", margin=1), make_runs("strong", margin=4)
    leaderboard.submit(weak_runs, "weak")
    leaderboard.submit(strong_runs, "strong")
    leaderboard.submit(strong_runs, "tied")
    leaderboard.submit(weak_runs, "pretrained", meta="meta.toml")
    leaderboard.submit(strong_runs[0], "one seed")
    train_briefly(settings={"steps": 2}, seeds=[0, 1, 2], out="modified")
    leaderboard.submit("modified", "modified budget")
    leaderboard.submit(make_runs("otsu", threshold="otsu-test"), "test threshold")
    expected = {"strong": "1", "tied": "1", "weak": "3", "pretrained": "1"}
    expected |= dict.fromkeys(("one seed", "modified budget", "test threshold"), "")
    assert {name: row["rank"] for name, row in read_rows_by_name().items()} == expected
    assert leaderboard.verify() == 7


def test_submit_is_idempotent():
    run_cli("submit", *make_runs("a"), "--name", "Mine")
    files = read_tree("leaderboards")
    run_cli("submit", *make_runs("again")[::-1], "--name", "Mine")
    assert read_tree("leaderboards") == files


@pytest.mark.parametrize(("margin", "name"), [(3, "Mine"), (2, "MINE")])
def test_submit_under_existing_name_fails(margin, name):
    run_cli("submit", *make_runs("a"), "--name", "Mine")
    files = read_tree("leaderboards")
    message = run_cli_expecting_error("submit", *make_runs("b", margin=margin), "--name", name)
    assert "different submission named 'Mine'" in message
    assert read_tree("leaderboards") == files


def test_submit_escapes_name_and_notes():
    Path("meta.toml").write_text('notes = """@SUM(A1),\nand more"""')
    run_cli("submit", *make_runs("a", [0]), "--name", "=cmd|../../x", "--meta", "meta.toml")
    assert read_rows_by_name()["'=cmd|../../x"]["notes"] == "'@SUM(A1), and more"
    assert [path.name for path in Path("leaderboards/submissions", DIGITS_PROTOCOL).iterdir()] == ["cmd-x"]
    assert " =cmd|../../x " in run_cli("leaderboard", "show", DIGITS_PROTOCOL).stdout


def replace_split():
    shutil.rmtree("a0/seed-0/split")
    make_split("digits", labels_per_class=50).save("a0/seed-0/split")
    return ["a0"]


def remove_one_sample():
    pq.write_table(pq.read_table("a0/seed-0/verdicts.parquet")[1:], "a0/seed-0/verdicts.parquet")
    return ["a0"]


def make_run_without_protocol():
    evaluate({"known": [1, 0], "score": [1, 0]}, out="custom")
    return ["custom"]


@pytest.mark.parametrize(
    ("prepare_runs", "message"),
    [
        (lambda: ["a0", "a0"], "Seed 0 comes twice"),
        (lambda: ["a0/seed-0"], "has no record.json"),
        (lambda: make_runs("b", [7]), "takes 0, 1, 2"),
        (lambda: ["a0", *make_runs("b", [1], rules="max-logit,energy")], "different rules"),
        (replace_split, "did not use the split of"),
        (remove_one_sample, "does not hold the split's 500 test samples"),
        (make_run_without_protocol, "has no leaderboard"),
    ],
)
def test_submit_runs_outside_protocol_fails(prepare_runs, message):
    make_runs("a", [0])
    assert message in run_cli_expecting_error("submit", *prepare_runs(), "--name", "Mine")
    assert not Path("leaderboards").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [("note = 'x'", "did you mean 'notes'"), ("notes = 3", "as a string"), ("notes: x", "not TOML")],
)
def test_submit_malformed_metadata_fails(text, message):
    Path("meta.toml").write_text(text)
    assert message in run_cli_expecting_error("submit", *make_runs("a", [0]), "--name", "Mine", "--meta", "meta.toml")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.floats(1, 1 + 1e-7), min_size=2, max_size=20))
def test_compact_predictions_preserve_order(values):
    compact = Predictions({"rule": np.array(values[:-1])}, {"rule": values[-1]}, {}).compact()
    compact_values = np.append(compact.scores["rule"], compact.thresholds["rule"])
    assert compact.scores["rule"].itemsize == 4
    assert (np.less.outer(compact_values, compact_values) == np.less.outer(values, values)).all()


def test_leaderboard_compare_equals_run_comparison():
    for name, margin in (("a", 1), ("b", 3)):
        leaderboard.submit(make_runs(name, [0], margin), name)
    assert leaderboard.compare(DIGITS_PROTOCOL, "a", "b").rows == compare("a0", "b0").rows
    assert "B is higher" in run_cli("leaderboard", "compare", DIGITS_PROTOCOL, "a", "b").stdout


def test_submit_accepts_imagenet30_run(shared_data):
    protocol, lists_directory = "ossl-imagenet30-20-10-p1", shared_data / "imagenet30"
    for seed in range(3):
        split = get_protocol(protocol).split(seed, lists_directory)
        outputs = make_synthetic_outputs(split, ("test", "unlabelled"), seed)
        evaluate(
            outputs, protocol=protocol, seed=seed, data=lists_directory, rules="msp", out=f"run{seed}", bootstrap=0
        )
    leaderboard.submit([f"run{seed}" for seed in range(3)], "Mine")
    assert [row["rank"] for row in read_csv_records(Path(f"leaderboards/{protocol}.csv"))] == ["1"]
    assert leaderboard.verify() == 1
