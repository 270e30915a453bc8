"""Commands that run a network: one run each, start-up included. ResNet-18's weights are downloaded once."""

import tempfile
from pathlib import Path

from benchmarks.timing import print_command_times, write_inputs

SWEEP = """
budget = "cpu"
[[grid]]
protocols = ["osr-digits-hops"]
rows = { Standard = { method = "standard" }, Adversarial = { method = "hierarchy-adversarial" } }
"""

COMMANDS = {
    "make-splits folder --data many/photos --taxonomy many/taxonomy.csv --out split": "1,200 photos",
    "eval --model timm:resnet18 --split split --out first": "the same, 27 rules and a report",
    "eval --model timm:resnet18 --split split --out again": "again, from the cache",
    "rescore first --rules knn:k=1,vim:dimensions=64 --out rescored": "that run, 2 rules",
    "flag first few/photos --out flags.csv": "120 photos",
    "flag many/photos few/photos --model timm:resnet18 --out gallery.csv": "the same, among 1,200 cached ones",
    "make-splits folder --data many/photos --validation --out validation": "1,200 photos",
    "tune --model timm:resnet18 --split validation --grid knn.k=1,3,9 --out rule": "from the cache, 3 settings",
    "make-splits digits --task osr --validation --out digits": "",
    "tune --method standard --split digits --grid learning_rate=0.03,0.1 --out rate": "2 trainings on digits",
    "eval --method nscl --out nscl": "digits",
    "residual nscl": "that run",
    "sweep sweep.toml --no-submit": "2 jobs of 3 seeds on digits",
}


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        Path(temp_path, "sweep.toml").write_text(SWEEP)
        write_inputs("write_network_inputs", temp_path)
        print_command_times(COMMANDS, temp_path, repeats=1)
