"""Resizing images to a square, before any augmentation."""

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import interpolate


def resize_to_square(image: Image.Image, size: int, mode: str, interpolation: str) -> Image.Image:
    """Resize `image` by the named filter. The `mode` "squash" changes its aspect ratio, and "center" crops it."""
    resampling = Image.Resampling[interpolation.upper()]
    if mode == "center":
        return ImageOps.fit(image, (size, size), resampling)
    return image.resize((size, size), resampling)


def resize_batch(images: Tensor, size: int) -> Tensor:
    """Resize uint8 images of shape (N, C, H, W) bilinearly."""
    if images.shape[2:] == (size, size):
        return images
    return interpolate(images.float(), size, mode="bilinear", antialias=True).round_().to(torch.uint8)
