import re

import pytest

from tests.helpers.commands import extract_code_blocks
from tests.helpers.environment import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md")), REPOSITORY / "CONTRIBUTING.md"]
EXAMPLES = [(page, code) for page in PAGES for code in extract_code_blocks(page, "python")]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page.stem for page, _ in EXAMPLES])
def test_python_example_prints_its_stated_output(page, code, capsys):
    exec(compile(code, page, "exec"), {})
    output_lines = capsys.readouterr().out.splitlines()
    for expected_line in re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE):
        assert expected_line in output_lines


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
