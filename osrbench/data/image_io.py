"""Decoding and validating image files."""

import hashlib
import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from osrbench.errors import format_cause

ImageFile = Path | bytes

HEIC_EXTENSIONS = (".heic", ".heif")
IMAGE_EXTENSIONS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm",
    *HEIC_EXTENSIONS,
)  # fmt: skip
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError)
MAX_PIXELS = 600_000_000  # Phones take photos of 200 million, which Pillow's own limit would refuse.
DRAFT_MARGIN = 1.25  # A JPEG is reduced while decoding only down to this multiple of the size that is needed.

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageSummary(NamedTuple):
    """The result of checking one file.

    Attributes:
        error: Why it cannot be decoded, or None if it can.
        pixel_count: Its number of pixels.
        digest: A hash of its pixels, after any reduction.
        is_reduced: Whether it was decoded at a fraction of its size, as only a JPEG can be.
    """

    error: str | None
    pixel_count: int = 0
    digest: bytes = b""
    is_reduced: bool = False


def decode_image(file: ImageFile, min_size: int | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB, applying its EXIF orientation.

    With `min_size`, a large JPEG is decoded at a half to an eighth of its size, which is several times faster, but
    both of its sides stay above `min_size`.
    """
    with _open_image(file) as stored_image:
        return _decode_opened(stored_image, min_size)


def summarize_image(file: ImageFile, *, reduce: bool = True) -> ImageSummary:
    """Decode all of a file's data, at the smallest size that its format allows unless `reduce` is false."""
    try:
        with _open_image(file) as stored_image:
            pixel_count = stored_image.width * stored_image.height
            image = _decode_opened(stored_image, 1 if reduce else None)
    except UnidentifiedImageError:
        is_heic = isinstance(file, Path) and file.suffix.lower() in HEIC_EXTENSIONS
        if is_heic and "HEIF" not in _get_formats():
            return ImageSummary("it is a HEIC photo, which needs pip install 'osrbench[heic]'")
        return ImageSummary("it is not an image")
    except DECODE_ERRORS as error:
        return ImageSummary(getattr(error, "strerror", None) or format_cause(error))
    return ImageSummary(None, pixel_count, hash_pixels(image), image.width * image.height < pixel_count)


def hash_pixels(image: Image.Image) -> bytes:
    """Hash an image's size and pixels."""
    return hashlib.sha256(f"{image.width}x{image.height}".encode() + image.tobytes()).digest()


@cache
def _get_formats() -> list[str]:
    """Configure Pillow, and list the formats that may be opened. It would pass a PostScript file to Ghostscript."""
    if find_spec("pillow_heif"):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow refuses twice this number.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    return sorted({name for extension, name in Image.registered_extensions().items() if extension in IMAGE_EXTENSIONS})


@contextmanager
def _open_image(file: ImageFile) -> Iterator[Image.Image]:
    stream = file.open("rb") if isinstance(file, Path) else io.BytesIO(file)
    with stream, Image.open(stream, formats=_get_formats()) as image:
        yield image


def _decode_opened(image: Image.Image, min_size: int | None) -> Image.Image:
    if min_size:
        side = math.ceil(min_size * DRAFT_MARGIN)
        image.draft(None, (side, side))
    image.load()
    # Only the orientation is read, because rewriting the other tags fails on those that some cameras write.
    orientation = None
    with suppress(*DECODE_ERRORS, TypeError):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    image = _convert_to_8_bit(image).convert("RGB")
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and floating-point values, which `convert` would clip."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode not in ("I", "F"):
        return image
    values = np.asarray(image)
    if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
        raise ValueError("its 32-bit values have no defined range; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(255 * values).astype(np.uint8))
