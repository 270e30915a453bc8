"""One subset's samples as a method sees them, and the interfaces that supply their views."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from osrbench.data import Source
from osrbench.features.exported_model import EvalTransform
from osrbench.splits import Split
from osrbench.splits.datasets import NO_LABEL
from osrbench.splits.label_space import LabelSpace
from osrbench.utils.arrays import Array

EVAL_VIEW = "plain"  # The deterministic view.


class SampleStore(ABC):
    """Supplies network inputs for a fixed list of samples, on one device.

    Attributes:
        elements_per_sample: The number of values in one sample's view, which determines batch sizes.
        min_batch_size: The number of samples below which prediction is inefficient.
    """

    elements_per_sample: int
    min_batch_size: int = 1

    @abstractmethod
    def get_random_value_count(self, view: str) -> int:
        """Return the number of random values that one sample needs for `view`."""

    @abstractmethod
    def get_view(self, view: str, indices: Array, random_values: Array) -> Tensor:
        """Return the inputs for the samples at `indices`, given a row of uniform random values for each."""

    def prefetch(self, view: str, indices: Array) -> None:  # noqa: B027
        """Start loading samples that will be requested next."""


class InputConfig(ABC):
    """Describes the inputs of a recipe's network.

    Attributes:
        views: The names of the views that a method may request, in addition to `EVAL_VIEW`.
    """

    views: Collection[str]

    @abstractmethod
    def load_store(
        self, source: Source, sample_ids: Sequence[str], views: Collection[str], device: torch.device
    ) -> SampleStore:
        """Create a store that supplies `views` and `EVAL_VIEW` for these samples."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Describe the inputs as JSON-serializable data, for stored files and cache keys."""

    @abstractmethod
    def get_eval_transform(self, source: Source) -> EvalTransform:
        """Return the preprocessing of one image of `source` for `EVAL_VIEW`, up to any frozen backbone."""

    def count_cached_copies(self, views: Collection[str]) -> int:
        """Return the number of fixed copies of an image behind `views`, or 0 if each view is drawn anew."""
        return 0

    def announce_caching(  # noqa: B027
        self, source: Source, requests: Iterable[tuple[Sequence[str], Collection[str]]], device: torch.device
    ) -> None:
        """Log the time and the disk space that caching will take, for each list of sample ids with its views.

        Raises:
            ConfigError: If there is too little disk space.
        """


@dataclass(frozen=True)
class SubsetDataset:
    """One subset of a split.

    Attributes:
        store: Supplies the samples' views.
        labels: Each sample's logit column, or -1, on the training device.
        sampling_indices: Each sample's index, as often as the split repeats it.
    """

    store: SampleStore
    labels: Tensor
    sampling_indices: Array

    @classmethod
    def load(
        cls,
        source: Source,
        split: Split,
        subset: str,
        inputs: InputConfig,
        views: Collection[str],
        label_space: LabelSpace,
        device: torch.device,
    ) -> "SubsetDataset":
        """Load a subset. Only the labelled subset gets its labels, so no method can see the others'."""
        samples = split.subset(subset)
        if subset == "labelled":
            labels = label_space.get_columns(samples["class_id"].to_numpy())
        else:
            labels = np.full(len(samples), NO_LABEL)
        store = inputs.load_store(source, samples["id"].tolist(), views, device)
        return cls(store, torch.from_numpy(labels).to(device), np.repeat(np.arange(len(samples)), samples["repeats"]))

    @property
    def device(self) -> torch.device:
        """The device on which views are returned."""
        return self.labels.device

    def __len__(self) -> int:
        return len(self.labels)
