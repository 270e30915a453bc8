"""Two views of CIFAR-sized images on one core and on any GPU, against Pillow on one image at a time."""

from functools import partial
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.baseline_training import BASELINE_VIEWS
from benchmarks.timing import print_speedup
from osrbench.runtime.devices import select_device
from osrbench.training.data.images import InMemoryImageStore
from osrbench.training.recipes.base import RECIPES


def _augment_with_pillow(images: np.ndarray, task: str) -> list[Tensor]:
    return [torch.stack([view(Image.fromarray(image)) for image in images]) for view in BASELINE_VIEWS[task].values()]


def _augment_batch(store: InMemoryImageStore, image_count: int, task: str) -> None:
    rng = np.random.default_rng()
    for view in BASELINE_VIEWS[task]:
        random_values = rng.random((image_count, store.get_random_value_count(view)))
        store.get_view(view, np.arange(image_count), random_values)[-1].cpu()  # The copy waits for the device.


def main() -> None:
    """Run the benchmark."""
    torch.set_num_threads(1)
    devices = dict.fromkeys([torch.device("cpu"), select_device(None)])
    for task, description in (("ossl", "weak and strong"), ("ncd", "contrastive")):
        for image_count, device in product((448, 4_480), devices):
            images = np.random.default_rng(0).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
            batch = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().to(device)
            store = InMemoryImageStore(RECIPES[f"{task}/cifar10/paper"].inputs, batch)
            print_speedup(
                f"{description}, {image_count:,} images, {device}",
                partial(_augment_batch, store, image_count, task),
                partial(_augment_with_pillow, images, task),
                repeats=3,
                image_count=image_count,
            )
