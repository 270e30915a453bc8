"""A trained network with its preprocessing, in a safetensors file that describes itself and names no code."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate

from osrbench.augment.crops import Crop, Resize
from osrbench.augment.resize import resize_batch, resize_to_square
from osrbench.errors import ConfigError, DataFormatError, format_list
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.features.checkpoint_io import load_state_dict_strictly
from osrbench.models.architectures import NetworkSpec
from osrbench.models.network import L2Normalize
from osrbench.utils.filesystem import PathLike, check_file_exists, check_format_version, wrap_decode_errors

FORMAT_VERSION = 1
METADATA_KEY = "osrbench"


@dataclass(frozen=True)
class EvalTransform:
    """Maps a Pillow image to the network's input, as the trainer does for evaluation.

    Attributes:
        size: The side of the square to which an image is resized first.
        resize: "squash" or "center" for Pillow's resize, or "tensor" for that of images which were held in memory.
        interpolation: Pillow's filter.
        steps: The crops and resizes that follow, each as its type name and its size.
        mean: The normalization's mean, by channel.
        std: Its standard deviation.
        output_size: The side to which the normalized image is resized last, if any.
    """

    size: int
    resize: str
    interpolation: str
    steps: tuple[tuple[str, int], ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    output_size: int | None = None

    def __call__(self, image: Image.Image) -> Tensor:
        """Return a float32 tensor of shape (channels, height, width)."""
        image = image.convert("RGB" if len(self.mean) > 1 else "L")
        if self.resize != "tensor":
            image = resize_to_square(image, self.size, self.resize, self.interpolation)
        images = resize_batch(torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None], self.size)
        for type_name, size in self.steps:
            step = Crop(size, center=True) if type_name == Crop.type_name else Resize(size)
            images = step(images, np.empty((1, 0)))
        mean, std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        images = (images - mean) / std
        if self.output_size:
            images = interpolate(images, self.output_size, mode="bilinear", antialias=True)
        return images[0]


@dataclass(frozen=True)
class ModelDescription:
    """Everything besides its tensors that an exported model is rebuilt from.

    Attributes:
        network: The architecture.
        has_body: False if the features are the flattened input of the trained part.
        feature_norm: "none", "layer" or "l2".
        classes: Each logit's class id, or its taxon for a coarse model.
        class_names: Each logit's name.
        transform: The preprocessing.
    """

    network: NetworkSpec
    has_body: bool
    feature_norm: Literal["none", "layer", "l2"]
    classes: list[str]
    class_names: list[str]
    transform: EvalTransform


class ExportedNetwork(nn.Module):
    """Maps a batch of preprocessed images to logits, of which `classifier` is the last layer.

    Attributes:
        description: What the network was built from, with each logit's class.
    """

    def __init__(self, description: ModelDescription, feature_dim: int) -> None:
        super().__init__()
        self.description = description
        self.frozen = description.network.build_frozen_part()
        self.body = description.network.build(len(description.classes)).body if description.has_body else nn.Flatten()
        norms = {"none": nn.Identity(), "layer": nn.LayerNorm(feature_dim), "l2": L2Normalize()}
        self.norm = norms[description.feature_norm]
        self.classifier = nn.Linear(feature_dim, len(description.classes))

    def forward(self, images: Tensor) -> Tensor:
        """Map shape (N, channels, height, width) to (N, n_classes)."""
        logits: Tensor = self.classifier(self.norm(self.body(self.frozen(images))))
        return logits


def serialize_model(description: ModelDescription, parts: Mapping[str, Mapping[str, Tensor]]) -> bytes:
    """Return the file's content, given the state of `body`, `norm` and `classifier`. A frozen part is only named."""
    from safetensors.torch import save

    tensors = {
        f"{part}.{name}": tensor.detach().cpu().contiguous()
        for part, state in parts.items()
        for name, tensor in state.items()
    }
    content = {"format_version": FORMAT_VERSION, **asdict(description)}
    return save(tensors, {METADATA_KEY: json.dumps(content)})


def is_exported_model(path: Path) -> bool:
    """Return whether `path` is a file that `serialize_model` wrote."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return METADATA_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def read_exported_model(path: Path) -> ExportedNetwork:
    """Rebuild a network, in evaluation mode. A frozen backbone's published weights are loaded through timm.

    Raises:
        InputError: If the file is missing, corrupt or too new, or the backbone cannot be loaded.
    """
    from safetensors import safe_open

    if not is_exported_model(check_file_exists(path)):
        raise DataFormatError(f"{path} is corrupt, or was not exported by a run; give other weights as `checkpoint`.")
    with wrap_decode_errors(path), safe_open(path, "pt") as file, torch.random.fork_rng([]):
        content = json.loads(file.metadata()[METADATA_KEY])
        check_format_version(path, content.pop("format_version"), FORMAT_VERSION)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        network = ExportedNetwork(msgspec.convert(content, ModelDescription), tensors["classifier.weight"].shape[1])
    frozen_tensors = {f"frozen.{name}": tensor for name, tensor in network.frozen.state_dict().items()}
    load_state_dict_strictly(network, tensors | frozen_tensors, f"{path} does not fit its own description")
    return network.eval()


def find_exported_model(run: PathLike, seed: int | None, member: int = 0) -> Path:
    """Return the file of one network of a finished run. The default `seed` is the run's first."""
    run_directory = RunDirectory(Path(run))
    record = run_directory.load_record()
    if seed is not None and seed not in record.seeds:
        raise ConfigError(f"{run} has the seeds {format_list(record.seeds)}, and not `seed={seed}`.")
    if not 0 <= member < record.members:
        raise ConfigError(f"member must be in [0, {record.members - 1}] for {run}, got member={member}.")
    path = run_directory.get_model_path(record.seeds[0] if seed is None else seed, member)
    if not path.exists():
        raise ConfigError(
            f"{run} holds no exported network. Only eval --method writes one, since version 0.2, for a method whose "
            "logits are its network's."
        )
    return path
