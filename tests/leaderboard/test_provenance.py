from dataclasses import replace
from pathlib import Path

import pytest

from osrbench.evaluation import Record, evaluate
from osrbench.leaderboard import show, submit
from osrbench.splits import make_split
from osrbench.utils.csv_io import read_csv_records
from tests.helpers.commands import run_cli
from tests.helpers.outputs import make_synthetic_outputs

FIXED_PROTOCOL = "osr-digits-hops"


def make_fixed_split_runs(prefix, output_seeds, member_count=1):
    split = make_split("digits", "osr")
    for seed, output_seed in enumerate(output_seeds):
        members = [make_synthetic_outputs(split, seed=output_seed + 10 * member) for member in range(member_count)]
        evaluate(members, protocol=FIXED_PROTOCOL, seed=seed, rules="msp", bootstrap=0, out=f"{prefix}{seed}")
    return [f"{prefix}{seed}" for seed in range(len(output_seeds))]


def read_rows():
    return read_csv_records(Path(f"leaderboards/{FIXED_PROTOCOL}.csv"))


@pytest.mark.parametrize("output_seeds", [(0, 0, 0), (0, 1, 1)])
def test_submit_one_result_as_several_seeds_raises(output_seeds):
    with pytest.raises(ValueError, match="one result is not several seeds"):
        submit(make_fixed_split_runs("run", output_seeds), "Mine")


@pytest.mark.parametrize("output_seeds", [(0,), (0, 0, 0)])
def test_deterministic_run_ranks_without_deviation(output_seeds):
    Path("meta.toml").write_text("deterministic = true")
    submit(make_fixed_split_runs("run", output_seeds), "Mine", meta="meta.toml")
    (row,) = read_rows()
    assert (row["rank"], row["seeds"], row["auroc_sd"], row["claimed"]) == ("1", "deterministic", "", "deterministic")


def test_claimed_budget_is_marked():
    Path("meta.toml").write_text('budget = "cpu"\npretraining = "none"')
    submit(make_fixed_split_runs("run", (0, 1, 2)), "Mine", meta="meta.toml")
    assert read_rows()[0]["caveat"] == "claimed by the submitter: budget pretraining"
    assert "Mine †" in show(FIXED_PROTOCOL)


def test_metadata_cannot_replace_recorded_pretraining():
    (run,) = make_fixed_split_runs("run", [0])
    replace(Record.load(run), pretraining="resnet18.a1_in1k").save(run)
    Path("meta.toml").write_text('pretraining = "none"')
    with pytest.raises(ValueError, match="records its own pretraining"):
        submit(run, "Mine", meta="meta.toml")


def test_ensembles_rank_among_their_own_size():
    submit(make_fixed_split_runs("single", (0, 1, 2)), "Single")
    submit(make_fixed_split_runs("pair", (0, 1, 2), member_count=2), "Pair")
    assert [(row["name"], row["rank"]) for row in read_rows()] == [("Single", "1"), ("Pair", "1")]


def test_new_row_is_shown_among_packaged_rows():
    output = run_cli("submit", *make_fixed_split_runs("run", (0, 1, 2)), "--name", "Mine")
    for text in (output.stdout, run_cli("leaderboard", "show", FIXED_PROTOCOL).stdout):
        assert "Mine" in text
        assert "Hierarchy-adversarial" in text
