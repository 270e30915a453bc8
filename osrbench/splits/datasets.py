"""A split as PyTorch or Hugging Face datasets, for users' own training code."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from osrbench.data import Source
from osrbench.errors import DataFormatError, make_unknown_name_error
from osrbench.splits.split import Split, as_split
from osrbench.utils.arrays import Array
from osrbench.utils.filesystem import PathLike

if TYPE_CHECKING:
    from osrbench.splits.split_dataset import SplitDataset

NO_LABEL = -1


def torch_dataset(
    split: Split | PathLike, subset: str, data: PathLike | None = None, transform: Callable[[Any], Any] | None = None
) -> "SplitDataset":
    """Wrap one subset as a PyTorch dataset.

    Args:
        split: A split or its directory.
        subset: "labelled", "unlabelled", "val" or "test".
        data: Where the images are. The default is where they were when the split was built.
        transform: Applied to each Pillow image. The default converts it to a float tensor.

    Returns:
        A dataset of (image, label) pairs, with the samples' ids in `.ids`. A label is the class's index among the known
        classes, which is the order that logits need. It is -1 for an unknown class and in the unlabelled subset.

    Raises:
        InputError: If the split has no such subset, or its images are not found.
    """
    from osrbench.splits.split_dataset import SplitDataset

    split = as_split(split)
    samples = _expand_subset(split, subset)
    source = _open_source(split, data, samples["id"].iloc[0])
    return SplitDataset(source, samples["id"].tolist(), _get_visible_labels(split, samples), transform)


def dataset_dict(split: Split | PathLike, data: PathLike | None = None) -> Any:
    """Wrap every subset as a Hugging Face dataset.

    Args:
        split: A split or its directory.
        data: Where the images are. The default is where they were when the split was built.

    Returns:
        A `datasets.DatasetDict` with the columns `id`, `image`, `label` (as in `torch_dataset`), `class_id` and `hop`.
        The last three are -1 in the unlabelled subset.

    Raises:
        InputError: If the split lists no samples, or its images are not found.
    """
    import datasets

    split = as_split(split)
    known_classes = split.classes[split.classes["role"] == "known"]
    name_column = "name" if "name" in known_classes and known_classes["name"].is_unique else "id"
    features = datasets.Features(
        {
            "id": datasets.Value("string"),
            "image": datasets.Image(),
            "label": datasets.ClassLabel(names=known_classes[name_column].astype(str).tolist()),
            "class_id": datasets.Value("int64"),
            "hop": datasets.Value("int64"),
        }
    )
    source = _open_source(split, data, _expand_subset(split, "test")["id"].iloc[0])
    subsets = {}
    for subset in split.counts()["samples"]:
        samples = _expand_subset(split, subset)
        files = [source.get_image_file(sample_id) for sample_id in samples["id"].tolist()]
        is_hidden = subset == "unlabelled"
        columns = {
            "id": samples["id"].tolist(),
            "image": [str(file.absolute()) if isinstance(file, Path) else file for file in files],
            "label": _get_visible_labels(split, samples),
            "class_id": np.where(is_hidden, NO_LABEL, samples["class_id"].to_numpy(np.int64)),
            "hop": np.where(is_hidden, NO_LABEL, split.get_sample_hops(samples).to_numpy(np.int64)),
        }
        subsets[subset] = datasets.Dataset.from_dict(columns, features)
    return datasets.DatasetDict(subsets)


def _get_visible_labels(split: Split, samples: pd.DataFrame) -> Array:
    labels = pd.Index(split.class_ids("known")).get_indexer(pd.Index(samples["class_id"]))
    return np.where(samples["subset"] == "unlabelled", NO_LABEL, labels)


def _expand_subset(split: Split, subset: str) -> pd.DataFrame:
    """Return a subset's rows, each as often as `repeats` says, without the omitted classes."""
    samples = split.subset(subset)
    if samples.empty:
        raise make_unknown_name_error("subset", subset, split.counts()["samples"])
    samples = samples[split.get_sample_hops(samples).notna()]
    return samples.loc[samples.index.repeat(samples["repeats"])]


def _open_source(split: Split, data: PathLike | None, example_id: str) -> Source:
    """Open the source and look for one image, so that a wrong directory fails here and not in a worker process."""
    source = split.open(data)
    file = source.get_image_file(example_id)
    if isinstance(file, Path) and not file.is_file():
        raise DataFormatError(f"{file} does not exist; name the directory that holds the split's images with `data`.")
    return source
