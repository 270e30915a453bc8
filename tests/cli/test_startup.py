import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [
        ("--help", {"torch", "pandas", "numpy"}),
        ("eval --help", {"torch", "pandas", "numpy"}),
        ("make-splits inat2021 --taxon birds", {"torch", "sklearn", "scipy", "datasets"}),
        ("leaderboard show", {"torch", "sklearn", "scipy", "datasets"}),
    ],
)
def test_light_command_imports_no_heavy_library(command, forbidden_modules):
    arguments = [sys.executable, "-X", "importtime", "-m", "osrbench", *command.split()]
    import_log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & forbidden_modules
