"""Exporting a trained network, and loading it again."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from osrbench.data import Source
from osrbench.features.exported_model import (
    EvalTransform,
    ExportedNetwork,
    ModelDescription,
    find_exported_model,
    read_exported_model,
    serialize_model,
)
from osrbench.methods import Method
from osrbench.methods.base import Columns
from osrbench.models.network import L2Normalize
from osrbench.splits.label_space import LabelSpace
from osrbench.training.data.dataset import EVAL_VIEW
from osrbench.training.trainer import Trainer
from osrbench.utils.filesystem import PathLike

logger = logging.getLogger(__name__)

CHECK_SAMPLE_COUNT = 4
FEATURE_NORM_NAMES: dict[type, Any] = {nn.Identity: "none", nn.LayerNorm: "layer", L2Normalize: "l2"}


def load_model(run: PathLike, seed: int | None = None, member: int = 0) -> tuple[ExportedNetwork, EvalTransform]:
    """Load the network that a training run evaluated.

    Args:
        run: The directory of a finished `train` or `osrbench eval --method`.
        seed: One of the run's seeds. The default is its first.
        member: The index of an ensemble's member.

    Returns:
        A module in evaluation mode that maps a batch of images to logits, and the transform from a Pillow image to its
        input. The module's `description.class_names` names the logits.

    Raises:
        InputError: If the run has no such network.
    """
    network = read_exported_model(find_exported_model(run, seed, member))
    return network, network.description.transform


@torch.no_grad()
def export_model(
    method: Method,
    trainer: Trainer,
    outputs_by_subset: Mapping[str, Columns],
    head: Columns,
    label_space: LabelSpace,
    source: Source,
) -> bytes | None:
    """Serialize the EMA `method` with its final `head`, or return None if they do not give its outputs."""
    body = method.network.body.layers
    norm = method.get_feature_norm()
    outputs = outputs_by_subset.get("labelled", {})
    if not head or type(norm) not in FEATURE_NORM_NAMES:
        return None
    assert isinstance(body, nn.Module)
    classifier = {name: torch.as_tensor(values, dtype=torch.float32) for name, values in head.items()}
    # A labelled subset that is too large to have outputs is checked against a new prediction.
    dataset = trainer.datasets["labelled"]
    indices = np.arange(min(len(dataset), CHECK_SAMPLE_COUNT))
    inputs = dataset.store.get_view(EVAL_VIEW, indices, np.empty((len(indices), 0)))
    expected = outputs["logits"][indices] if "logits" in outputs else method.predict(inputs).get("logits")
    if expected is None or not _are_close(norm(body(inputs)).cpu(), classifier, torch.as_tensor(expected).cpu()):
        logger.info("The network is not exported, because the method's logits are not its network's.")
        return None
    description = ModelDescription(
        network=trainer.recipe.network,
        has_body=not isinstance(body, nn.Flatten),
        feature_norm=FEATURE_NORM_NAMES[type(norm)],
        classes=list(label_space.column_labels),
        class_names=list(label_space.column_names),
        transform=trainer.recipe.inputs.get_eval_transform(source),
    )
    return serialize_model(
        description, {"body": body.state_dict(), "norm": norm.state_dict(), "classifier": classifier}
    )


def _are_close(features: Tensor, classifier: Mapping[str, Tensor], expected_logits: Tensor) -> bool:
    if classifier["weight"].shape != (expected_logits.shape[1], features.shape[1]):
        return False
    errors = linear(features, classifier["weight"], classifier["bias"]) - expected_logits
    return bool(errors.abs().max() <= 0.02 * expected_logits.abs().max() + 1e-3)
