"""Additional unknown test images for a 32-pixel dataset: SVHN, noise or any directory."""

from pathlib import Path

import numpy as np
from PIL import Image

from osrbench.data.download import RemoteFile, download_file
from osrbench.data.image_folder import list_images
from osrbench.data.image_io import decode_image, summarize_image
from osrbench.data.source import resolve_location
from osrbench.errors import ConfigError, DataFormatError, format_list
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import get_cache_dir
from osrbench.utils.parallel import map_in_threads

MAX_IMAGES = 10_000
IMAGE_SHAPE = (3, 32, 32)
SVHN_TEST = RemoteFile("http://ufldl.stanford.edu/housenumbers/test_32x32.mat", "md5:eb5a983be6a315427106f1b164d9cef3")
NOISE_SAMPLERS = {
    "gaussian": lambda rng, shape: np.clip(rng.normal(0.5, 1, shape), 0, 1),
    "uniform": lambda rng, shape: rng.random_sample(shape),
}
BUILT_IN_SETS = ("svhn", *NOISE_SAMPLERS)


def parse_outlier_sets(text: str) -> list[str]:
    """Split a list such as "svhn,gaussian,my-directory", making each directory an absolute path."""
    names = [name.strip() for name in text.split(",")]
    return [
        name.lower() if name.lower() in BUILT_IN_SETS else resolve_location(Path(name).expanduser()) for name in names
    ]


def load_outliers(name: str, data: Path | None) -> tuple[Array, Array]:
    """Return up to `MAX_IMAGES` uint8 images, the same for every split, and their indices in the outlier set."""
    rng = np.random.RandomState(0)  # The legacy stream never changes between NumPy releases.
    if name in NOISE_SAMPLERS:
        noise = NOISE_SAMPLERS[name](rng, (MAX_IMAGES, *IMAGE_SHAPE))
        return np.rint(255 * noise).astype(np.uint8), np.arange(MAX_IMAGES)
    if name == "svhn":
        from scipy.io import loadmat

        directory = data if data and (data / SVHN_TEST.name).exists() else get_cache_dir()
        images = np.asarray(loadmat(download_file(SVHN_TEST, directory))["X"]).transpose(3, 2, 0, 1)
        indices = np.sort(rng.permutation(len(images))[:MAX_IMAGES])
        return images[indices], indices

    files = [Path(name, path) for path in list_images(name, "", {})] if Path(name).is_dir() else []
    if not files:
        raise ConfigError(
            f"{name} is not a directory of images; `outliers` takes such directories and {format_list(BUILT_IN_SETS)}."
        )
    indices = np.sort(rng.permutation(len(files))[:MAX_IMAGES])
    return np.stack(map_in_threads(_load_resized, [files[index] for index in indices], "reading")), indices


def _load_resized(file: Path) -> Array:
    if error := summarize_image(file).error:
        raise DataFormatError(f"{file} cannot be read ({error}); fix or remove it.")
    return np.asarray(decode_image(file).resize(IMAGE_SHAPE[1:], Image.Resampling.BILINEAR)).transpose(2, 0, 1)
