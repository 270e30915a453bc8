"""Pretrained backbones from timm."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from osrbench.errors import ConfigError, format_cause

TIMM_PREFIX = "timm:"
MIN_IMAGE_SIZE = 8
MAX_IMAGE_SIZE = 2048


class BackboneInfo(NamedTuple):
    """What a timm model expects and returns.

    Attributes:
        name: Its name, with the tag of its weights.
        mean: The mean of its normalization, by channel.
        std: The standard deviation.
        patch_size: What its input size must be a multiple of.
        num_features: The dimension of its pooled features.
    """

    name: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_size: int
    num_features: int

    def select_image_size(self, requested_size: int | None, default_size: int) -> int:
        """Return `requested_size` after checking it, or else the largest valid size up to `default_size`."""
        if requested_size is None:
            return default_size // self.patch_size * self.patch_size
        check_image_size(requested_size, self.patch_size, self.name)
        return requested_size


def check_image_size(size: int, patch_size: int, name: str) -> None:
    """Check that a model with this patch size sees the whole of an image of `size` pixels."""
    if not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
        raise ConfigError(f"`image_size` must be in [{MIN_IMAGE_SIZE}, {MAX_IMAGE_SIZE}], got `image_size={size}`.")
    if size % patch_size:
        raise ConfigError(
            f"{name} has patches of {patch_size} pixels, which do not fill `image_size={size}`; give a multiple, such "
            f"as {max(1, round(size / patch_size)) * patch_size}."
        )


def parse_backbone_name(backbone: str) -> str:
    """Return the NAME in `timm:NAME`."""
    if not backbone.startswith(TIMM_PREFIX):
        raise ConfigError(
            f"A backbone is a timm model, named as in `backbone={TIMM_PREFIX}resnet50`; got {backbone!r}."
        )
    return backbone.removeprefix(TIMM_PREFIX)


def create_timm_model(name: str, image_size: int | None = None, **options: Any) -> Any:
    """Call `timm.create_model`. A model with a fixed input size is built for `image_size`, if that is given.

    Raises:
        ConfigError: If there is no such model, its weights cannot be loaded, or it does not support the size.
    """
    import timm

    if ":" not in name and not timm.is_model(name):
        raise ConfigError(f"timm has no model {name!r}; timm.list_pretrained() names those that it has.")
    try:
        if image_size and _build_skeleton(name).pretrained_cfg.get("fixed_input_size"):
            options["img_size"] = image_size
        return timm.create_model(name, **options)
    except Exception as error:  # The hub's client passes on whatever its network and file layers raise.
        subject = f"timm:{name} at {image_size} pixels" if "img_size" in options else f"timm:{name}"
        raise ConfigError(f"{subject} could not be loaded ({format_cause(error)}); check the name.") from error


def get_patch_size(model: Any) -> int:
    """Return the side of a vision transformer's patches, or 1 for any other model."""
    patch_size = getattr(getattr(model, "patch_embed", None), "patch_size", 1)
    return int(max(patch_size) if isinstance(patch_size, Sequence) else patch_size)


def get_published_name(name: str, model: Any) -> str:
    """Return the name of the weights that `name` loads. A hub repository may be fine-tuned, so it keeps its own."""
    config = model.pretrained_cfg
    return name if ":" in name else ".".join(filter(None, (config["architecture"], config.get("tag"))))


def create_skeleton(name: str) -> Any:
    """Create a headless timm model without any weights, to inspect its structure."""
    import timm

    if ":" not in name and not timm.is_model(name):
        return create_timm_model(name)  # Raises.
    try:
        return _build_skeleton(name)
    except Exception:
        return create_timm_model(name, num_classes=0)  # Raises the same error with its remedy.


@cache
def get_backbone_info(name: str) -> BackboneInfo:
    """Describe a timm model, without downloading its weights."""
    model = create_skeleton(name)
    config = model.pretrained_cfg
    return BackboneInfo(
        name=get_published_name(name, model),
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        patch_size=get_patch_size(model),
        num_features=getattr(model, "head_hidden_size", model.num_features),
    )


def load_backbone(name: str, image_size: int, *, pretrained: bool = True) -> Any:
    """Load a headless timm model. It draws nothing from the global generator, so that runs do not depend on it."""
    with torch.random.fork_rng([]):
        return create_timm_model(name, image_size, pretrained=pretrained, num_classes=0)


@cache
def load_frozen_backbone(name: str, image_size: int, device: torch.device) -> Any:
    """Load a backbone for inference, once for all callers."""
    backbone = load_backbone(name, image_size).eval().requires_grad_(False)
    return backbone.to(device, memory_format=torch.channels_last)


@cache
def _build_skeleton(name: str) -> Any:
    import timm

    with torch.random.fork_rng([]):
        try:
            with torch.device("meta"):
                return timm.create_model(name, num_classes=0)
        except (RuntimeError, NotImplementedError):  # Some constructors read a tensor's values.
            return timm.create_model(name, num_classes=0)
