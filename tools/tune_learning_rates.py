"""Tune the learning rate of every `last-block` method on validation unknowns, with equal effort within a task.

Usage: python tools/tune_learning_rates.py CUB_DIR CIFAR_DIR OUTPUT_DIR

It writes every trial to the table from which the recipes take each method's best rate. GGR uses its base's rate.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osrbench.report.tables import format_percent
from osrbench.splits import get_protocol, make_split
from osrbench.training.recipes.learning_rates import TRIAL_COLUMNS, TRIALS_PATH
from osrbench.tuning import tune
from osrbench.utils.csv_io import write_csv

OSR_METHODS = ("standard", "hierarchy-supportive", "hierarchy-adversarial")
OSSL_METHODS = (
    *("supervised", "fixmatch", "openmatch", "iomatch", "dac", "softmatch"),
    *("mixmatch", "comatch", "simmatch", "mtc", "safe-student", "uagreg"),
)
NCD_METHODS = ("nscl", "spectral", "spectral-all")
GCD_METHODS = ("simgcd", "nscl")
LEARNING_RATES = {
    "osr": (0.001, 0.003, 0.01),
    "ossl": (0.003, 0.01, 0.03),
    "ncd": (0.001, 0.003, 0.01, 0.03),
    "gcd": (0.003, 0.01, 0.03, 0.1),
}
METHODS_BY_PROTOCOL = {
    "ossl-cifar100-50-50-n5": OSSL_METHODS,
    "ncd-cifar100-80": NCD_METHODS,
    "gcd-cifar100": GCD_METHODS,
    "osr-cub-hops": OSR_METHODS,
    "ossl-cub-hops-n5": OSSL_METHODS,
    "ncd-cub-hops": NCD_METHODS,
    "gcd-cub": GCD_METHODS,
}
IMAGE_KINDS = {"cub": "photos", "cifar100": "cifar"}


class Search(NamedTuple):
    """One method on the validation split of one protocol."""

    protocol: str
    method: str


def iter_searches() -> Iterator[Search]:
    """Yield every search."""
    for protocol, methods in METHODS_BY_PROTOCOL.items():
        for method in methods:
            yield Search(protocol, method)


def run_search(search: Search, data: str, output_directory: Path) -> list[list[object]]:
    """Train with each rate, and return the table's rows."""
    protocol = get_protocol(search.protocol)
    split = make_split(protocol.source, protocol.task, data=data, validation=True, **protocol.options)
    result = tune(
        {"learning_rate": LEARNING_RATES[protocol.task]},
        split=split,
        out=output_directory.joinpath(*search),
        method=search.method,
        options={"budget": "last-block", "data": data},
    )
    rates_and_values = sorted((trial.settings["learning_rate"], trial.value) for trial in result.trials)
    return [
        [protocol.task, IMAGE_KINDS[protocol.source], search.method, rate, format_percent(value)]
        for rate, value in rates_and_values
    ]


def main(cub_directory: str, cifar_directory: str, output_directory: str) -> None:
    """Run every search that is not finished, and write the table."""
    rows = []
    for search in iter_searches():
        data = cub_directory if get_protocol(search.protocol).source == "cub" else cifar_directory
        rows += run_search(search, data, Path(output_directory))
    with TRIALS_PATH.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, TRIAL_COLUMNS, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
