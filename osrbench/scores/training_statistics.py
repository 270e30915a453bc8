"""The training outputs that rules are fitted on, with the statistics that several rules share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from tqdm import tqdm

from osrbench.errors import DataFormatError, RuleNotApplicableError
from osrbench.scores.backend import NUMPY_BACKEND, ArrayBackend
from osrbench.scores.chunks import MATMUL_ROWS, map_matrix, map_tasks
from osrbench.scores.eigenbasis import Eigenbasis
from osrbench.scores.inputs import ScoreInputs, check_nonzero_norms
from osrbench.scores.knn_search import ExactKNNIndex, NeighborBank
from osrbench.scores.linear_head import DeviceHead, HeadLogits, LinearHead
from osrbench.scores.math import log_sum_exp
from osrbench.utils.arrays import (
    Array,
    ArrayLike,
    as_finite_array,
    as_label_array,
    check_consistent_length,
    group_indices,
)
from osrbench.utils.progress import get_progress_options

T = TypeVar("T")

BLOCK_ELEMENTS = 1 << 22


class LogitSummary(NamedTuple):
    """The index and value of each sample's largest logit, and its energy. Each has the shape (N,)."""

    predicted_columns: Array
    max_logits: Array
    energies: Array


@dataclass(frozen=True, eq=False)
class TrainingStatistics:
    """Outputs for N labelled training samples. Each statistic is computed on first use.

    Attributes:
        matrices: Any of `logits` and `features`, each with N rows.
        labels: Each sample's class, shape (N,).
        head: The linear layer from features to logits.
        normalize: Whether the feature statistics are those of unit-norm features.
        backend: Where the matrix products run.
        is_borrowed: Whether the caller may modify the matrices later, so that a rule must not keep them.
        cache: Intermediate results that rules share, under keys of their choice.
    """

    matrices: dict[str, Array]
    labels: Array | None = None
    head: LinearHead | None = None
    normalize: bool = False
    backend: ArrayBackend = NUMPY_BACKEND
    is_borrowed: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @classmethod
    def from_arrays(
        cls,
        *,
        features: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> "TrainingStatistics":
        """Validate and convert the arguments of `Rule.fit`."""
        arrays = {
            key: as_finite_array(values, key, 2)
            for key, values in (("features", features), ("logits", logits))
            if values is not None
        }
        if labels is not None:
            arrays["labels"] = as_label_array(labels, "labels")
        check_consistent_length(**arrays)
        label_array = arrays.pop("labels", None)
        if not all(matrix.size for matrix in arrays.values()):
            raise DataFormatError("A rule cannot be fitted on no samples; give the outputs for the training set.")
        head = None if weight is None else LinearHead.from_arrays(weight, bias)
        return cls(arrays, label_array, head, is_borrowed=True)

    def __len__(self) -> int:
        return len(next(iter(self.matrices.values())))

    def has_input(self, name: str) -> bool:
        """Return whether "logits", "features", "labels" or "head" is available."""
        if name in ("labels", "head"):
            return getattr(self, name) is not None
        if name == "logits" and "features" in self.matrices and self.head is not None:
            return True
        return name in self.matrices

    def get_head(self) -> LinearHead:
        """Return the head, for a rule that lists it in `learns_from`."""
        assert self.head is not None
        return self.head

    @property
    def features(self) -> Array:
        """Shape (N, feature_dim), in the outputs' dtype and not normalized."""
        return self.matrices["features"]

    @cached_property
    def logits(self) -> Array:
        """Shape (N, n_classes). They are computed by the head if the outputs have none."""
        return self.logit_rows[:]

    @cached_property
    def logit_rows(self) -> Array | HeadLogits:
        """Like `logits`, but only for indexing by rows, so that the head need not compute all of them at once."""
        if "logits" in self.matrices:
            return self.matrices["logits"]
        return HeadLogits(self.features, self.get_head(), self.backend)

    @cached_property
    def logit_summary(self) -> LogitSummary:
        """What rules need of every sample's logits, from one pass."""

        def summarize_chunk(inputs: ScoreInputs) -> Array:
            return np.column_stack([inputs.predicted_columns, inputs.max_logits, log_sum_exp(inputs.logits)])

        columns, max_logits, energies = map_matrix(summarize_chunk, "logits", self.logit_rows).T
        return LogitSummary(columns.astype(np.int64), max_logits, energies)

    @cached_property
    def device_head(self) -> DeviceHead:
        """The head on the backend."""
        return DeviceHead(self.get_head(), self.backend)

    @cached_property
    def normalized(self) -> "TrainingStatistics":
        """The statistics of the same samples with unit-norm features."""
        statistics = replace(self, normalize=True)
        vars(statistics)["feature_norms"] = self.feature_norms
        return statistics

    @cached_property
    def feature_norms(self) -> Array:
        """Shape (N,), all positive."""
        check_nonzero_norms(self._norms, np.arange(len(self)))
        return self._norms

    def get_neighbor_index(self, *, normalize: bool) -> ExactKNNIndex:
        """Return the index that all rules share, for unit-norm features or for the original ones."""
        key = ("neighbor_index", normalize)
        if key not in self.cache:
            if normalize:
                check_nonzero_norms(self._norms, np.arange(len(self)))
            self.cache[key] = ExactKNNIndex(self._neighbor_bank, normalize=normalize)
        return cast(ExactKNNIndex, self.cache[key])

    @cached_property
    def predicted_columns(self) -> Array:
        """The index of the largest logit, shape (N,)."""
        if "logits" in self.matrices:
            return np.asarray(self.logits.argmax(axis=1))
        return self.logit_summary.predicted_columns

    @cached_property
    def mean(self) -> Array:
        """The mean feature, shape (feature_dim,)."""
        if self.labels is not None:
            return np.asarray(np.bincount(self.class_indices) @ self.class_means / len(self))
        return np.asarray(sum(map_tasks(self._sum_features, self._list_blocks())) / len(self))

    @cached_property
    def class_indices(self) -> Array:
        """Each sample's class, numbered from 0 in the labels' sorted order."""
        assert self.labels is not None
        try:
            return np.unique(self.labels, return_inverse=True)[1]
        except TypeError as error:
            raise DataFormatError("labels mixes numbers and strings; use one type.") from error

    @cached_property
    def class_size(self) -> float | None:
        """The median number of samples in a class. Without labels it is their mean for each logit, or else None."""
        if self.labels is not None:
            return float(np.median(np.bincount(self.class_indices)))
        if "logits" in self.matrices:
            return len(self) / int(self.matrices["logits"].shape[1])
        return None if self.head is None else len(self) / len(self.head.weight)

    @cached_property
    def class_means(self) -> Array:
        """Shape (n_classes, feature_dim)."""
        groups = group_indices(self.class_indices)
        return np.stack(self.map_groups(lambda rows: self._sum_features(rows) / len(rows), groups))

    @cached_property
    def within_class_covariance(self) -> Array:
        """The covariance about the class means, shape (feature_dim, feature_dim)."""
        return self._compute_covariance(self.class_means, self.class_indices)

    @cached_property
    def within_class_basis(self) -> Eigenbasis:
        """The eigenvectors of `within_class_covariance`, about the mean of the class means."""
        center = self.class_means.mean(axis=0)
        return Eigenbasis(self.within_class_covariance, center, self.backend, normalize=self.normalize)

    @cached_property
    def total_basis(self) -> Eigenbasis:
        """The eigenvectors of `covariance`, about the mean."""
        return Eigenbasis(self.covariance, self.mean, self.backend, normalize=self.normalize)

    @cached_property
    def covariance(self) -> Array:
        """The covariance about the overall mean, shape (feature_dim, feature_dim)."""
        if self.labels is None:
            return self._compute_covariance(self.mean[None], np.zeros(len(self), np.int64))
        # The law of total covariance avoids another pass over the samples.
        class_weights = np.sqrt(np.bincount(self.class_indices) / len(self))
        weighted_offsets = (self.class_means - self.mean) * class_weights[:, None]
        return np.asarray(self.within_class_covariance + weighted_offsets.T @ weighted_offsets)

    def get_correct_indices_by_class(self, min_count: int, hint: str = "remove the rule") -> list[Array]:
        """Return each logit column's correctly classified samples, after checking that there are `min_count`."""
        assert self.labels is not None
        column_count = self.logit_rows.shape[1]
        labels_are_columns = np.isin(self.labels, np.arange(column_count)).all()
        if not labels_are_columns and self.class_indices.max() + 1 != column_count:
            raise RuleNotApplicableError(
                f"labels must be column indices of the {column_count:,} logits, or name as many classes."
            )
        true_columns = self.labels if labels_are_columns else self.class_indices
        correct_indices = np.flatnonzero(self.predicted_columns == true_columns)
        correct_columns = self.predicted_columns[correct_indices]
        counts = np.bincount(correct_columns, minlength=column_count)
        if counts.min() < min_count:
            raise RuleNotApplicableError(
                f"The class in logit column {counts.argmin()} has {counts.min()} correctly classified fit samples, "
                f"and the rule needs {min_count}; {hint}."
            )
        return [correct_indices[rows] for rows in group_indices(correct_columns)]

    def map_groups(self, function: Callable[[Array], T], groups: Sequence[Array]) -> list[T]:
        """Apply `function` to each group of row indices, on all cores if there are many values."""
        if max(matrix.size for matrix in self.matrices.values()) < BLOCK_ELEMENTS:
            return [function(rows) for rows in groups]
        options = get_progress_options("fitting", "class", leave=False)
        return list(tqdm(map_tasks(function, groups), total=len(groups), **options))

    @cached_property
    def _norms(self) -> Array:
        return map_matrix(lambda inputs: inputs.feature_norms, "features", self.features)

    @cached_property
    def _neighbor_bank(self) -> NeighborBank:
        return NeighborBank(self.features.copy() if self.is_borrowed else self.features, self._norms, self.backend)

    def _list_blocks(self) -> list[slice]:
        block_size = max(MATMUL_ROWS, BLOCK_ELEMENTS // self.features.shape[1])
        return [slice(start, start + block_size) for start in range(0, len(self), block_size)]

    def _sum_features(self, rows: Array | slice) -> Array:
        if self.normalize:
            return np.asarray((self.features[rows] / self.feature_norms[rows, None]).sum(axis=0))
        return np.asarray(self.features[rows].sum(axis=0, dtype=float))

    def _compute_covariance(self, centers: Array, center_indices: Array) -> Array:
        backend = self.backend
        device_centers = backend.to_device(centers)
        scatter = backend.to_device(np.zeros((centers.shape[1], centers.shape[1])))
        for rows in tqdm(self._list_blocks(), **get_progress_options("covariance", "block", leave=False)):
            block = backend.to_device(self.features[rows])
            if self.normalize:
                block = block / backend.to_device(self.feature_norms[rows, None])
            residuals = backend.xp.take(device_centers, backend.to_device(center_indices[rows]), axis=0)
            residuals -= block
            scatter += residuals.T @ residuals
        return backend.to_numpy(scatter) / len(self)
