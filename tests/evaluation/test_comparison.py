import json

import numpy as np
import pytest

from osrbench.evaluation import compare, evaluate
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.outputs import make_clustered_scores
from tests.helpers.training import train_briefly


@pytest.fixture
def outputs():
    """The table in a.csv. In b.csv, the known samples score slightly higher and the rows are reversed."""
    table = make_clustered_scores(np.random.default_rng(0), (40, 40), 5).to_table()
    table.to_csv("a.csv", index_label="id")
    table.assign(score=table["score"] + 0.1 * table["known"])[::-1].to_csv("b.csv", index_label="id")
    return table


def test_compare_detects_difference_within_overlapping_intervals(outputs):
    first, second = (evaluate(f"{name}.csv", out=name).result("auroc") for name in "ab")
    assert second.low < first.value < second.value
    (row,) = json.loads(run_cli("compare", "a", "b", "--json").stdout)["rows"]
    assert (row["metric"], row["real"]) == ("auroc", True)
    assert row["difference"] == pytest.approx(first.value - second.value)


@pytest.mark.parametrize(("second", "verdict"), [("b", "B is higher"), ("a", "not shown to differ")])
def test_compare_outputs_file_with_run(outputs, second, verdict):
    evaluate(f"{second}.csv", out="run")
    assert verdict in run_cli("compare", "a.csv", "run").stdout


@pytest.mark.parametrize("edit", [lambda table: table[1:], lambda table: table.assign(known=~table["known"])])
def test_compare_different_samples_fails(outputs, edit):
    edit(outputs).to_csv("other.csv", index_label="id")
    assert "same samples and labels" in run_cli_expecting_error("compare", "a.csv", "other.csv")


def test_compare_unavailable_metric_fails(outputs):
    assert "do not both have an interval for oscr" in run_cli_expecting_error(
        "compare", "a.csv", "b.csv", "--metrics", "oscr"
    )


def test_compare_two_rules_of_one_run():
    record = train_briefly(settings={"steps": 20}, seeds=[0, 1], rules="msp,energy", out="run")
    rows = {row.metric: row for row in compare("run", "run", rules="msp,energy").rows}
    assert rows["auroc"].difference == pytest.approx(record.value("auroc", "msp") - record.value("auroc", "energy"))
    assert (rows["closed_set_accuracy"].difference, rows["closed_set_accuracy"].p_value) == (0, 1)
