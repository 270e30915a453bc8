import csv
import io
from pathlib import Path
from statistics import mean, stdev

import pytest

from osrbench import leaderboard, scores
from osrbench.evaluation import evaluate
from osrbench.methods import METHODS
from osrbench.report.published_names import METHOD_NAMES, RULE_NAMES, format_rule_name
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.latex import find_latex_problems
from tests.helpers.outputs import DIGITS_PROTOCOL, make_runs
from tests.helpers.training import train_briefly


def read_csv_table(*arguments):
    return list(csv.DictReader(io.StringIO(run_cli("table", *arguments, "--format", "csv").stdout)))


def test_every_built_in_has_a_published_name():
    assert (set(RULE_NAMES), set(METHOD_NAMES)) == (set(scores.RULES.get_names()), set(METHODS.get_names()))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [("vim", "ViM"), ("knn:k=5:reduce=mean", "KNN (k=5, reduce=mean)"), ("mine:Far:p=1", "Far (p=1)")],
)
def test_format_rule_name(spec, expected):
    assert format_rule_name(spec) == expected


def test_table_has_mean_and_deviation_by_hop():
    record = train_briefly("standard", seeds=[0, 1, 2], out="run")
    (row,) = read_csv_table("run")
    values = [100 * result.value for result in record.results if result.key == ("max-logit", "hop-2", "auroc")][:3]
    assert (row["method"], row["rule"]) == ("Standard (steps=12)", "MaxLogit")
    assert float(row["auroc_hop-2"]) == pytest.approx(mean(values), abs=0.005)
    assert float(row["auroc_hop-2_sd"]) == pytest.approx(stdev(values), abs=0.005)


def test_table_bolds_highest_auroc_and_lowest_fpr95():
    columns = {"score:good": [3, 4, 1, 2], "score:bad": [1, 4, 2, 3], "known": [1, 1, 0, 0]}
    lines = leaderboard.format_results(evaluate(columns, out="run"), format="markdown").splitlines()
    assert lines[-2:] == ["| run | good | **100.0** | **0.0** |", "| run | bad | 50.0 | 100.0 |"]


def test_table_bolds_only_within_a_setting():
    (run,) = make_runs("run", [0], margin=9)
    text = leaderboard.format_results([run, f"{DIGITS_PROTOCOL}:iomatch", f"{DIGITS_PROTOCOL}:DAC"], format="markdown")
    assert [("external" in line, "**" in line) for line in text.splitlines()[-3:-2]] == [(True, False)]
    assert text.count("**") == 2 * 4


def test_table_reads_submission_directory_like_its_row():
    path = leaderboard.submit(make_runs("run"), "Mine")
    assert read_csv_table(str(path)) == read_csv_table(f"{DIGITS_PROTOCOL}:mine")


@pytest.mark.parametrize("source", ["osr-cifar100-hops", "ncd-digits-5", DIGITS_PROTOCOL])
def test_leaderboard_table_fits_a_two_column_page(source):
    Path("table.tex").write_text(run_cli("table", source).stdout)
    assert find_latex_problems("table") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere does not exist"),
        (f"{DIGITS_PROTOCOL}:iomach", "IOMatch + GGR"),
        (f"{DIGITS_PROTOCOL} --metrics aurok", "did you mean 'auroc'?"),
        (f"{DIGITS_PROTOCOL} --rules mspp", "did you mean 'msp'?"),
    ],
)
def test_table_invalid_argument_fails(arguments, message):
    assert message in run_cli_expecting_error("table", *arguments.split())
