"""A small model that stands for a user's own."""

import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

from osrbench.inference import evaluate_model
from osrbench.splits import make_split


class CountingFlatten(nn.Flatten):
    """Counts the images that any instance has seen. Evaluation runs a copy of the model."""

    image_count = 0

    def forward(self, images):
        CountingFlatten.image_count += len(images)
        return super().forward(images)


def make_mlp(*output_layers, in_features=64, num_classes=6):
    torch.manual_seed(0)
    hidden_layers = nn.Linear(in_features, 24), nn.ReLU(), nn.Dropout()
    return nn.Sequential(CountingFlatten(), *hidden_layers, nn.Linear(24, num_classes), *output_layers)


def evaluate_small_model(model, split=None, transform=to_tensor, rules="energy,react", **options):
    split = split or make_split("digits", "osr")
    return evaluate_model(model, split=split, transform=transform, rules=rules, bootstrap=0, **options)


def count_trainable_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
