"""What a notebook's user relies on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import osrbench
from osrbench.errors import ConfigError
from osrbench.evaluation import compare, evaluate
from osrbench.report import report
from tests.helpers.environment import REPOSITORY
from tests.helpers.outputs import DIGITS_PROTOCOL

SCORES = {"score:<b>": [4, 3, 2, 1], "score:other": [4, 2, 3, 1], "known": [1, 1, 0, 0]}


def test_import_exposes_subpackages_lazily():
    code = (
        "import sys, osrbench; assert 'numpy' not in sys.modules; "
        "osrbench.metrics.detection, osrbench.tuning.rescore; assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_record_displays_as_short_table():
    record = evaluate(SCORES)
    assert len(repr(record).splitlines()) == 4
    assert "&lt;b&gt; (primary)" in record._repr_html_()


def test_record_converts_to_frame():
    frame = evaluate(SCORES).to_frame()
    assert frame[frame["metric"] == "auroc"].set_index("rule")["value"].to_dict() == {"<b>": 1.0, "other": 0.75}


def test_leaderboard_converts_to_frame():
    view = osrbench.leaderboard.load(DIGITS_PROTOCOL)
    assert view.to_frame()["balanced_accuracy"].is_monotonic_decreasing
    assert view._repr_html_().count("<tr>") == 6


@pytest.mark.parametrize("convert", [lambda record: record, lambda record: str(record.directory), Path])
def test_functions_take_record_string_or_path(convert):
    run = convert(evaluate(SCORES, out="run"))
    assert compare(run, run, rules="<b>,other").rows[0].difference == 0.25
    assert report(run) == Path("run/report/report.html")


def test_unstored_record_as_run_raises():
    with pytest.raises(ConfigError, match="give `out`"):
        report(evaluate(SCORES))


def test_example_notebook_runs():
    cells = json.loads((REPOSITORY / "examples/tour.ipynb").read_text())["cells"]
    namespace = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
    assert list(namespace["rescored"].rules) == ["max-logit", "knn", "energy"]
    assert "| Standard (steps=200) | KNN |" in namespace["table"]
