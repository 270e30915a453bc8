import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from osrbench.evaluation import Record, evaluate
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.report import report
from osrbench.report.confusion import find_confused_unknown_classes
from osrbench.splits import make_split
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.files import read_tree
from tests.helpers.outputs import make_synthetic_outputs

FIGURE_NAMES = ("auroc-by-rule", "auroc-by-hop", "curves", "histograms", "mistakes")


@pytest.fixture(scope="module")
def run_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    make_synthetic_outputs(make_split("digits", "osr"), ("test", "val")).to_csv(directory / "outputs.csv")
    arguments = "--outputs", directory / "outputs.csv", "--protocol", "osr-digits-hops"
    run_cli("eval", *arguments, "--report", "--out", directory / "run")
    return directory / "run"


def test_page_embeds_every_resource(run_path):
    page = (run_path / "report/report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * len(FIGURE_NAMES)


@pytest.mark.parametrize("name", FIGURE_NAMES)
def test_figure_is_written_as_pdf_and_png(run_path, name):
    assert (run_path / f"report/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert np.asarray(Image.open(run_path / f"report/{name}.png").convert("L")).std() > 10


@pytest.mark.parametrize(
    ("file_name", "bracket"), [("report.html", "["), ("results.md", r"\["), ("results.tex", "{[}")]
)
def test_tables_show_result_with_interval(run_path, file_name, bracket):
    result = Record.load(run_path).result("auroc", "energy", "hop-2")
    cell = f"{100 * result.value:.2f} {bracket}{100 * result.low:.1f}, {100 * result.high:.1f}]"
    assert cell in (run_path / "report" / file_name).read_text()


def test_results_csv_holds_percentages(run_path):
    table = pd.read_csv(run_path / "report/results.csv").set_index(["rule", "subset", "metric", "seed"])
    expected = 100 * Record.load(run_path).result("auroc", "energy", "hop-2").low
    assert table.loc[("energy", "hop-2", "auroc", "mean"), "low"] == pytest.approx(expected, abs=1e-4)


def test_report_does_not_overwrite(run_path):
    files = read_tree(run_path)
    assert "already holds" in run_cli_expecting_error("report", run_path)
    assert read_tree(run_path) == files


def test_report_unknown_rule_fails(run_path):
    assert "did you mean 'energy'" in run_cli_expecting_error("report", run_path, "--rules", "enrgy", "--out", "other")


def test_report_escapes_names_in_every_format():
    name, label = "=<script>$\\x$&|", "$\\broken{$<b>"
    evaluate({"known": [1, 1, 0, 0], "label": ["a", "b", label, "c"], f"score:{name}": [1, 1, 1, 1]}, out="run")
    directory = report("run").parent
    assert "<script" not in (directory / "report.html").read_text()
    assert r"=\<script\>\$\\x\$\&\|" in (directory / "results.md").read_text()
    latex = (directory / "results.tex").read_text()
    assert r"=\textless{}script\textgreater{}\$\textbackslash{}x\$\&\textbar{}" in latex
    assert list(csv.reader((directory / "results.csv").read_text().splitlines()))[1][0] == f"'{name}"


def test_find_confused_unknown_classes_names_predicted_class():
    labels = ["crow", "wren", "rook", "rook", "owl", "owl", "newt"]
    logits = [[5, 0], [0, 5], [6, 0], [7, 0], [0, 6], [1, 0], [0, 1]]
    evaluate({"known": [1, 1, 0, 0, 0, 0, 0], "label": labels, "logits": logits}, out="run")
    classes = find_confused_unknown_classes(RunDirectory(Path("run")).load_predictions(0)["evaluated"], "max-logit")
    rows = classes[["name", "acceptance_rate", "predicted_name"]].to_numpy().tolist()
    assert rows == [["rook", 1, "crow"], ["owl", 0.5, "wren"]]


def test_report_without_scores_has_no_figures():
    evaluate({"known": [1, 0], "label": ["a", "b"], "cluster": [1, 2]}, out="run")
    assert "clusters, new" in report("run").read_text()
    assert not list(Path("run/report").glob("*.png"))
