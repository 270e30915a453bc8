"""Commands at ten times the usual size: one run each, start-up included."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import print_command_times, write_inputs

COMMANDS = {
    "eval --outputs million.npz --out million": "1,000,000 x 1,000 logits (4 GB), 3 rules",
    "compare million million --rules msp,energy": "1,000,000 samples",
    "report million": "the same, 3 rules",
    "leaderboard build": "1,000 more submissions of 3 seeds in one table",
    "leaderboard verify": "the same",
    "leaderboard show": "the same",
    "table ossl-cifar10-6-4-n5": "the same",
}


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        shutil.copytree(Path(__file__).parents[1] / "leaderboards", Path(temp_path, "leaderboards"))
        write_inputs("write_large_inputs", temp_path)
        print_command_times(COMMANDS, temp_path, repeats=1)
