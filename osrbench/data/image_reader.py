"""Reading images by id."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from typing_extensions import override

from osrbench.data.image_io import DECODE_ERRORS, ImageFile, decode_image
from osrbench.errors import DataFormatError, InputError
from osrbench.utils.arrays import Array


class ImageReader(ABC):
    """Decodes and fingerprints the images that a subclass locates."""

    @abstractmethod
    def get_image_file(self, sample_id: str) -> ImageFile:
        """Locate one image.

        Args:
            sample_id: The image's id.

        Returns:
            The image's path, or its encoded bytes.
        """

    def decode_image(self, sample_id: str, min_size: int | None = None) -> Image.Image:
        """Decode one image, passing on Pillow's errors. A large one may be reduced to no less than `min_size`."""
        return decode_image(self.get_image_file(sample_id), min_size)

    def load_image(self, sample_id: str, min_size: int | None = None) -> Image.Image:
        """Decode one image, raising `DataFormatError` if it cannot be read."""
        try:
            return self.decode_image(sample_id, min_size)
        except InputError:
            raise
        except DECODE_ERRORS as error:
            raise DataFormatError(
                f"{sample_id} cannot be read ({error}); check `data`, and run osrbench audit."
            ) from error

    def load_pixels(self, sample_ids: Sequence[str]) -> Array:
        """Decode images of equal size to a uint8 array of shape (N, C, H, W)."""
        return np.stack([np.asarray(self.decode_image(sample_id)) for sample_id in sample_ids]).transpose(0, 3, 1, 2)

    def get_fingerprint(self, sample_id: str) -> bytes:
        """Return bytes that change whenever the image does: its content, or its file's path, size and timestamps."""
        file = self.get_image_file(sample_id)
        if isinstance(file, bytes):
            return file
        status = file.stat()
        return os.fsencode(f"{file.absolute()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


class ImagePathReader(ImageReader):
    """Reads images whose ids are their paths."""

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        return Path(sample_id)
