"""Generic code must work for a task or a dataset that is added later."""

import ast

from osrbench.data import SOURCES
from osrbench.tasks import TASKS
from tests.helpers.environment import REPOSITORY

PACKAGE_DIRECTORY = REPOSITORY / "osrbench"
# These modules declare tasks, datasets, or something for one particular dataset.
DECLARATION_PATHS = (
    "tasks.py",
    "data/sources",
    "splits/builders",
    "splits/protocol_definitions.py",
    "training/recipes",
)
GENERIC_MODULES = [
    path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if not path.relative_to(PACKAGE_DIRECTORY).as_posix().startswith(DECLARATION_PATHS)
]


def find_modules_with_literal(values):
    return [
        f"{path.name}: {node.value}"
        for path in GENERIC_MODULES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in values
    ]


def test_generic_modules_name_no_task():
    # "osr" is also GGR's orthogonal subspace rectifier.
    assert find_modules_with_literal(TASKS) == ["rectifier.py: osr"] * 2


def test_generic_modules_name_no_dataset():
    assert find_modules_with_literal(SOURCES.get_names()) == []
