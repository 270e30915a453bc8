import re
import runpy
import subprocess
import sys

import pytest

from tests.helpers.environment import REPOSITORY

EXAMPLES_DIRECTORY = REPOSITORY / "examples"


@pytest.mark.parametrize(
    ("name", "expected_output"), [("new_method", "ggr: accuracy 0.9"), ("help_or_harm", "grey cube +1.00 +1.00")]
)
def test_example_prints_result(name, expected_output):
    output = subprocess.check_output([sys.executable, EXAMPLES_DIRECTORY / f"{name}.py"], text=True)
    assert re.search(expected_output, output)


@pytest.mark.parametrize("path", sorted(EXAMPLES_DIRECTORY.glob("*.py")), ids=lambda path: path.stem)
def test_example_fits_on_one_screen(path):
    assert len(path.read_text().splitlines()) < 60


def test_ggr_example_protects_supervised_loss(capsys):
    runpy.run_path(EXAMPLES_DIRECTORY / "ggr_in_your_loop.py")
    plain_loss, rectified_loss = map(float, re.findall(r"supervised loss ([\d.]+)", capsys.readouterr().out))
    assert rectified_loss < plain_loss / 2
