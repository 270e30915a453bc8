"""A last-block step from cached tokens against the same step from images, and a run's memory by the cache's size."""

import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
from torch import Tensor, nn

from benchmarks.synthetic import write_photo_dataset
from benchmarks.timing import measure_process, print_speedup
from osrbench.models.last_block import LastBlock, TokenEncoder
from osrbench.training.recipes.inputs import DEFAULT_BACKBONE

BATCH_SIZE = 64
SMALL_BACKBONE = "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def _run_step(network: nn.Module, inputs: Tensor) -> None:
    network.zero_grad()
    network(inputs).square().mean().backward()


def _compare_steps() -> None:
    backbone = timm.create_model(DEFAULT_BACKBONE, num_classes=0, img_size=224).requires_grad_(False)
    images = torch.randn(BATCH_SIZE, 3, 224, 224)
    tokens = TokenEncoder(backbone)(images).half().clone()
    backbone.blocks[-1].requires_grad_()
    backbone.norm.requires_grad_()
    steps = partial(_run_step, LastBlock(backbone), tokens), partial(_run_step, backbone, images)
    print_speedup(f"DINOv2-S, {BATCH_SIZE} views of 224 pixels", *steps, repeats=3)


def _compare_memory(images_per_class: int) -> None:
    with tempfile.TemporaryDirectory() as temp_path:
        run_osrbench = partial(measure_process, "-m", "osrbench", cwd=temp_path)
        write_photo_dataset(Path(temp_path), images_per_class)
        run_osrbench("make-splits", "folder", "--data", "photos", "--unknown", "s0", "--out", "split")
        command = (
            f"eval --method standard --split split --budget last-block --backbone {SMALL_BACKBONE} --set steps=200"
        )
        usages = [run_osrbench(*command.split()) for _ in range(2)]
        cache_bytes = sum(path.stat().st_size for path in Path(temp_path).rglob("*.npy"))
    print(
        f"  a cache of {cache_bytes / 1e9:.2f} GB: {usages[0].gigabytes:.2f} GB of memory for the run that fills it, "
        f"{usages[1].gigabytes:.2f} GB for the next",
        flush=True,
    )


def main() -> None:
    """Run the benchmark."""
    for images_per_class in (50, 500):
        _compare_memory(images_per_class)
    _compare_steps()
