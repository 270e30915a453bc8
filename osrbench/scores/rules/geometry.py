"""Rules that use a feature's position relative to the training features and the linear head."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from osrbench.errors import RuleNotApplicableError
from osrbench.scores.backend import ArrayBackend, DeviceArray
from osrbench.scores.base import Rule, register
from osrbench.scores.chunks import map_matrix
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import l2_norms, rowwise_dot
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import bounded
from osrbench.utils.arrays import Array


@register("feature-norm")
@dataclass(frozen=True)
class FeatureNorm(Rule):
    """The Euclidean norm of the feature vector."""

    needs: ClassVar = ("features",)

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return inputs.feature_norms


@register("vim")
@dataclass(frozen=True)
class ViM(Rule):
    """The energy minus the scaled residual outside the principal `dimensions`, by default half (Wang et al., 2022)."""

    dimensions: int | None = bounded(None, 0)
    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("features", "head")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        feature_dim = bank.features.shape[1]
        backend = bank.backend
        weight, bias = bank.get_head()
        origin = -np.linalg.pinv(weight) @ bias
        second_moment = bank.covariance + np.outer(bank.mean - origin, bank.mean - origin)
        eigenvalues, eigenvectors = map(backend.to_numpy, backend.xp.linalg.eigh(backend.to_device(second_moment)))
        rank = int((eigenvalues > eigenvalues[-1] * feature_dim * np.finfo(float).eps).sum())
        principal_dim = min(feature_dim, len(bank)) // 2 if self.dimensions is None else self.dimensions
        if principal_dim >= rank:
            raise RuleNotApplicableError(
                f"The fit features span {rank:,} dimensions, so {principal_dim:,} leave no residual; lower dimensions."
            )
        residual_basis = backend.to_device(np.ascontiguousarray(eigenvectors[:, : feature_dim - principal_dim]))
        compute_residuals = partial(_compute_residual_norms, backend, backend.to_device(origin), residual_basis)
        alpha = bank.logit_summary.max_logits.mean() / map_matrix(compute_residuals, "features", bank.features).mean()
        return {"dimensions": principal_dim, "compute_residuals": compute_residuals, "alpha": alpha}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return np.asarray(inputs.energy - self.fitted_state["alpha"] * self.fitted_state["compute_residuals"](inputs))


def _compute_residual_norms(
    backend: ArrayBackend, origin: DeviceArray, residual_basis: DeviceArray, inputs: ScoreInputs
) -> Array:
    residuals = (inputs.get_device_features(backend) - origin) @ residual_basis
    return backend.to_numpy(backend.xp.linalg.vector_norm(residuals, axis=1))


@register("she")
@dataclass(frozen=True)
class SHE(Rule):
    """The inner product with the predicted class's mean correctly classified feature (Zhang et al., 2023)."""

    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("logits", "features", "labels")

    @property
    @override
    def is_shift_invariant(self) -> bool:
        return True

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        groups = bank.get_correct_indices_by_class(1)
        patterns = bank.map_groups(lambda rows: bank.features[rows].mean(0, dtype=float), groups)
        return {"patterns": np.stack(patterns)}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        return rowwise_dot(inputs.features, self.fitted_state["patterns"][inputs.predicted_columns])


@register("fdbd")
@dataclass(frozen=True)
class FDBD(Rule):
    """The mean distance to the decision boundaries, divided by that to the training mean (Liu and Qin, 2024)."""

    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("features", "head")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        weight = bank.get_head().weight
        weight = weight - weight.mean(axis=0)
        squared_norms = rowwise_dot(weight, weight)
        squared_distances = squared_norms[:, None] + squared_norms - 2 * weight @ weight.T
        np.fill_diagonal(squared_distances, np.inf)
        if len(weight) < 2 or squared_distances.min() <= 1e-12 * squared_norms.max():
            raise RuleNotApplicableError(
                "The head needs two or more classes, no two with equal weights, to have decision boundaries."
            )
        return {"margin_weights": squared_distances**-0.5 / (len(weight) - 1), "mean": bank.mean}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        margins = inputs.max_logits[:, None] - inputs.logits
        boundary_distances = rowwise_dot(margins, self.fitted_state["margin_weights"][inputs.predicted_columns])
        return np.asarray(boundary_distances / l2_norms(inputs.features - self.fitted_state["mean"]))


@register("nci")
@dataclass(frozen=True)
class NCI(Rule):
    """The predicted class's weight along the centered feature, plus `alpha` times the L1 norm (Liu and Qin, 2025)."""

    alpha: float = bounded(1e-4, 0)
    needs: ClassVar = ("logits", "features")
    learns_from: ClassVar = ("features", "head")

    @override
    def learn(self, bank: TrainingStatistics) -> Mapping[str, Array]:
        return {"mean": bank.mean}

    @override
    def score_chunk(self, inputs: ScoreInputs) -> Array:
        centered = inputs.features - self.fitted_state["mean"]
        class_weights = self.fitted_state["head"].weight[inputs.predicted_columns]
        projections = rowwise_dot(class_weights, centered) / l2_norms(centered)
        return np.asarray(projections + self.alpha * inputs.feature_l1_norms)
