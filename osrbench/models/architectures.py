"""Every network that a recipe can train, as data from which it can be built again."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from osrbench.models.last_block import LastBlock, TokenEncoder
from osrbench.models.network import Network
from osrbench.models.pretrained import get_backbone_info, load_backbone, load_frozen_backbone
from osrbench.models.resnet import build_resnet_18, build_resnet_50, build_small_image_resnet_18
from osrbench.models.small import build_small_cnn, build_small_mlp
from osrbench.models.wide_resnet import build_wrn_28_2

SCRATCH_BUILDERS: dict[str, Callable[[int], Network]] = {
    "small_cnn": build_small_cnn,
    "wrn_28_2": build_wrn_28_2,
    "cifar_resnet_18": build_small_image_resnet_18,
    "resnet_18": build_resnet_18,
    "resnet_50": build_resnet_50,
}
FROZEN_FEATURE_MLP = "perceptron_on_frozen_features"
LAST_BLOCK = "last_block"
WHOLE_BACKBONE = "whole_backbone"


@dataclass(frozen=True)
class NetworkSpec:
    """A network architecture.

    Attributes:
        name: A key of `SCRATCH_BUILDERS`, or what is trained on or of a backbone. Stored files use it, so it is fixed.
        backbone: The timm model's name, if there is one.
        image_size: The side of the backbone's input.
    """

    name: str
    backbone: str = ""
    image_size: int = 0

    def build(self, num_classes: int) -> Network:
        """Build the part that is trained, whose input is an image, a backbone's features or its tokens."""
        if self.name in SCRATCH_BUILDERS:
            return SCRATCH_BUILDERS[self.name](num_classes)
        num_features = get_backbone_info(self.backbone).num_features
        if self.name == FROZEN_FEATURE_MLP:
            return build_small_mlp(num_features, num_classes)
        if self.name == LAST_BLOCK:
            body = copy.deepcopy(LastBlock(load_frozen_backbone(self.backbone, self.image_size, torch.device("cpu"))))
            body.block.requires_grad_(True)
        else:
            body = load_backbone(self.backbone, self.image_size)
        network = Network(body.train(), num_features, num_classes, is_pretrained=True)
        nn.init.zeros_(network.classifier.weight)  # Random weights would distort the pretrained features.
        return network

    def build_frozen_part(self) -> nn.Module:
        """Build the part that maps an image to the input of the trained part."""
        if self.name not in (FROZEN_FEATURE_MLP, LAST_BLOCK):
            return nn.Identity()
        backbone: nn.Module = load_backbone(self.backbone, self.image_size)
        return TokenEncoder(backbone) if self.name == LAST_BLOCK else backbone
