"""Base class of datasets that fit in memory."""

import io
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from typing_extensions import override

from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, Source
from osrbench.errors import DataFormatError
from osrbench.tasks import TaskSpec
from osrbench.utils.arrays import Array


class ArraySubset(NamedTuple):
    """One part of a dataset: uint8 images of shape (N, C, H, W), their labels and their indices in the source."""

    images: Array
    labels: Array
    positions: Array


class ArrayDataset(NamedTuple):
    """The class names, and the subsets by the prefix of their sample ids. All but "train" are for testing."""

    class_names: list[str]
    subsets: dict[str, ArraySubset]


@dataclass(frozen=True)
class ArraySource(Source):
    """An in-memory dataset, in which `train/398` is the id of the training sample at position 398."""

    requires_data: ClassVar = False

    @abstractmethod
    def load_dataset(self) -> ArrayDataset:
        """Load all images and labels."""

    def get_lineages(self) -> Mapping[str, Sequence[str]]:
        """Return each class's taxon by rank, from coarse to fine, for the tasks that use a hierarchy."""
        return {}

    @cached_property
    def dataset(self) -> ArrayDataset:
        """The result of `load_dataset`, loaded once."""
        return self.load_dataset()

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        lineages = self.get_lineages() if task.uses_hierarchy else {}
        tables = []
        for name, subset in self.dataset.subsets.items():
            columns = {
                "id": [f"{name}/{position}" for position in subset.positions.tolist()],
                "part": "train" if name == "train" else "test",
                "class_id": subset.labels,
                "position": subset.positions,
            }
            tables.append(pd.DataFrame(columns))
        class_names = self.dataset.class_names
        classes = pd.DataFrame({"id": range(len(class_names)), "name": class_names, **lineages})
        return DatasetIndex(classes, pd.concat(tables, ignore_index=True), tuple(lineages))

    @override
    def load_pixels(self, sample_ids: Sequence[str]) -> Array:
        return np.stack([self._get_pixels(sample_id) for sample_id in sample_ids])

    @override
    def decode_image(self, sample_id: str, min_size: int | None = None) -> Image.Image:
        return Image.fromarray(self._get_pixels(sample_id).transpose(1, 2, 0).squeeze())

    @override
    def get_fingerprint(self, sample_id: str) -> bytes:
        return self._get_pixels(sample_id).tobytes()

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        file = io.BytesIO()
        self.decode_image(sample_id).save(file, "PNG", compress_level=0)
        return file.getvalue()

    @cached_property
    def _pixels_by_id(self) -> dict[str, Array]:
        return {
            f"{name}/{position}": image
            for name, subset in self.dataset.subsets.items()
            for position, image in zip(subset.positions.tolist(), subset.images, strict=True)
        }

    def _get_pixels(self, sample_id: str) -> Array:
        if sample_id not in self._pixels_by_id:
            raise DataFormatError(f"The data has no sample {sample_id}; check `data` against the split.")
        return self._pixels_by_id[sample_id]
