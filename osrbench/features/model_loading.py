"""Loading a network and its preprocessing, from a model's name, a run or a module, and an optional checkpoint."""

import copy
import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from osrbench.data.source import resolve_location
from osrbench.errors import ConfigError, format_cause
from osrbench.evaluation import Record
from osrbench.evaluation.record import NOT_STATED
from osrbench.features.checkpoint_io import load_state_dict_strictly
from osrbench.features.exported_model import find_exported_model, read_exported_model
from osrbench.features.loaded_model import LoadedModel, ModelRequest
from osrbench.models.pretrained import (
    TIMM_PREFIX,
    check_image_size,
    create_skeleton,
    create_timm_model,
    get_patch_size,
    get_published_name,
)
from osrbench.registry import import_object

TRANSFORMERS_PREFIX = "hf:"


def load_requested_model(request: ModelRequest) -> LoadedModel:
    """Load a frozen copy of the requested model, in evaluation mode.

    Raises:
        InputError: If the model or its weights cannot be loaded, or an argument does not apply to it.
    """
    model = request.model
    if isinstance(model, str) and model.startswith(TIMM_PREFIX):
        loaded = _load_timm_model(model.removeprefix(TIMM_PREFIX), request)
    elif isinstance(model, str) and model.startswith(TRANSFORMERS_PREFIX):
        loaded = _load_transformers_model(model.removeprefix(TRANSFORMERS_PREFIX), request)
    elif is_exported_model_path(model):
        loaded = _load_exported_model(Path(str(model)), request)
    else:
        loaded = _load_custom_model(request)
    if request.transform:
        loaded = loaded._replace(transform=request.transform, decode_size=None)
    if loaded.weights is None:
        loaded = loaded._replace(weights=request.read_weights(loaded.network.state_dict().keys()))
    if loaded.weights is not None:
        load_state_dict_strictly(
            loaded.network, loaded.weights.tensors, f"{request.checkpoint} does not fit {loaded.name}"
        )
        loaded = loaded._replace(pretraining=NOT_STATED, is_published=False, is_trained=True)
    loaded.network.eval().requires_grad_(False)
    return loaded


def is_exported_model_path(model: object) -> bool:
    """Return whether `model` is the path of a run or of its exported network, and not a name or a module."""
    return isinstance(model, os.PathLike) or (isinstance(model, str) and Path(model).exists())


def is_data_only_name(name: str) -> bool:
    """Return whether loading the model called `name` runs no code of the user's, so that a file may name it."""
    return name.startswith((TIMM_PREFIX, TRANSFORMERS_PREFIX)) or Path(name).exists()


def _load_timm_model(name: str, request: ModelRequest) -> LoadedModel:
    """Create a timm model: pretrained and headless or, for a checkpoint, untrained and with a head of its size."""
    from timm.data.config import resolve_model_data_config
    from timm.data.transforms_factory import create_transform

    skeleton = create_skeleton(name)
    weights = request.read_weights(skeleton.state_dict().keys())
    image_size = request.image_size
    if image_size and skeleton.pretrained_cfg.get("fixed_input_size"):
        check_image_size(image_size, get_patch_size(skeleton), name)
    num_classes = 0
    if weights is not None:
        classifier = skeleton.pretrained_cfg["classifier"]
        classifier_name = classifier if isinstance(classifier, str) else classifier[0]
        num_classes = len(weights.tensors.get(f"{classifier_name}.weight", ()))
        image_size = _fit_position_embedding(skeleton, weights.tensors, image_size)
    network = create_timm_model(name, image_size, pretrained=weights is None, num_classes=num_classes)
    config = resolve_model_data_config(network, {"input_size": (3, image_size, image_size)} if image_size else {})  # type: ignore[no-untyped-call]
    return LoadedModel(
        name=TIMM_PREFIX + name,
        network=network,
        transform=create_transform(**config),
        pretraining=get_published_name(name, network),
        is_published=True,
        is_headless=not num_classes,
        is_third_party=True,
        decode_size=math.ceil(max(config["input_size"][1:]) / config["crop_pct"]),
        weights=weights,
    )


def _fit_position_embedding(skeleton: Any, tensors: dict[str, Tensor], image_size: int | None) -> int | None:
    """Return `image_size`, after resampling a ViT's stored position embedding to it, or else the size it was for."""
    from timm.layers.pos_embed import resample_abs_pos_embed

    embedding, own_embedding = tensors.get("pos_embed"), getattr(skeleton, "pos_embed", None)
    if embedding is None or not isinstance(own_embedding, Tensor) or embedding.ndim != 3:
        return image_size
    prefix_count = own_embedding.shape[1] - skeleton.patch_embed.num_patches
    patch_size = get_patch_size(skeleton)
    if image_size is None:
        is_native = embedding.shape == own_embedding.shape
        return None if is_native else math.isqrt(embedding.shape[1] - prefix_count) * patch_size
    grid_size = [image_size // patch_size] * 2
    tensors["pos_embed"] = resample_abs_pos_embed(embedding, grid_size, num_prefix_tokens=prefix_count)
    return image_size


def _load_transformers_model(name: str, request: ModelRequest) -> LoadedModel:
    """Load a model of the transformers library with its own preprocessing. No code of its repository is run."""
    if find_spec("transformers") is None:
        raise ConfigError(f"{TRANSFORMERS_PREFIX}{name} needs transformers; run pip install 'osrbench[transformers]'.")
    if request.image_size:
        raise ConfigError(f"The image processor of {name} sets its size; remove `image_size`, or give transform=.")
    import transformers

    auto: Any = transformers
    try:
        config = auto.AutoConfig.from_pretrained(name, trust_remote_code=False)
        has_head = any("ForImageClassification" in architecture for architecture in config.architectures or ())
        model_class = auto.AutoModelForImageClassification if has_head else auto.AutoModel
        network = model_class.from_pretrained(name, trust_remote_code=False)
        processor = auto.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub's client passes on whatever its network and file layers raise.
        raise ConfigError(
            f"{TRANSFORMERS_PREFIX}{name} could not be loaded ({format_cause(error)}); check the name."
        ) from error
    sizes = [size for size in dict(processor.size).values() if size]
    is_local = Path(name).exists()
    return LoadedModel(
        name=TRANSFORMERS_PREFIX + (resolve_location(Path(name)) if is_local else name),
        network=network if has_head else getattr(network, "vision_model", network),
        transform=lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        pretraining=NOT_STATED if is_local else name,
        is_published=not is_local,
        is_head_optional=True,
        is_third_party=True,
        is_trained=is_local,
        decode_size=math.ceil(max(sizes) / (getattr(processor, "crop_pct", None) or 1)) if sizes else None,
        class_names=[config.id2label[index] for index in range(config.num_labels)] if has_head else None,
    )


def _load_exported_model(path: Path, request: ModelRequest) -> LoadedModel:
    if request.image_size or request.checkpoint:
        raise ConfigError(f"{path} has its own weights and size; remove `checkpoint` and `image_size`.")
    pretraining = NOT_STATED
    file = path
    if path.is_dir():
        record = Record.load(path)
        file, pretraining = find_exported_model(path, request.seed), record.pretraining
        if record.members > 1:
            raise ConfigError(f"{path} is an ensemble; name one member's file, such as `model={file}`.")
    network = read_exported_model(file)
    transform = network.description.transform
    return LoadedModel(
        name=resolve_location(path),
        network=network,
        transform=transform,
        pretraining=pretraining,
        is_trained=True,
        decode_size=None if transform.resize == "tensor" else transform.size,
        class_names=network.description.class_names,
    )


def _load_custom_model(request: ModelRequest) -> LoadedModel:
    """Load a module, or `module:name`, which is a module or a function that returns one and perhaps a transform."""
    model, transform = request.model, request.transform
    if isinstance(model, str) and ":" not in model:
        raise ConfigError(
            f"There is no run at {model}. Name a published model as timm:{model} or hf:{model}, and your own as "
            "module:name."
        )
    network: Any = import_object(model) if isinstance(model, str) else model
    if callable(network) and not isinstance(network, nn.Module):
        network = network()
    if isinstance(network, tuple) and len(network) == 2:
        network, returned_transform = network
        transform = transform or returned_transform
    name = model if isinstance(model, str) else type(network).__name__
    if not isinstance(network, nn.Module):
        raise ConfigError(f"{name} is not a torch module; give one, or a function that returns it and its transform.")
    if request.image_size:
        raise ConfigError(
            f"`image_size={request.image_size}` is for timm models; your own model's transform sets its size."
        )
    if transform is None:
        raise ConfigError(
            f"{name} needs the preprocessing that it was trained with; pass transform=, or return (model, transform)."
        )
    while isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(network, "_orig_mod"):
        network = next(network.children())
    return LoadedModel(name, copy.deepcopy(network), transform)
