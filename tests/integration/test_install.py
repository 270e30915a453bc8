"""The README's first commands, from each kind of installation, outside the checkout and without a network."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.commands import extract_code_blocks, run_shell
from tests.helpers.environment import REPOSITORY

OFFLINE_SITECUSTOMIZE = """
import sys

def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"{event}: {arguments}")

sys.addaudithook(block_network)
"""


def build_distribution(target):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", Path("dist").resolve()]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    return next(Path("dist").iterdir())


def create_git_url():
    shutil.copytree(REPOSITORY, "source", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    identity = "-c user.name=Test -c user.email=test@example.org"
    run_shell(f"cd source && git init -q && git add . && git {identity} commit -qm all")
    return f"git+{Path('source').resolve().as_uri()}"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_package_runs_readme_commands(kind, monkeypatch):
    package = create_git_url() if kind == "git" else build_distribution(kind)
    target = Path("installed").resolve()
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, package], check=True)
    (target / "sitecustomize.py").write_text(OFFLINE_SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(target))  # Its dependencies come from this environment.
    assert run_shell("python -c 'import osrbench; print(osrbench.__file__)'").startswith(str(target))
    assert (target / "osrbench/py.typed").exists()
    assert not [*target.rglob("submissions"), *target.rglob("seed-*.parquet")]

    output = run_shell(f"export PATH={target}/bin:$PATH\n{extract_code_blocks(REPOSITORY / 'README.md', 'sh')[1]}")
    assert "745 known" in output
    assert "closed-set accuracy" in output
    assert "GGR" in output
    run_shell("mkdir empty && osrbench leaderboard build --leaderboards empty")  # It needs the site's templates.
