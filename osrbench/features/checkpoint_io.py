"""Reading users' weight files, without running any code in them."""

import argparse
import pickle
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from osrbench.errors import ConfigError, DataFormatError, format_count, format_list, make_unknown_name_error

# Where trainers keep the weights. timm and USB evaluate the moving average, so it comes first.
STATE_DICT_KEYS = (
    "state_dict_ema", "model_ema", "ema_model", "ema_state_dict",
    "state_dict", "model_state_dict", "model_state", "model", "net",
)  # fmt: skip

_READ_ERRORS = (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError)
_SAVE_HINT = "save it with torch.save(model.state_dict(), path)."


class CheckpointWeights(NamedTuple):
    """One set of weights, with the entry and key prefix under which it was found, and the unused entries."""

    tensors: dict[str, Tensor]
    location: str = ""
    alternatives: Sequence[str] = ()


def read_checkpoint(path: Path, expected_keys: Collection[str], key: str | None = None) -> CheckpointWeights:
    """Read a network's weights from a safetensors or PyTorch file.

    Args:
        path: The file.
        expected_keys: Keys that the network has. A wrapper's prefix before them, such as "module.", is removed.
        key: The file's entry, or the prefix, to use where it holds several networks.

    Returns:
        The weights. They lack `expected_keys` if the file is for another network.

    Raises:
        InputError: If the file is corrupt, holds no weights, or holds several networks of which none is the default.
    """
    content = _load_file(path)
    if not isinstance(content, Mapping):
        raise DataFormatError(f"{path} holds no weights by name; {_SAVE_HINT}")
    entries = [name for name in dict.fromkeys((key, *STATE_DICT_KEYS)) if _is_state_dict(content.get(name))]
    tensors = content[entries[0]] if entries else content
    if not _is_state_dict(tensors):
        raise DataFormatError(f"{path} holds no weights by name; {_SAVE_HINT}")

    prefixes = _find_prefixes(tensors, expected_keys)
    if key and key not in entries:
        selected = [prefix for prefix in prefixes if prefix.rstrip(".") == key.rstrip(".")]
        if not selected:
            raise make_unknown_name_error(f"set of weights in {path} named", key, map(str, (*entries, *prefixes)))
    else:
        selected = [prefix for prefix in prefixes if re.search(r"(^|[._])ema[._]", prefix)] or prefixes or [""]
    if len(selected) > 1:
        raise ConfigError(f"{path} holds several networks ({format_list(selected)}); choose one with `checkpoint_key`.")
    (prefix,) = selected
    return CheckpointWeights(
        tensors={name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)},
        location=".".join(filter(None, (*entries[:1], prefix.rstrip(".")))),
        alternatives=[*map(str, entries[1:]), *(other.rstrip(".") for other in prefixes if other != prefix)],
    )


def load_state_dict_strictly(network: nn.Module, weights: Mapping[str, Tensor], context: str) -> None:
    """Load `weights` into `network`. On any mismatch, raise an error whose message starts with `context`."""
    expected = network.state_dict()
    mismatched_keys = [key for key in expected if key in weights and expected[key].shape != weights[key].shape]
    if mismatched_keys:
        raise DataFormatError(f"{context}: the shapes differ for {format_list(mismatched_keys, 3)}; check the model.")
    missing_keys, unexpected_keys = network.load_state_dict(weights, strict=False)
    problems = [
        f"{format_count(len(keys), noun)} ({format_list(keys, 3)})"
        for noun, keys in (("missing key", missing_keys), ("unexpected key", unexpected_keys))
        if keys
    ]
    if problems:
        raise DataFormatError(f"{context}: it has {' and '.join(problems)}; check the model.")


def _load_file(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    # Trainers store their arguments and their best metric beside the weights. These types hold data only.
    make_scalar = np.float64(0).__reduce__()[0]
    numpy_types = [np.dtype, *(type(np.dtype(name)) for name in ("float32", "float64", "int64"))]
    data_types: list[Any] = [
        argparse.Namespace,
        make_scalar,
        (make_scalar, "numpy.core.multiarray.scalar"),
        *numpy_types,
    ]
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(data_types):
            return torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, *_READ_ERRORS) as error:
        raise DataFormatError(
            f"{path} is corrupt, or holds Python objects, which are never unpickled; {_SAVE_HINT}"
        ) from error


def _is_state_dict(content: object) -> bool:
    if not isinstance(content, Mapping) or not content:
        return False
    return all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items())


def _find_prefixes(tensors: Mapping[str, Tensor], expected_keys: Collection[str]) -> list[str]:
    """List the prefixes under which `tensors` has every one of `expected_keys`."""
    first_key = next(iter(expected_keys), "")
    candidates = [name.removesuffix(first_key) for name in tensors if f".{name}".endswith(f".{first_key}")]
    return [prefix for prefix in candidates if all(prefix + key in tensors for key in expected_keys)]
