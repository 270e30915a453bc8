"""GGR as the trainer's gradient strategy."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.methods.base import Batch, Columns, Losses, Method, register
from osrbench.methods.ggr.rectifier import GGR, MAX_SUBSPACE_DIM, MODES, PROJECTION_MODES, SUBSPACE_MODES
from osrbench.methods.ggr.subspace import BASES
from osrbench.methods.gradient_strategy import GradientStrategy
from osrbench.settings import Settings, bounded, one_of
from osrbench.tasks import OSSL

CONFLICT_TOLERANCE = 1e-4  # A cosine above its negative is rounding error, and not a conflict.
MODES_BY_SETTING = {"strength": PROJECTION_MODES, "subspace_dim": SUBSPACE_MODES, "basis": SUBSPACE_MODES}


@dataclass(frozen=True)
class GGRSettings(Settings):
    """The settings of GGR. `GGR` documents `mode`, `strength`, `subspace_dim` and `basis`.

    Attributes:
        base: The method whose gradients are rectified.
        scope: The parameters to rectify: the backbone with its closed-set classifier, the method's heads, or all.
    """

    base: str = "iomatch"
    mode: str = one_of(*MODES)
    scope: str = one_of("backbone", "head", "all")
    strength: float = bounded(1.0, 0)
    subspace_dim: int = bounded(10, 1, MAX_SUBSPACE_DIM)
    basis: str = one_of(*BASES)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, modes in MODES_BY_SETTING.items():
            if self.mode not in modes and getattr(self, name) != getattr(GGRSettings, name):
                raise ConfigError(f"{name} has no effect with mode={self.mode}; it is for {' and '.join(modes)}.")


@register("ggr")
class GGRStrategy(GradientStrategy):
    """Geometric gradient rectification on a base method, by default IOMatch (Chen et al., 2026)."""

    task: ClassVar = OSSL.name
    defaults: ClassVar = GGRSettings()
    settings: GGRSettings

    def __init__(self, settings: GGRSettings, method: Method) -> None:
        super().__init__(settings, method)
        if len(method.streams()) < 2:
            raise ConfigError(f"{settings.base} has no auxiliary loss for GGR to rectify; choose another base.")
        backbone_parameters = set(method.network.parameters())
        all_parameters = set(method.parameters())
        scopes = {"backbone": backbone_parameters, "head": all_parameters - backbone_parameters, "all": all_parameters}
        if not scopes[settings.scope]:
            raise ConfigError(f"{settings.base} adds no head to the network; choose another scope.")
        self.rectifier = GGR(
            method.parameters(),
            mode=settings.mode,
            subspace_dim=settings.subspace_dim,
            scope=scopes[settings.scope],
            strength=settings.strength,
            basis=settings.basis,
        )
        # Shape (epoch, statistic, before or after rectification). The statistics are the number of steps, the number of
        # conflicts, and the sums of the cosine and of the opposing inner product.
        self.totals = torch.zeros(method.context.epochs, 4, 2, device=method.network.classifier.weight.device)

    @override
    def backward(self, losses: Losses, batch: Batch) -> None:
        if batch.epoch < self.method.warmup_epochs:
            super().backward(losses, batch)
            return
        self.rectifier.backward(losses.supervised, losses.auxiliary)
        inner_products, cosines = self.rectifier.alignment
        statistics = torch.stack(
            [torch.ones_like(cosines), cosines < -CONFLICT_TOLERANCE, cosines, (-inner_products).relu()]
        )
        self.method.log(gradient_cosine=cosines[0])
        self.totals.index_add_(0, batch.clock.epoch[None], statistics[None].to(self.totals.dtype))

    @override
    def get_phase(self, step: int, epoch: int) -> Hashable:
        # The released basis is a new tensor at each step, so its steps cannot be replayed.
        unique_step = step if self.settings.basis == "released" else None
        return epoch >= self.method.warmup_epochs, unique_step

    @override
    def get_log(self) -> Columns:
        """Return each epoch's fraction of conflicting steps and mean cosine, and the opposition accumulated so far."""
        totals = self.totals.double().cpu().numpy()
        epochs = np.flatnonzero(totals[:, 0, 0])
        steps, conflicts, cosines, opposition = totals[epochs].transpose(1, 2, 0)
        curves = {"conflicts": conflicts / steps, "cosine": cosines / steps, "opposition": opposition.cumsum(axis=1)}
        log = {"epoch": epochs, "steps": steps[0].astype(int)}
        for name, (before, after) in curves.items():
            log[f"{name}_before"] = before
            log[f"{name}_after"] = after
        return log

    @override
    def state_dict(self) -> dict[str, Tensor]:
        return {"totals": self.totals, **self.rectifier.state_dict()}

    @override
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.totals.copy_(state["totals"])
        self.rectifier.load_state_dict({key: value for key, value in state.items() if key != "totals"})
