"""Results that papers report for a protocol's setting. They are shown as reported, and never ranked."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from osrbench.report.table import Table
from osrbench.report.tables import METRIC_HEADINGS, join_mean_and_std
from osrbench.utils.csv_io import read_csv_records

DATA_DIRECTORY = Path(__file__).with_name("published")
TITLE = "As reported: not recomputed, not ranked, and under each source's own split, network and selection rule"


class Publication(NamedTuple):
    """A source of reported results, and how its setting differs from the protocol."""

    name: str
    url: str
    caveat: str


class ReportedResults(NamedTuple):
    """The reported results for one protocol, and the publications that they come from."""

    table: Table
    publications: list[Publication]


def get_reported_results(protocol: str) -> ReportedResults:
    """Return the reported results for `protocol`."""
    records = [record for record in _load_records("figures") if record["protocol"] == protocol]
    rows = [
        [
            record["method"],
            record["source"],
            METRIC_HEADINGS.get(record["metric"], record["metric"]),
            join_mean_and_std(record["percent"], record["sd"]),
        ]
        for record in records
    ]
    cited_names = {record["source"] for record in records}
    publications = [Publication(**record) for record in _load_records("sources") if record["name"] in cited_names]
    table = Table(TITLE, ["method", "source", "metric", "reported"], rows, text_column_count=3)
    return ReportedResults(table, publications)


@cache
def _load_records(file_stem: str) -> list[dict[str, str]]:
    return read_csv_records(DATA_DIRECTORY / f"{file_stem}.csv")
