"""Whole training steps, including data loading, with the papers' networks, against a plain baseline loop."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from typing_extensions import override

from benchmarks.baseline_training import iter_baseline_steps
from benchmarks.synthetic import write_photo_dataset
from benchmarks.timing import ProcessUsage
from osrbench.data import SOURCES
from osrbench.data.array_source import ArrayDataset, ArraySource
from osrbench.methods.spec import get_method_task
from osrbench.runtime.devices import get_device_name, select_device
from osrbench.runtime.seeding import deterministic_mode
from osrbench.splits import make_split
from osrbench.training.plan import TrainingPlan
from osrbench.utils.parallel import get_cpu_count


class StepCase(NamedTuple):
    """A method, the settings of each variant to time, and its batch size on a CPU. A GPU uses the paper's."""

    method: str
    variants: list[dict[str, str]]
    cpu_batch_size: int


STEP_CASES = {
    "GGR on IOMatch, WRN-28-2": StepCase("ggr", [{"passes": "shared"}, {"passes": "separate"}], 16),
    "NSCL, CIFAR ResNet-18": StepCase("nscl", [{}], 64),
    "hierarchy-adversarial, ResNet-50": StepCase("hierarchy-adversarial", [{}], 16),
}
WARMUP_AND_TIMED_STEPS = {"cpu": (2, 9), "cuda": (48, 144)}


@dataclass(frozen=True)
class NoiseSource(ArraySource):
    """Noise in CIFAR's shape, under the ids of the digits."""

    @override
    def load_dataset(self) -> ArrayDataset:
        class_names, subsets = SOURCES["digits"]().dataset
        noise = np.random.default_rng(0).integers(256, size=(len(subsets["train"].labels), 3, 32, 32), dtype=np.uint8)
        return ArrayDataset(class_names, {"train": subsets["train"]._replace(images=noise)})


def _measure_step(method: str, settings: dict, directory: Path, is_baseline: bool) -> ProcessUsage:
    """Return the time of one step, and the peak memory of the GPU or else of this process."""
    os.environ["OSRBENCH_CACHE"] = str(directory / "cache")
    multiprocessing.set_start_method("fork", force=True)
    device = select_device(None)
    task = get_method_task(method)
    if task.uses_hierarchy:
        split = make_split("folder", task.name, data=directory / "photos", taxonomy=directory / "taxonomy.csv")
        source = split.open()
    else:
        split, source = make_split("digits", task.name), NoiseSource()
    plan = TrainingPlan.create(
        method, task, "inat2021" if task.uses_hierarchy else "cifar10", "paper", {"steps": 100_000, **settings}
    )
    with torch.backends.cudnn.flags(enabled=True, benchmark=True) if is_baseline else deterministic_mode(device):
        if is_baseline:
            steps = iter_baseline_steps(plan, source, split, device, min(16, get_cpu_count()))
        else:
            trainer = plan.create_trainer(source, split, 0, device)
            dataset = trainer.datasets["labelled"]
            for indices in np.array_split(np.arange(len(dataset)), 16):  # Fills the cache of resized photos.
                dataset.store.load_images("weak", indices)
            steps = map(trainer.train_step, itertools.count(50_000))
        for step_count in WARMUP_AND_TIMED_STEPS[device.type]:
            start_time = time.perf_counter()
            for _ in range(step_count):
                next(steps)
            torch.get_device_module(device).synchronize()
            seconds = (time.perf_counter() - start_time) / step_count
    if device.type == "cuda":
        return ProcessUsage(seconds, torch.cuda.max_memory_allocated() / 1e9)
    return ProcessUsage(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9)


def _measure_in_new_process(method: str, settings: dict, directory: Path, *, is_baseline: bool) -> ProcessUsage:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_step, method, settings, directory, is_baseline).result()


def main() -> None:
    """Run the benchmark."""
    device = select_device(None)
    print(f"  on {get_device_name(device)}")
    with tempfile.TemporaryDirectory() as temp_path:
        directory = Path(temp_path)
        write_photo_dataset(directory, 100)
        for name, case in STEP_CASES.items():
            settings = {"batch_size": case.cpu_batch_size} if device.type == "cpu" else {}
            baseline = _measure_in_new_process(case.method, settings, directory, is_baseline=True)
            for variant in case.variants:
                usage = _measure_in_new_process(case.method, settings | variant, directory, is_baseline=False)
                label = " ".join([name, *map("=".join, variant.items())])
                print(
                    f"  {label:44} {1000 * usage.seconds:7.1f} ms {usage.gigabytes:5.2f} GB"
                    f"  baseline {1000 * baseline.seconds:7.1f} ms {baseline.gigabytes:5.2f} GB"
                    f"  {baseline.seconds / usage.seconds:4.2f}x",
                    flush=True,
                )
