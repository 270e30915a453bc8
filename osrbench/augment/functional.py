"""Pillow's image operations on uint8 batches of shape (N, C, H, W), with one magnitude for each image.

Magnitudes are float32 tensors of shape (N, 1, 1, 1), on the images' device.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Stretch each channel to the full range. A constant channel is unchanged."""
    low = images.amin((2, 3), keepdim=True).float()
    high = images.amax((2, 3), keepdim=True).float()
    is_constant = high == low
    stretched = (images - low.masked_fill(is_constant, 0)) * 255 / (high - low).masked_fill(is_constant, 255)
    return stretched.to(torch.uint8)


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalize each channel's histogram."""
    pixels = images.flatten(2).long()
    ones = torch.ones((), dtype=torch.int32, device=images.device).expand_as(pixels)
    histogram = ones.new_zeros((*pixels.shape[:2], 256)).scatter_add_(2, pixels, ones)
    step = (pixels.shape[2] - histogram.gather(2, pixels.amax(2, keepdim=True))) // 255
    darker_counts = histogram.cumsum(2, dtype=torch.int32) - histogram
    lookup_table = ((darker_counts + step // 2) / step.clamp(min=1)).clamp(max=255).to(torch.uint8)
    return torch.where(step[..., None] == 0, images, lookup_table.gather(2, pixels).view(images.shape))


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with black."""
    return _blend(torch.zeros_like(factor), images, factor)


def saturation(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the grayscale image."""
    return _blend(_to_grayscale(images), images, factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the mean gray level."""
    mean_gray = (_to_grayscale(images).mean((1, 2, 3), keepdim=True) + 0.5).floor()
    return _blend(mean_gray, images, factor)


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with the image under Pillow's 3 x 3 smoothing kernel, which leaves the border unchanged."""
    smoothed = images.float()
    row_sums = smoothed[:, :, :-2] + smoothed[:, :, 1:-1] + smoothed[:, :, 2:]
    box_sums = row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]
    smoothed[:, :, 1:-1, 1:-1] = ((box_sums + 4 * smoothed[:, :, 1:-1, 1:-1]) / 13).round()
    return _blend(smoothed, images, factor)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the most significant `bits` of each value."""
    return images & (256 - 2 ** (8 - bits.floor())).to(torch.uint8)


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above `threshold`."""
    return images ^ ((images >= threshold).to(torch.uint8) * 255)


def solarize_add(images: Tensor, addend: Tensor) -> Tensor:
    """Add `addend`, then solarize at 128."""
    return solarize((images + addend).clamp(max=255).to(torch.uint8), torch.full_like(addend, 128))


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue by a fraction of a full turn, keeping each pixel's largest and smallest channel value."""
    pixels = images.float()
    red, green, blue = pixels.split(1, dim=1)
    value = pixels.amax(1, keepdim=True)
    chroma = value - pixels.amin(1, keepdim=True)
    scaled_hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    scaled_hue = torch.where(value == red, green - blue, scaled_hue)
    channel_offsets = torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)
    sectors = (scaled_hue / chroma.clamp(min=1) + 6 * turns + channel_offsets) % 6
    return (value - chroma * torch.minimum(sectors, 4 - sectors).clamp(0, 1)).round().to(torch.uint8)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Rotate counterclockwise about the center."""
    x, y = _get_pixel_centers(images)
    center_y, center_x = images.shape[2] / 2, images.shape[3] / 2
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    x, y = x - center_x, y - center_y
    return _sample_nearest(images, cos * x - sin * y + center_x, sin * x + cos * y + center_y)


def shear_x(images: Tensor, slope: Tensor) -> Tensor:
    """Shear horizontally about the top edge."""
    x, y = _get_pixel_centers(images)
    return _sample_nearest(images, x + slope * y, y)


def shear_y(images: Tensor, slope: Tensor) -> Tensor:
    """Shear vertically about the left edge."""
    x, y = _get_pixel_centers(images)
    return _sample_nearest(images, x, y + slope * x)


def translate_x(images: Tensor, fraction: Tensor) -> Tensor:
    """Translate left by a fraction of the width."""
    x, y = _get_pixel_centers(images)
    return _sample_nearest(images, x + fraction * images.shape[3], y)


def translate_y(images: Tensor, fraction: Tensor) -> Tensor:
    """Translate up by a fraction of the height."""
    x, y = _get_pixel_centers(images)
    return _sample_nearest(images, x, y + fraction * images.shape[2])


def gather_pixels(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Read each output pixel from `rows` and `columns`, which broadcast to shape (N, 1, H_out, W_out)."""
    flat_indices = (rows * images.shape[3] + columns).long()
    pixels = images.flatten(2).gather(2, flat_indices.flatten(2).expand(-1, images.shape[1], -1))
    return pixels.view(*pixels.shape[:2], *flat_indices.shape[2:])


def round_to_uint8(images: Tensor) -> Tensor:
    """Round and clamp float images in place, and convert them to uint8."""
    return images.round_().clamp_(0, 255).to(torch.uint8)


def _to_grayscale(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images.float()
    red, green, blue = images.int().split(1, dim=1)
    luma: Tensor = (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16  # Pillow's fixed-point ITU-R 601.
    return luma.float()


def _blend(degenerate: Tensor, images: Tensor, factor: Tensor) -> Tensor:
    return (images - degenerate).mul_(factor).add_(degenerate).clamp_(0, 255).to(torch.uint8)


def _get_pixel_centers(images: Tensor) -> tuple[Tensor, Tensor]:
    y, x = (torch.arange(size, device=images.device) + 0.5 for size in images.shape[2:])
    return x, y[:, None]


def _sample_nearest(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Read the nearest pixel to each point, or black outside the image."""
    height, width = images.shape[2:]
    padded = pad(images, (1, 1, 1, 1))
    return gather_pixels(padded, y.floor().clamp(-1, height) + 1, x.floor().clamp(-1, width) + 1)
