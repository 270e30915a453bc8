"""A network with its preprocessing, and the arguments from which it is loaded."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image
from torch import Tensor, nn

from osrbench.errors import ConfigError
from osrbench.evaluation.record import NOT_STATED
from osrbench.features.checkpoint_io import CheckpointWeights, read_checkpoint
from osrbench.utils.filesystem import PathLike, check_file_exists

Transform = Callable[[Image.Image], Tensor]


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """Which model to load. `evaluate_model` documents the fields."""

    model: PathLike | nn.Module
    checkpoint: PathLike | None = None
    checkpoint_key: str | None = None
    transform: Transform | None = None
    image_size: int | None = None
    seed: int | None = None

    def read_weights(self, expected_keys: Collection[str]) -> CheckpointWeights | None:
        """Read the checkpoint, if there is one."""
        if self.checkpoint is None:
            if self.checkpoint_key:
                raise ConfigError("`checkpoint_key` selects weights in a `checkpoint`; give both or neither.")
            return None
        return read_checkpoint(check_file_exists(self.checkpoint), expected_keys, self.checkpoint_key)


class LoadedModel(NamedTuple):
    """A network with its preprocessing.

    Attributes:
        name: How records name it.
        network: The module.
        transform: Maps a Pillow image to its input.
        pretraining: The published weights that it started from, if they are known.
        is_published: Whether it holds those weights unchanged.
        is_headless: Whether its output is known to be features.
        is_head_optional: Whether a head for other classes than the known ones is replaced by a probe.
        is_third_party: Whether osrbench built it, so that it takes RGB images and may be optimized.
        is_trained: Whether its weights may have been trained on the split's labelled samples.
        decode_size: The smallest side at which images may be decoded, if `transform` only reduces them.
        class_names: Each logit's class, if the model states them.
        weights: The checkpoint's weights, if there is one.
    """

    name: str
    network: nn.Module
    transform: Transform
    pretraining: str = NOT_STATED
    is_published: bool = False
    is_headless: bool = False
    is_head_optional: bool = False
    is_third_party: bool = False
    is_trained: bool = False
    decode_size: int | None = None
    class_names: Sequence[str] | None = None
    weights: CheckpointWeights | None = None
