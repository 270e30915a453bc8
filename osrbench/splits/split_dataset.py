"""A PyTorch dataset over one subset of a split."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from osrbench.data import Source
from osrbench.utils.arrays import Array


class SplitDataset(Dataset[tuple[Any, int]]):
    """Yields (image, label) pairs. Create it with `torch_dataset`.

    Attributes:
        ids: Each sample's id.
        labels: Each sample's logit column, or -1.
    """

    def __init__(self, source: Source, ids: list[str], labels: Array, transform: Callable[[Any], Any] | None) -> None:
        self.source = source
        self.ids = ids
        self.labels = labels
        self.transform = transform or to_tensor

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(self.source.load_image(self.ids[index])), int(self.labels[index])
