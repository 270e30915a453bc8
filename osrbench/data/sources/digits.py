"""scikit-learn's handwritten digits, the dataset of the demonstration protocols."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from typing_extensions import override

from osrbench.data.array_source import ArrayDataset, ArraySource, ArraySubset
from osrbench.data.source import DatasetIndex, register
from osrbench.tasks import TaskSpec

TEST_SIZE = 500
MAX_PIXEL_VALUE = 16
CLASS_COUNT = 10

Pairing = list[tuple[int, int]]


@register("digits")
@dataclass(frozen=True)
class Digits(ArraySource):
    """scikit-learn's 1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, 1998).

    There is no official test set, so one stratified partition is fixed. Positions run over all 1,797 images.
    """

    location_fields: ClassVar = ()

    @override
    def load_dataset(self) -> ArrayDataset:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split

        digits = load_digits()
        images = np.rint(digits.images[:, None] * (255 / MAX_PIXEL_VALUE)).astype(np.uint8)
        partition = train_test_split(
            np.arange(len(images)), test_size=TEST_SIZE, stratify=digits.target, random_state=0
        )
        subsets = {
            name: ArraySubset(images[positions], digits.target[positions], positions)
            for name, positions in zip(("train", "test"), map(np.sort, partition), strict=True)
        }
        return ArrayDataset([str(name) for name in digits.target_names], subsets)

    @override
    def get_semi_supervised_classes(self, count: int | None, correlated: bool) -> list[int] | None:
        return super().get_semi_supervised_classes(count, correlated) or list(range(count or 6))

    @override
    def get_discovery_classes(self, count: int | None) -> list[int] | None:
        return list(range(count or 5))

    @override
    def get_lineages(self) -> Mapping[str, Sequence[str]]:
        """Pair the digits so that the summed distance between partners' mean training images is minimal."""
        train = self.dataset.subsets["train"]
        mean_images = [train.images[train.labels == digit].mean(axis=0) for digit in range(CLASS_COUNT)]

        def compute_cost(pairing: Pairing) -> float:
            return float(sum(np.linalg.norm(mean_images[first] - mean_images[second]) for first, second in pairing))

        pair_names = {}
        for first, second in min(_iter_pairings(range(CLASS_COUNT)), key=compute_cost):
            pair_names[first] = pair_names[second] = f"{first} and {second}"
        return {"lookalikes": [pair_names[digit] for digit in range(CLASS_COUNT)]}

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        index = super().load_index(task)
        if not index.ranks:
            return index
        note = "The tree is derived from the training images, and is not a taxonomy: it pairs digits that look alike."
        return replace(index, notes=[note])


def _iter_pairings(items: Sequence[int]) -> Iterator[Pairing]:
    if not items:
        yield []
    for partner in items[1:]:
        for remaining_pairs in _iter_pairings([item for item in items[1:] if item != partner]):
            yield [(items[0], partner), *remaining_pairs]
