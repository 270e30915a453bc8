"""A user's images as a Hugging Face dataset."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.custom_dataset import CustomSource
from osrbench.data.huggingface import (
    find_image_column,
    get_cell_image,
    hash_image_columns,
    load_splits,
    resolve_revision,
)
from osrbench.data.image_folder import infer_split_directories
from osrbench.data.image_io import ImageFile
from osrbench.data.source import DatasetIndex, Source, register
from osrbench.data.sources.cifar import Cifar10, Cifar100
from osrbench.errors import ConfigError, DataFormatError, format_list, make_unknown_name_error
from osrbench.utils.table_reader import mask_missing_values
from osrbench.utils.text import normalize_name

_SCALAR_LABEL_TYPES = ("string", "integer", "floating", "categorical", "empty")


@register("hub")
@dataclass(frozen=True)
class HuggingFaceSource(CustomSource):
    """Your own images, as a dataset on the Hugging Face hub or in local Parquet files.

    Attributes:
        config: The dataset's configuration.
        label_column: The column that holds the classes.
        revision: The hub's commit, branch or tag. A split stores the commit.
        content_hash: The hash that the images must have, which a split stores.
    """

    config: str | None = None
    label_column: str | None = None
    revision: str | None = None
    content_hash: str | None = None

    location_fields: ClassVar = ("data", "config", "revision", "content_hash")

    @override
    def resolve_canonical_source(self) -> Source:
        """Read a copy of CIFAR, given without other options, as CIFAR, whose ids follow the official order."""
        if self == HuggingFaceSource(self.data):
            for cifar in (Cifar10(self.data), Cifar100(self.data)):
                if cifar.matches_hub_splits(self._splits):
                    return cifar
        return self

    @override
    def get_location(self) -> dict[str, str]:
        pins = {"revision": self._commit, "content_hash": hash_image_columns(self._image_columns)}
        return super().get_location() | {name: value for name, value in pins.items() if value}

    @override
    def get_image_file(self, sample_id: str) -> ImageFile:
        split_name, _, row = sample_id.rpartition("/")
        if split_name not in self._image_columns or int(row) >= len(self._image_columns[split_name]):
            raise DataFormatError(f"{self.data} has no sample {sample_id}; check `data` against the split.")
        return get_cell_image(self._image_columns[split_name][int(row)])

    @override
    def scan_dataset(self) -> DatasetIndex:
        reference_split = self._splits.get("train", next(iter(self._splits.values())))
        label_column = self._find_label_column(reference_split)
        class_names = getattr(reference_split.features[label_column], "names", None)
        tables = {name: self._read_samples(name, label_column, class_names) for name in self._splits}
        labelled_splits = [name for name, table in tables.items() if table["label"].notna().any()]
        parts = infer_split_directories(labelled_splits) or dict.fromkeys(labelled_splits, "train")
        if not parts:
            raise DataFormatError(f"{self.data} has no labels under {label_column!r}; name another `label_column`.")
        skipped = {f"{name}/": "it is not a labelled training or test set" for name in tables if name not in parts}

        samples = pd.concat([tables[name].assign(part=part) for name, part in parts.items()], ignore_index=True)
        skipped |= dict.fromkeys(samples["id"][samples["label"].isna()], "it has no label")
        samples = samples.dropna(subset="label").reset_index(drop=True)
        if self.group_by and samples["group"].isna().any():
            ungrouped_ids = samples["id"][samples["group"].isna()]
            raise DataFormatError(f"{self.data} has no {self.group_by} for {format_list(ungrouped_ids)}; fill it in.")
        classes, class_ids = _encode_labels(samples["label"], class_names)
        samples = samples.drop(columns="label").assign(class_id=class_ids)
        if "test" not in parts.values():
            samples = samples.drop(columns="part")
        return DatasetIndex(classes, samples, skipped=skipped)

    @cached_property
    def _splits(self) -> dict[str, Any]:
        if self.data is None:
            raise ConfigError("Name the hub id or the Parquet files with `data`.")
        return load_splits(self.data, self.config, self._commit)

    @cached_property
    def _commit(self) -> str | None:
        return None if self.data is None or self.data.exists() else resolve_revision(self.data, self.revision)

    @cached_property
    def _image_columns(self) -> dict[str, Any]:
        columns = {name: split.data.column(find_image_column(split)) for name, split in self._splits.items()}
        if self.content_hash and hash_image_columns(columns) != self.content_hash:
            raise DataFormatError(
                f"The rows of {self.data} have changed or were reordered since the split was made, so its ids no "
                "longer name the same images; restore the data, or make the split again."
            )
        return columns

    def _find_label_column(self, split: Any) -> str:
        if self.label_column:
            if self.label_column not in split.column_names:
                raise make_unknown_name_error("column", self.label_column, split.column_names)
            return self.label_column
        candidates = [name for name in split.column_names if name.lower() in ("label", "labels")]
        if not candidates:
            candidates = [name for name, feature in split.features.items() if hasattr(feature, "names")]
        if len(candidates) != 1:
            raise ConfigError(
                f"Name the column that holds the classes with `label_column`: {format_list(split.column_names)}."
            )
        return str(candidates[0])

    def _read_samples(self, split_name: str, label_column: str, class_names: list[str] | None) -> pd.DataFrame:
        split = self._splits[split_name]
        if self.group_by and self.group_by not in split.column_names:
            raise make_unknown_name_error("column", self.group_by, split.column_names)
        positions = range(len(split))
        samples = pd.DataFrame({"id": [f"{split_name}/{position}" for position in positions], "position": positions})
        if label_column not in split.column_names:
            return samples.assign(label=None)
        if getattr(split.features[label_column], "names", None) != class_names:
            raise DataFormatError(
                f"The splits of {self.data} list different classes under {label_column!r}; make them agree."
            )
        if self.group_by:
            groups = split.data.column(self.group_by).to_pandas().astype("string")
            samples["group"] = mask_missing_values(groups).map(normalize_name)
        labels = split.data.column(label_column).to_pandas()
        if pd.api.types.infer_dtype(labels, skipna=True) not in _SCALAR_LABEL_TYPES:
            raise DataFormatError(f"{label_column!r} must hold one class for each image; name another `label_column`.")
        if labels.dtype.kind in "iuf":
            return samples.assign(label=labels.where(labels >= 0))  # The hub marks a hidden label as -1.
        return samples.assign(label=labels.astype("string").str.strip().replace("", None))


def _encode_labels(labels: "pd.Series[Any]", class_names: list[str] | None) -> tuple[pd.DataFrame, "pd.Series[int]"]:
    """Return the class table and each sample's class id. Integers are kept, and names are numbered in sorted order."""
    values = labels.infer_objects()
    if values.dtype.kind in "iuf" and (values % 1 == 0).all():
        distinct_ids = np.unique(values).astype(np.int64)
        names = [class_names[class_id] if class_names else str(class_id) for class_id in distinct_ids]
        return pd.DataFrame({"id": distinct_ids, "name": names}), values.astype(np.int64)
    class_ids, distinct_names = pd.factorize(labels.astype(str), sort=True)
    return pd.DataFrame({"id": range(len(distinct_names)), "name": distinct_names}), pd.Series(class_ids)
