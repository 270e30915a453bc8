"""Untrained residual networks (He et al., 2016), from torchvision."""

from torch import nn
from torchvision import models

from osrbench.models.network import Network


def build_resnet_18(num_classes: int) -> Network:
    """Build a ResNet-18."""
    return _wrap_resnet(models.resnet18(), num_classes)


def build_resnet_50(num_classes: int) -> Network:
    """Build a ResNet-50 whose blocks are initialized to the identity, as in timm."""
    return _wrap_resnet(models.resnet50(zero_init_residual=True), num_classes)


def build_small_image_resnet_18(num_classes: int) -> Network:
    """Build a ResNet-18 for 32 x 32 images, whose stem does not downsample."""
    resnet = models.resnet18()
    resnet.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    resnet.maxpool = nn.Identity()
    nn.init.kaiming_normal_(resnet.conv1.weight, mode="fan_out")
    return _wrap_resnet(resnet, num_classes)


def _wrap_resnet(resnet: models.ResNet, num_classes: int) -> Network:
    num_features = resnet.fc.in_features
    resnet.fc = nn.Identity()
    network = Network(resnet, num_features, num_classes)
    network.classifier.reset_parameters()
    return network
