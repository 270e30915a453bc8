"""One cached forward pass over a list of images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from osrbench.data.image_reader import ImageReader
from osrbench.errors import ConfigError, DataFormatError
from osrbench.features.cache import FeatureCache
from osrbench.features.loaded_model import Transform
from osrbench.runtime.devices import BatchLimit
from osrbench.utils.arrays import Array
from osrbench.utils.hashing import hash_json, hash_parts
from osrbench.utils.parallel import get_cpu_count
from osrbench.utils.progress import get_progress_options

BATCH_LIMIT = BatchLimit(cpu=1 << 20, accelerator=1 << 24)
TRIAL_IMAGE_SIZES = ((97, 61), (40, 300))
LARGE_TRIAL_SIZE = (3200, 2400)  # A transform may treat only camera-sized images differently.
TRIAL_REPEATS = 12

ForwardFn = Callable[[Tensor], Mapping[str, Tensor]]


def load_and_transform(
    reader: ImageReader, transform: Transform, sample_id: str, min_size: int | None = None
) -> Tensor:
    """Decode and preprocess one image."""
    return _apply_transform(transform, reader.load_image(sample_id, min_size))


def compute_model_key(
    network: nn.Module, forward: ForwardFn, transform: Transform, example: Image.Image, decode_size: int | None
) -> str:
    """Hash a model's structure and weights, and the results of `transform` and `forward` on synthetic images.

    A function's effect cannot be derived from its name, so it is run. `example` gives the images' mode and final size.
    """
    rng = np.random.default_rng(0)
    tensors = []
    for size in TRIAL_IMAGE_SIZES:
        noise = Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).convert(example.mode)
        first, *repeats = (_apply_transform(transform, noise) for _ in range(TRIAL_REPEATS))
        if not all(torch.equal(first, repeat) for repeat in repeats):
            raise ConfigError("The transform changes images at random; give the one for evaluation, not for training.")
        tensors.append(first)
    if decode_size is None:
        tensors.append(_apply_transform(transform, noise.resize(LARGE_TRIAL_SIZE, Image.Resampling.NEAREST)))
    input_shape = _apply_transform(transform, example).shape
    tensors += forward(torch.from_numpy(rng.standard_normal((2, *input_shape), np.float32))).values()
    tensors += [value for value in network.state_dict().values() if isinstance(value, Tensor)]
    tensors += network.buffers()
    structure = {
        "decode_size": decode_size,
        "modules": [(name, type(module).__name__) for name, module in network.named_modules()],
        "tensors": [(list(tensor.shape), str(tensor.dtype)) for tensor in tensors],
    }
    return hash_parts([hash_json(structure).encode(), *map(_get_tensor_bytes, tensors)])


def extract_outputs(
    reader: ImageReader,
    sample_ids: Sequence[str],
    load_input: Callable[[str], Tensor],
    forward: ForwardFn,
    key: str,
    device: torch.device,
) -> dict[str, Array]:
    """Return the float32 outputs of `forward` for each image, through the cache named `key`."""

    def load_image(index: int) -> Tensor:
        return load_input(sample_ids[index])

    def compute_outputs(indices: Array) -> Iterator[dict[str, Array]]:
        batch_size = max(1, BATCH_LIMIT.get_element_count(device) // load_image(indices[0]).numel())
        for images in _iter_prefetched_batches(load_image, indices.tolist(), batch_size):
            yield {name: values.float().cpu().numpy() for name, values in forward(images).items()}

    return FeatureCache(key).get_or_compute(compute_image_keys(reader, sample_ids), compute_outputs, "forward pass")


def compute_image_keys(reader: ImageReader, sample_ids: Sequence[str], *, include_ids: bool = False) -> list[str]:
    """Hash each image's fingerprint and, optionally, its id."""

    def hash_image(sample_id: str) -> str:
        fingerprint = reader.get_fingerprint(sample_id)
        return hash_parts([fingerprint, sample_id.encode()] if include_ids else [fingerprint])

    try:
        with tqdm(sample_ids, **get_progress_options("checking", "image")) as progress_bar:
            return [hash_image(sample_id) for sample_id in progress_bar]
    except FileNotFoundError as error:
        raise DataFormatError(f"{error.filename} cannot be read; name the images' directory with `data`.") from error


def _iter_prefetched_batches(
    load_image: Callable[[int], Tensor], indices: list[int], batch_size: int
) -> Iterator[Tensor]:
    """Yield batches, decoding each one while the previous one is in use."""
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        pending = executor.map(load_image, indices[:batch_size])
        for next_start in range(batch_size, len(indices) + batch_size, batch_size):
            images = list(pending)
            pending = executor.map(load_image, indices[next_start : next_start + batch_size])
            if len({image.shape for image in images}) > 1:
                raise ConfigError("The transform gives images of different sizes; make it resize or crop them.")
            yield torch.stack(images)


def _apply_transform(transform: Transform, image: Image.Image) -> Tensor:
    tensor: object = transform(image)
    if not isinstance(tensor, Tensor):
        raise ConfigError(f"The transform must turn a Pillow image into a tensor, got {type(tensor).__name__}.")
    return tensor


def _get_tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
