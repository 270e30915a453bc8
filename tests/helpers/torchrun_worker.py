"""The program that the distributed tests start under torchrun. Each process saves its results as RANK.pt."""

from pathlib import Path

import numpy as np
import torch

from osrbench.data import SOURCES
from osrbench.methods import GGR
from osrbench.runtime import distributed
from osrbench.training.recipes.inputs import make_large_image_config
from tests.helpers.training import train_without_batch_norm

# The batch sizes are odd, so that two processes cannot divide them evenly.
DISTRIBUTED_CASES = {
    "ggr": ("ggr", {"batch_size": 5, "open_threshold": 0, "passes": "shared"}),
    "ggr-separate": ("ggr", {"batch_size": 3, "open_threshold": 0, "passes": "separate", "mode": "csr"}),
    "ggr-dac": ("ggr", {"base": "dac", "batch_size": 5}),
    "openmatch": ("openmatch", {"batch_size": 5}),
    "nscl": ("nscl", {"batch_size": 33}),
    "hierarchy-adversarial": ("hierarchy-adversarial", {"batch_size": 7}),
}


def load_image_batch(directory):
    sample_ids = [f"a/{index}.png" for index in range(5)]
    source = SOURCES["folder"](data=directory)
    store = make_large_image_config(8, 6).load_store(source, sample_ids, [], torch.device("cpu"))
    return store.load_images("weak", np.arange(5))


def rectify_local_gradients():
    """Neither process has a conflict, but the mean gradients (1, 1) and (-1, -0.5) do."""
    supervised, auxiliary = torch.tensor([[[2.0, 0], [1, -2]], [[0, 2], [-3, 1]]])[distributed.get_rank()]
    weight = torch.zeros(2, requires_grad=True)
    GGR([weight]).backward(weight @ supervised, weight @ auxiliary)
    return weight.grad


if __name__ == "__main__":
    with distributed.init_distributed(torch.device("cpu")):
        results = {name: train_without_batch_norm(*case) for name, case in DISTRIBUTED_CASES.items()}
        results["rectified_gradient"] = rectify_local_gradients()
        results["images"] = load_image_batch(Path("photos"))
        torch.save(results, f"{distributed.get_rank()}.pt")
