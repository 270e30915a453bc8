"""pytorch-ood's detectors on stored outputs, under the name of the osrbench rule that should rank alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_ood import detector
from torch import Tensor, nn

from benchmarks.synthetic import SyntheticModel


def _get_tensor(model: SyntheticModel, name: str) -> Tensor:
    return torch.from_numpy(model.training[name])


def _get_head_parameters(model: SyntheticModel) -> tuple[Tensor, Tensor]:
    return _get_tensor(model, "weight"), _get_tensor(model, "bias")


def _build_head(model: SyntheticModel) -> nn.Linear:
    weight, bias = _get_head_parameters(model)
    layer = nn.Linear(weight.shape[1], len(weight)).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


def _build_pooled_head(model: SyntheticModel) -> nn.Module:
    return nn.Sequential(nn.Flatten(), _build_head(model))


def _run_detector(
    build: Callable[[SyntheticModel], Any], input_name: str, needs_fit: bool, model: SyntheticModel
) -> np.ndarray:
    peer = build(model)
    key = "logits" if input_name == "logits" else "features"
    training, test = _get_tensor(model, key), torch.from_numpy(model.test[key])
    if input_name == "feature_maps":
        training, test = training[..., None, None], test[..., None, None].clone()
    if needs_fit:
        getattr(peer, f"fit_{input_name}")(training, _get_tensor(model, "labels"))
    return -np.asarray(getattr(peer, f"predict_{input_name}")(test))


def _build_ash(variant: str, model: SyntheticModel) -> Any:
    return detector.ASH(None, _build_pooled_head(model), variant, 0.9)


def _build_vim(model: SyntheticModel) -> Any:
    return detector.ViM(None, model.training["weight"].shape[1] // 2, *_get_head_parameters(model))


def score_with_gradnorm(model: SyntheticModel) -> np.ndarray:
    """Run GradNorm on the head alone. It takes a backward pass for each sample, so no benchmark includes it."""
    peer = detector.GradNorm(_build_head(model), param_filter=lambda name: name == "weight")
    return -np.asarray(peer.predict(torch.from_numpy(model.test["features"])))


# How to build each detector, which input it reads, and whether it is fitted.
_DETECTORS = {
    "msp": (lambda _: detector.MaxSoftmax(None), "logits", False),
    "max-logit": (lambda _: detector.MaxLogit(None), "logits", False),
    "energy": (lambda _: detector.EnergyBased(None), "logits", False),
    "entropy": (lambda _: detector.Entropy(None), "logits", False),
    "gen": (lambda _: detector.GEN(None), "logits", False),
    "kl-matching": (lambda _: detector.KLMatching(None), "logits", True),
    "knn": (lambda _: detector.KNN(None), "features", True),
    "nnguide": (lambda model: detector.NNGuide(None, _build_head(model)), "features", True),
    "mahalanobis": (lambda _: detector.Mahalanobis(None), "features", True),
    "relative-mahalanobis": (lambda _: detector.RMD(None), "features", True),
    "vim": (_build_vim, "features", True),
    "she": (lambda model: detector.SHE(None, _build_head(model)), "features", True),
    "fdbd": (lambda model: detector.fDBD(None, _build_head(model)), "features", True),
    "nci": (lambda model: detector.NCI(None, _build_head(model), alpha=1e-4), "features", True),
    "react": (lambda model: detector.ReAct(None, _build_pooled_head(model)), "feature_maps", True),
    **{variant: (partial(_build_ash, variant), "feature_maps", False) for variant in ("ash-p", "ash-b", "ash-s")},
    "scale": (lambda model: detector.SCALE(None, _build_pooled_head(model), 0.85), "feature_maps", False),
    "dice": (lambda model: detector.DICE(None, *_get_head_parameters(model), 0.9), "features", True),
}
# The settings that pytorch-ood uses, where osrbench's defaults follow the data.
_SETTINGS = {"knn": ":k=50", "nnguide": ":k=10", "mahalanobis": ":shrinkage=0", "relative-mahalanobis": ":shrinkage=0"}
PEER_RULES = {
    name + _SETTINGS.get(name, ""): partial(_run_detector, *arguments) for name, arguments in _DETECTORS.items()
}
