"""Run the named benchmarks, or all of them."""

import pkgutil
import platform
import subprocess
import sys

import benchmarks
from osrbench.utils.parallel import get_cpu_count

HELPER_MODULES = ("__main__", "baseline_training", "peers", "synthetic", "timing")


def run_benchmarks(names: list[str]) -> None:
    """Run each benchmark in a process of its own, because a child's peak memory starts at its parent's."""
    print(f"{platform.machine()}, {get_cpu_count()} cores, Python {platform.python_version()}", flush=True)
    for name in names:
        program = f"import benchmarks.{name} as module; print(); print(module.__doc__); module.main()"
        subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    all_names = [
        module.name for module in pkgutil.iter_modules(benchmarks.__path__) if module.name not in HELPER_MODULES
    ]
    run_benchmarks(sys.argv[1:] or all_names)
