"""The networks and inputs that the tasks' recipes share. One cache of features or tokens serves every task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from osrbench.augment.crops import Crop, RandomResizedCrop, Resize
from osrbench.augment.transforms import CUTOUT_GRAY, Augmentation, Cutout, RandAugment, RandomCropFlip
from osrbench.models.architectures import FROZEN_FEATURE_MLP, LAST_BLOCK, NetworkSpec
from osrbench.models.last_block import check_supports_last_block
from osrbench.models.pretrained import create_skeleton, get_backbone_info
from osrbench.training.data.cached_views import EVAL_COPY, ViewCopy
from osrbench.training.data.dataset import EVAL_VIEW, InputConfig
from osrbench.training.data.frozen_features import FrozenFeatureConfig
from osrbench.training.data.images import ImageInputConfig
from osrbench.training.data.tokens import TokenConfig

FROZEN_BACKBONE = "mobilenetv3_large_100.ra_in1k"
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"

SMALL_CNN = NetworkSpec("small_cnn")
WRN_28_2 = NetworkSpec("wrn_28_2")
CIFAR_RESNET_18 = NetworkSpec("cifar_resnet_18")
RESNET_18 = NetworkSpec("resnet_18")
RESNET_50 = NetworkSpec("resnet_50")

RANDOM_FLIP = RandomCropFlip(padding=0, flip=True)
STRONG_AUGMENTATIONS = (RandAugment(3), Cutout(CUTOUT_GRAY))
_MILD_AUGMENTATIONS = (RandAugment(2), Cutout(CUTOUT_GRAY))  # For the few cached copies of a pretrained backbone.

_CIFAR_WEAK = (RandomCropFlip(padding=4, flip=True),)
CIFAR_IMAGES = ImageInputConfig(32, {"weak": _CIFAR_WEAK, "strong": (*_CIFAR_WEAK, *STRONG_AUGMENTATIONS)})

# Digits are doubled in size, so that they stay legible after a one-pixel shift or a rotation.
_DIGITS_WEAK = (RandomCropFlip(padding=1, flip=False),)
_DIGITS_STRONG = (*_DIGITS_WEAK, RandAugment(2), Cutout((0,)))
DIGITS_IMAGES = ImageInputConfig(
    size=16,
    views={"weak": _DIGITS_WEAK, "strong": _DIGITS_STRONG, "first": _DIGITS_WEAK, "second": _DIGITS_STRONG},
    mean=(0.3,),
    std=(0.3,),
)

CACHED_COPIES = {
    "weak": [EVAL_COPY, ViewCopy("weak", 0)],
    "strong": [ViewCopy("strong", 0), ViewCopy("strong", 1)],
    "first": [EVAL_COPY, ViewCopy("strong", 0)],  # The two contrastive views never draw the same copy.
    "second": [ViewCopy("weak", 0), ViewCopy("strong", 1)],
}
# Tokens are a hundred times as large as features, so a dataset of many small images has one strong copy.
_FEW_CACHED_COPIES = {
    "weak": CACHED_COPIES["weak"],
    "strong": [ViewCopy("strong", 0)],
    "first": CACHED_COPIES["weak"],
    "second": [ViewCopy("strong", 0)],
}


def make_large_image_config(resize_size: int, crop_size: int) -> ImageInputConfig:
    """Create the weak and strong views of large images."""
    views = {
        EVAL_VIEW: (Crop(crop_size, center=True),),
        "weak": (Crop(crop_size), RANDOM_FLIP),
        "strong": (RandomResizedCrop(crop_size, min_area=0.08), RANDOM_FLIP, *STRONG_AUGMENTATIONS),
    }
    return ImageInputConfig(resize_size, views, eval_resize="center")


def _make_photo_backbone_images(size: int) -> ImageInputConfig:
    views = {
        EVAL_VIEW: (Crop(size, center=True),),
        "weak": (Crop(size), RANDOM_FLIP),
        "strong": (RandomResizedCrop(size, min_area=0.3), RANDOM_FLIP, *_MILD_AUGMENTATIONS),
    }
    return ImageInputConfig(size * 8 // 7, views, eval_resize="center", train_resize="center", interpolation="bicubic")


def _make_enlarged_images(
    source_size: int, weak: Sequence[Augmentation], strong: Sequence[Augmentation], size: int
) -> ImageInputConfig:
    views = {EVAL_VIEW: (), "weak": weak, "strong": strong}
    return ImageInputConfig(source_size, {name: (*view, Resize(size)) for name, view in views.items()})


class ImageKind(NamedTuple):
    """How one kind of image is fed to a pretrained backbone.

    Attributes:
        name: Its name in the table of tuned learning rates.
        make_images: Gives the views for a backbone that is trained, at an input size.
        make_frozen_images: Gives those for a frozen one. They are resized to its input size afterwards.
        size: The default input size.
        frozen_size: The input size of `FROZEN_BACKBONE`.
        token_copies: The cached copies from which each of a method's views draws.
    """

    name: str
    make_images: Callable[[int], ImageInputConfig]
    make_frozen_images: Callable[[int], ImageInputConfig]
    size: int
    frozen_size: int
    token_copies: Mapping[str, Sequence[ViewCopy]]


PHOTOS = ImageKind(
    name="photos",
    make_images=_make_photo_backbone_images,
    make_frozen_images=lambda size: make_large_image_config(size * 23 // 20, size),
    size=224,
    frozen_size=160,
    token_copies=CACHED_COPIES,
)
CIFAR = ImageKind(
    name="cifar",
    make_images=partial(_make_enlarged_images, 32, _CIFAR_WEAK, (*_CIFAR_WEAK, *_MILD_AUGMENTATIONS)),
    make_frozen_images=lambda _: CIFAR_IMAGES,
    size=128,
    frozen_size=96,
    token_copies=_FEW_CACHED_COPIES,
)
DIGITS = ImageKind(
    name="digits",
    make_images=partial(_make_enlarged_images, 16, _DIGITS_WEAK, _DIGITS_STRONG),
    make_frozen_images=lambda _: DIGITS_IMAGES,
    size=64,
    frozen_size=64,
    token_copies=CACHED_COPIES,
)


@dataclass(frozen=True)
class BackboneOption:
    """How a recipe uses a pretrained backbone.

    Attributes:
        network_name: What is trained: `FROZEN_FEATURE_MLP`, `LAST_BLOCK` or `WHOLE_BACKBONE`.
        kind: The kind of image.
        default_backbone: The timm model that is used unless another is named.
    """

    network_name: str
    kind: ImageKind
    default_backbone: str = DEFAULT_BACKBONE

    def configure(self, backbone: str | None = None, image_size: int | None = None) -> tuple[NetworkSpec, InputConfig]:
        """Return the network and its inputs, in the backbone's own normalization.

        Raises:
            ConfigError: If there is no such backbone, or it does not support the size or the budget.
        """
        info = get_backbone_info(backbone or self.default_backbone)
        is_frozen = self.network_name == FROZEN_FEATURE_MLP
        has_frozen_default = is_frozen and info.name == FROZEN_BACKBONE
        size = info.select_image_size(image_size, self.kind.frozen_size if has_frozen_default else self.kind.size)
        make_images = self.kind.make_frozen_images if is_frozen else self.kind.make_images
        images = replace(make_images(size), mean=info.mean, std=info.std)
        network = NetworkSpec(self.network_name, info.name, size)
        if is_frozen:
            return network, FrozenFeatureConfig(info.name, size, images, CACHED_COPIES)
        if self.network_name == LAST_BLOCK:
            check_supports_last_block(create_skeleton(info.name), info.name)
            return network, TokenConfig(info.name, size, images, self.kind.token_copies)
        views = {**images.views, "first": images.views["weak"], "second": images.views["strong"]}
        return network, replace(images, views=views)
