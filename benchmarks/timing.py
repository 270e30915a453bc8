"""Timing functions and processes."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]


class ProcessUsage(NamedTuple):
    """A process's wall time and, on Linux, its peak memory."""

    seconds: float
    gigabytes: float


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def print_speedup(
    name: str,
    function: Callable[[], object],
    peer_function: Callable[[], object],
    repeats: int = 5,
    *,
    warmup_runs: int = 1,
    image_count: int = 0,
) -> None:
    """Print the median times of alternating calls, their ratio and, given `image_count`, the throughputs."""
    pairs = [(measure_seconds(function), measure_seconds(peer_function)) for _ in range(warmup_runs + repeats)]
    seconds, peer_seconds = map(median, zip(*pairs[warmup_runs:], strict=True))
    line = f"  {name:50} {1000 * seconds:9.2f} ms  peer {1000 * peer_seconds:9.2f} ms  {peer_seconds / seconds:5.1f}x"
    if image_count:
        line += f"  {image_count / seconds:,.0f} against {image_count / peer_seconds:,.0f} images/s"
    print(line, flush=True)


def measure_process(*arguments: object, cwd: str) -> ProcessUsage:
    """Run Python with `arguments`, and with `cwd` as its cache."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"OSRBENCH_CACHE": cwd, "PYTHONPATH": str(REPOSITORY_ROOT)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return ProcessUsage(time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9)


def write_inputs(function_name: str, directory: str) -> None:
    """Call a function of `benchmarks.synthetic` in another process, so that this one's peak memory stays low."""
    measure_process("-c", f"from benchmarks import synthetic; synthetic.{function_name}()", cwd=directory)


def get_median_usage(usages: Iterable[ProcessUsage]) -> ProcessUsage:
    """Return the median of each field."""
    return ProcessUsage(*map(median, zip(*usages, strict=True)))


def print_command_times(descriptions: Mapping[str, str], directory: str, repeats: int = 3) -> None:
    """Print each osrbench command's median time and memory. In a command, {n} is the index of the repeat."""
    for command, description in descriptions.items():
        usage = get_median_usage(
            measure_process("-m", "osrbench", *command.format(n=index).split(), cwd=directory)
            for index in range(repeats)
        )
        label = command.partition(" --out ")[0].replace("-{n}", "")
        print(f"  {label:72} {usage.seconds:6.2f} s {usage.gigabytes:5.2f} GB  {description}", flush=True)
