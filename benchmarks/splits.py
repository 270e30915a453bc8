"""Building and auditing large splits: the median of three whole commands, and the peak memory."""

import tempfile
from pathlib import Path

from benchmarks.timing import get_median_usage, measure_process, print_command_times, write_inputs

MAKE_METADATA = Path(__file__).parents[2] / "shared" / "data" / "inat2021" / "make_metadata.py"
JSON_LOAD = "import json, os; content = json.load(open('inat/train.json')); os._exit(0)"  # Exits without freeing it.


COMMANDS = {
    "make-splits inat2021 --taxon kingdom0 --metadata categories.csv --out tree-{n}": "100,000 species",
    "make-splits folder --data small --out small-{n}": "1,000 images",
    "make-splits folder --data large --taxonomy taxonomy.csv --group-by site --out large-{n}": "100,000 images",
    "make-splits hub --data large.parquet --out hub-{n}": "the same",
    "audit large-{n}": "the same",
}


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        write_inputs("write_split_inputs", temp_path)
        print_command_times(COMMANDS, temp_path)
        if not MAKE_METADATA.exists():
            print(f"  iNat2021 at full size is left out: it needs {MAKE_METADATA}")
            return
        measure_process(MAKE_METADATA, "inat", cwd=temp_path)
        command = "-m osrbench make-splits inat2021 --taxon birds --metadata inat --out birds-{n}"
        usages = []
        peer_usages = []
        for index in range(5):
            usages.append(measure_process(*command.format(n=index).split(), cwd=temp_path))
            peer_usages.append(measure_process("-c", JSON_LOAD, cwd=temp_path))
        usage, peer = get_median_usage(usages), get_median_usage(peer_usages)
        print(
            f"  birds from 1.1 GB of annotations, five alternating runs: {usage.seconds:.2f} s, "
            f"{usage.gigabytes:.2f} GB; "
            f"json.load alone: {peer.seconds:.2f} s, {peer.gigabytes:.2f} GB; {peer.seconds / usage.seconds:.1f}x"
        )
