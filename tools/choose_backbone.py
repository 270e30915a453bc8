"""Print the accuracy and speed of candidate backbones for the cpu budget: python tools/choose_backbone.py CIFAR_DIR.

A linear probe is fitted on 1,000 CIFAR-100 training images and scored on 1,000 others. No test image is read. The
speeds are valid for an empty cache only.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

from osrbench.data.sources.cifar import Cifar100
from osrbench.models.architectures import FROZEN_FEATURE_MLP
from osrbench.models.linear_probe import fit_linear_probe
from osrbench.training.data.dataset import EVAL_VIEW
from osrbench.training.recipes.inputs import CIFAR, BackboneOption

IMAGE_SIZES_BY_BACKBONE = {
    "resnet18.a1_in1k": (64, 96),
    "resnet18.tv_in1k": (96,),
    "mobilenetv3_small_100.lamb_in1k": (96, 128),
    "mobilenetv3_large_100.ra_in1k": (96, 128),
}
FIT_COUNT = 1000


def main(cifar_directory: str) -> None:
    """Print one line for each backbone and image size."""
    source = Cifar100(Path(cifar_directory))
    device = torch.device("cpu")
    rows = np.arange(2 * FIT_COUNT)
    sample_ids = [f"train/{row}" for row in rows]
    labels = source.dataset.subsets["train"].labels[rows]
    for backbone, image_sizes in IMAGE_SIZES_BY_BACKBONE.items():
        for image_size in image_sizes:
            _, inputs = BackboneOption(FROZEN_FEATURE_MLP, CIFAR).configure(backbone, image_size)
            inputs.load_store(source, [f"train/{len(rows)}"], [], device)  # Loads the weights.
            start_time = time.perf_counter()
            store = inputs.load_store(source, sample_ids, [], device)
            images_per_second = len(rows) / (time.perf_counter() - start_time)
            features = store.get_view(EVAL_VIEW, rows, np.empty((len(rows), 0))).numpy()
            head = fit_linear_probe(features[:FIT_COUNT], labels[:FIT_COUNT], 100, device)
            accuracy = (head(features[FIT_COUNT:]).argmax(axis=1) == labels[FIT_COUNT:]).mean()
            print(f"{backbone:32} {image_size:4} pixels {images_per_second:6.0f} images/s {accuracy:6.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
