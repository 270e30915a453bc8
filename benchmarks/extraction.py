"""Feature extraction from photos, against a plain timm and DataLoader loop and against the forward pass alone."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.synthetic import write_photo_dataset
from benchmarks.timing import print_speedup
from osrbench.data.image_io import decode_image
from osrbench.inference import evaluate_model
from osrbench.splits import make_split
from osrbench.utils.parallel import get_cpu_count

MODELS = ("resnet50.a1_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k")
PLAIN_BATCH_SIZE = 64
FORWARD_BATCH_SIZE = 8  # Faster on a CPU than larger batches.
CAMERA_SIZE = (4000, 3000)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def _run_plain_loop(name: str, root: Path) -> Tensor:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(DEVICE)
    dataset = ImageFolder(root, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    loader = DataLoader(dataset, PLAIN_BATCH_SIZE, num_workers=get_cpu_count())
    return torch.cat([model(images.to(DEVICE)).cpu() for images, _ in loader])


@torch.inference_mode()
def _run_forward_passes(name: str, image_count: int) -> None:
    model = timm.create_model(name, pretrained=True, num_classes=0).eval().to(DEVICE)
    images = torch.randn(FORWARD_BATCH_SIZE, 3, 224, 224, device=DEVICE)
    for _ in range(image_count // FORWARD_BATCH_SIZE):
        model(images).cpu()


def _compare_extraction(directory: Path) -> None:
    write_photo_dataset(directory, 50)
    split = make_split("folder", data=directory / "photos", unknown="s0")
    os.environ["OSRBENCH_CACHE"] = str(directory / "cache")

    def run_osrbench(name: str) -> None:
        shutil.rmtree(directory / "cache", ignore_errors=True)
        evaluate_model(f"timm:{name}", split=split, rules="knn", bootstrap=0)

    image_count = len(split.samples)
    for name in MODELS:
        label = name.partition(".")[0]
        print_result = partial(print_speedup, repeats=1, warmup_runs=0, image_count=image_count)
        run = partial(run_osrbench, name)
        print_result(f"{label}: plain loop", run, partial(_run_plain_loop, name, directory / "photos"))
        print_result(f"{label}: forward pass alone", run, partial(_run_forward_passes, name, image_count))


def _compare_decoding(directory: Path) -> None:
    """A 12-megapixel JPEG of about 4 MB, reduced to 256 pixels."""
    photo = np.asarray(Image.open(next(directory.glob("photos/*/*.jpg"))).resize(CAMERA_SIZE, Image.Resampling.BICUBIC))
    sensor_noise = np.random.default_rng(0).normal(scale=5, size=(*photo.shape[:2], 1))
    path = directory / "camera.jpg"
    Image.fromarray((photo + sensor_noise).clip(0, 255).astype(np.uint8)).save(path, quality=92)

    def load_photo(min_size: int | None) -> None:
        decode_image(path, min_size).resize((341, 256), Image.Resampling.BICUBIC)

    name = f"12-megapixel JPEG ({path.stat().st_size / 1e6:.1f} MB): full decoding"
    print_speedup(name, partial(load_photo, 256), partial(load_photo, None), repeats=15, image_count=1)


def main() -> None:
    """Run the benchmark."""
    with tempfile.TemporaryDirectory() as temp_path:
        _compare_extraction(Path(temp_path))
        _compare_decoding(Path(temp_path))
