"""Whole commands, start-up included: the median of three runs, and the peak memory."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import print_command_times, write_inputs

COMMANDS = {
    "--help": "",
    "make-splits inat2021 --taxon birds --out birds-{n}": "",
    "make-splits digits --out digits-{n}": "",
    "eval --outputs small.csv": "10,000 scores",
    "eval --outputs large.csv": "1,000,000 scores",
    "eval --outputs birds.npz --protocol osr-inat2021-birds --out birds-run-{n}": "100,000 x 745 logits, 3 rules",
    "eval --outputs birds.parquet --protocol osr-inat2021-birds": "the same",
    "eval --outputs test.npz --fit-outputs fit.npz": "50,000 + 10,000 x 512 features, 28 rules",
    "compare birds-run-0 birds-run-1": "100,000 samples, by hop",
    "report birds-run-{n}": "the same, 3 rules",
    "eval --method ggr --out ggr-{n}": "",
    "rescore ggr-{n} --rules all --out rescored-{n}": "digits, 28 rules",
    "table birds-run-0 birds-run-1 rescored-0 osr-cifar100-hops": "3 runs and a leaderboard",
    "submit ggr-{n} --name ggr-{n}": "",
    "submit birds-run-{n} --name birds-{n}": "",
    "template ossl-digits-6-4-n5 --out template-{n}": "",
    "leaderboard build": "the committed submissions",
    "leaderboard verify": "the same",
    "leaderboard show": "the same",
    "leaderboard compare osr-cifar100-hops Standard Hierarchy-adversarial": "3 seeds of 10,000 samples",
    "list methods": "",
}


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        shutil.copytree(Path(__file__).parents[1] / "leaderboards", Path(temp_path, "leaderboards"))
        write_inputs("write_outputs_files", temp_path)
        print_command_times(COMMANDS, temp_path)
