import sys
from pathlib import Path

import numpy as np
import pytest

from osrbench.report.latex import escape_latex
from osrbench.report.table import Table
from tests.helpers.latex import find_latex_problems


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\N{GREEK SMALL LETTER ALPHA}-div", r"$\alpha$-div"),
        ("λΛ", r"$\lambda$$\Lambda$"),
        ("Müller", r"M\"{u}ller"),
        ("鳥", "{[}U+9CE5]"),
        ("a_b\n50%", r"a\_b 50\%"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


def test_any_character_compiles():
    code_points = [*range(0x500), *np.random.default_rng(0).integers(sys.maxunicode, size=200)]
    rows = [[chr(code_point) + "x", "1.0"] for code_point in code_points]
    Path("table.tex").write_text("".join(Table(row[0], ["name", "value"], [row]).to_latex() for row in rows), "ascii")
    assert [line for line in find_latex_problems("table") if line.startswith("!")] == []


def test_wide_table_is_split_to_fit_a_page():
    table = Table(
        "Wide", ["rule", *map(str, range(7))], [["relative-mahalanobis++", *["81.40 ± 0.30 [78.1, 84.0]"] * 7]]
    )
    Path("table.tex").write_text(table.to_latex_float())
    assert find_latex_problems("table") == []
    assert table.to_latex_float().count("81.40") == 7


def test_table_is_scaled_to_a_column_with_graphicx():
    Path("table.tex").write_text(Table("Wide", list("abcdefghi"), [["81.40 ± 0.30"] * 9]).to_latex())
    assert find_latex_problems("table") != []
    assert find_latex_problems("table", "booktabs,graphicx") == []
