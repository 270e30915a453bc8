import re

from osrbench.splits import PROTOCOLS
from osrbench.sweep.jobs import read_jobs
from osrbench.utils.csv_io import read_csv_records
from tests.helpers.commands import run_cli
from tests.helpers.environment import REPOSITORY

DIRECTORY = REPOSITORY / "leaderboards"


def test_every_protocol_has_a_table():
    assert {path.stem for path in DIRECTORY.glob("*.csv")} == set(PROTOCOLS)


def test_every_cpu_job_has_a_ranked_row():
    for job in read_jobs(REPOSITORY / "sweeps/cpu.toml"):
        rows = [row for row in read_csv_records(DIRECTORY / f"{job.command.protocol}.csv") if row["name"] == job.name]
        assert rows, job
        assert all(row["rank"] and ("proxy" in row["caveat"]) == ("cifar" in job.source) for row in rows), job


def test_directory_is_small():
    assert sum(path.stat().st_size for path in DIRECTORY.rglob("*") if path.is_file()) < 25e6


def test_show_includes_reported_results_with_caveat():
    output = run_cli("leaderboard", "show", "ossl-cifar10-6-4-n5").stdout
    assert re.search(r"IOMatch\+GGR +GGR, via a summary +closed-set accuracy +91.87", output)
    assert "Secondary" in output
    assert "image of the table by a model" in output


def test_reported_results_are_not_ranked():
    assert "IOMatch+GGR" not in (DIRECTORY / "ossl-cifar10-6-4-n5.csv").read_text()
