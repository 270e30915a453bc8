"""Photos of 500 pixels as squares of 224: from the cache, against decoding the originals with as many workers."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.synthetic import write_photo_dataset
from benchmarks.timing import print_speedup
from osrbench.data import SOURCES
from osrbench.training.data.prefetcher import ImagePrefetcher, ResizeSpec
from osrbench.utils.parallel import get_cpu_count

IMAGE_SIZE = 224
BATCH_SIZE = 300


def _decode_original(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


def _compare_loaders(root: Path, worker_count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(worker_count)
    paths = sorted(root.glob("*/*.jpg"))
    sample_ids = [path.relative_to(root).as_posix() for path in paths]
    prefetcher = ImagePrefetcher(SOURCES["folder"](data=root), sample_ids, IMAGE_SIZE)
    order = np.random.default_rng(0).permutation(len(paths))
    batches = [tuple(batch.tolist()) for batch in order.reshape(-1, BATCH_SIZE)]

    def load_cached_copies() -> None:
        for batch in batches:
            prefetcher.load_batch(batch, ResizeSpec("squash", use_cache=True))

    def decode_originals() -> None:
        with ThreadPoolExecutor(worker_count) as executor:
            for batch in batches:
                np.stack(list(executor.map(_decode_original, [paths[index] for index in batch])))

    name = f"{len(paths):,} photos, workers: {worker_count}"
    print_speedup(name, load_cached_copies, decode_originals, repeats=3, image_count=len(paths))


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        os.environ["OSRBENCH_CACHE"] = temp_path
        write_photo_dataset(Path(temp_path), 200)
        cpu_count = get_cpu_count()
        for worker_count in sorted({1, min(4, cpu_count), cpu_count}):
            _compare_loaders(Path(temp_path, "photos"), worker_count)
