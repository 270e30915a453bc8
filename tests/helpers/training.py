"""Small trainers, batches and runs."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from torch import nn

from osrbench.data import SOURCES
from osrbench.methods import METHODS, Batch, MethodContext
from osrbench.methods.base import DeviceCounters, StreamBatch
from osrbench.methods.spec import get_method_task
from osrbench.models import Network
from osrbench.models.small import build_small_cnn
from osrbench.splits import make_split
from osrbench.tasks import OSSL
from osrbench.training import train
from osrbench.training.plan import TrainingPlan
from tests.helpers.files import write_class_directories

METHOD_NAMES = METHODS.get_names()
TRAINED_METHOD_NAMES = [name for name in METHOD_NAMES if name not in ("k-means", "probe", "semi-supervised-k-means")]
# Every method, and the settings that add a phase to one.
PHASE_CASES = [
    *((name, {}) for name in TRAINED_METHOD_NAMES),
    ("iomatch", {"ramp_start": 5, "ramp_steps": 4, "closed_threshold": 0, "align": True, "graph_weight": 1}),
    ("ggr", {"base": "openmatch", "start_epoch": 100, "mode": "csr"}),
    ("ggr", {"base": "dac", "passes": "shared", "mode": "osr", "basis": "released"}),
]


TEST_VIT = "timm:test_vit.r160_in1k"
TEST_RESNET = "timm:test_resnet.r160_in1k"


class PassThroughNetwork(nn.Module):
    """Returns its input, which has three columns, as both features and logits."""

    num_features = 3

    def __init__(self):
        super().__init__()
        self.body, self.classifier = nn.Identity(), nn.Identity()

    def forward(self, outputs):
        return outputs, outputs


def make_photo_split(task):
    write_class_directories("photos", "abcde", 5)
    Path("taxonomy.csv").write_text("family,genus,species\nF,G,a\nF,G,b\nF,H,c\nE,I,d\nE,I,e\n")
    options = {"labels_per_class": 2} if task is OSSL else {}
    return make_split("folder", task.name, data="photos", taxonomy="taxonomy.csv", unknown="b,e", **options)


def make_plan(method, source="digits", budget=None, **settings):
    return TrainingPlan.create(method, get_method_task(method), source, budget, settings)


def create_digits_trainer(plan, device="cpu"):
    split = make_split("digits", plan.method.method_class.task)
    return plan.create_trainer(SOURCES["digits"](), split, 0, torch.device(device))


def make_trainer(method="supervised", device="cpu", **settings):
    return create_digits_trainer(make_plan(method, **settings), device)


def make_trainer_without_batch_norm(method, settings):
    """Create a trainer of four steps, whose result does not depend on how a batch is divided."""

    def build_network(num_classes):
        return Network(nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.Tanh(), nn.Flatten()), 64, num_classes)

    plan = make_plan(method, steps=4, **settings)
    network = SimpleNamespace(build=build_network)
    recipe = replace(plan.recipe, network=network)
    return create_digits_trainer(replace(plan, recipe=recipe))


def train_without_batch_norm(method, settings):
    """Return the state after four steps."""
    trainer = make_trainer_without_batch_norm(method, settings)
    trainer.fit()
    return trainer.state_dict()


def train_briefly(method="supervised", settings=None, **options):
    if method in TRAINED_METHOD_NAMES:
        settings = {"steps": 12, **(settings or {})}
    return train(method, settings=settings, progress=False, **options)


def read_run_outputs(run, seed=0):
    return pd.read_parquet(Path(run, f"seed-{seed}", "outputs.parquet"))


def read_run_matrix(run, column="logits", subset="test", seed=0):
    outputs = read_run_outputs(run, seed)
    return np.stack(outputs[column][outputs["subset"] == subset])


def make_context(subset_sizes=None, batch_sizes=None):
    """Create the context of a method on a small network with three classes."""
    return MethodContext(build_small_cnn(3), 3, subset_sizes or {}, batch_sizes or {})


def make_batch(epoch=0, step=0, labels=None, indices=None, **views_by_stream):
    """Build a batch. The views may be outputs, for a network that returns its input."""
    streams = {name: StreamBatch(tuple(views), indices, labels) for name, views in views_by_stream.items()}
    return Batch(streams, step, epoch, DeviceCounters(torch.tensor(step), torch.tensor(epoch)))


def name_losses(losses):
    """Name a method's two losses as the golden files do."""
    return {"ggr_sup": losses.supervised, "ggr_aux": losses.auxiliary, "total": losses.supervised + losses.auxiliary}
