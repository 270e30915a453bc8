"""The ground truth of the evaluated samples, and the subsets for which results are reported."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from osrbench.errors import DataFormatError
from osrbench.splits import Split
from osrbench.splits.split import subsample_balanced_indices
from osrbench.utils.arrays import Array

NO_CLASS = -1
CATEGORY_PREFIX = "subset:"
UNLABELLED_CLASS_NAME = "unknown"  # Pools the unknown samples whose class is not given.


class ResultSubset(NamedTuple):
    """The indices of the known and the unknown samples behind one row of results."""

    known: Array
    unknown: Array


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """What each evaluated sample is.

    Attributes:
        samples: The columns `id` and `hop` (0 if known); `class_id` and, in a run, `name` if `has_labels`; and
            `position`, the index in the source's order, if `is_balanced`. A column `subset:NAME` is 1 for the unknown
            samples of a category that is reported separately.
        has_labels: Whether the samples' classes are given.
        is_balanced: Whether each hop is subsampled to equally many known and unknown samples.
    """

    samples: pd.DataFrame
    has_labels: bool = True
    is_balanced: bool = False

    @classmethod
    def from_stored_table(cls, samples: pd.DataFrame) -> "GroundTruth":
        """Restore the ground truth from a stored table, which holds only the columns that apply."""
        return cls(samples, has_labels="class_id" in samples, is_balanced="position" in samples)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def ids(self) -> "pd.Series[str]":
        """The sample ids."""
        return self.samples["id"]

    @property
    def is_known(self) -> Array:
        """A mask of the samples of known classes."""
        return (self.samples["hop"] == 0).to_numpy()

    @property
    def class_ids(self) -> Array:
        """Each sample's class. It requires `has_labels`."""
        return self.samples["class_id"].to_numpy()

    @property
    def category_columns(self) -> list[str]:
        """The columns that mark categories of unknown samples."""
        return [column for column in self.samples.columns if column.startswith(CATEGORY_PREFIX)]

    def get_sampled_classes(self, indices: Array) -> Array | None:
        """Return the classes of these samples, or None if none is given."""
        if not self.has_labels:
            return None
        class_ids = self.class_ids[indices]
        is_one_class = (class_ids == class_ids[0]).all()
        if is_one_class and "name" in self.samples and self.samples["name"].iloc[indices[0]] == UNLABELLED_CLASS_NAME:
            return None
        return np.asarray(class_ids)

    def without_names(self) -> "GroundTruth":
        """Drop the class names, which leaderboards do not store."""
        return GroundTruth(self.samples.drop(columns="name"), self.has_labels, self.is_balanced)

    def get_result_subsets(self) -> dict[str, ResultSubset]:
        """Return "all", and one subset for each category and, if there is a taxonomy, for each hop."""
        hops = self.samples["hop"].to_numpy()
        known, unknown = np.flatnonzero(hops == 0), np.flatnonzero(hops)
        for role, indices in (("known", known), ("unknown", unknown)):
            if not len(indices):
                raise DataFormatError(
                    f"There are no {role} samples, and an evaluation needs both known and unknown ones."
                )
        subsets = {"all": ResultSubset(known, unknown)}
        for column in self.category_columns:
            subsets[column.removeprefix(CATEGORY_PREFIX)] = ResultSubset(known, np.flatnonzero(self.samples[column]))
        present_hops = (np.flatnonzero(np.bincount(hops)[1:]) + 1).tolist()
        if self.is_balanced:
            source_order = np.argsort(self.samples["position"].to_numpy(), kind="stable")
            for hop in present_hops:
                hop_known, hop_unknown = subsample_balanced_indices(hops[source_order], hop)
                subsets[f"hop-{hop}"] = ResultSubset(source_order[hop_known], source_order[hop_unknown])
        elif present_hops != [1]:
            for hop in present_hops:
                subsets[f"hop-{hop}"] = ResultSubset(known, np.flatnonzero(hops == hop))
        return subsets


def is_ground_truth_column(name: str) -> bool:
    """Return whether a column of a stored table belongs to `GroundTruth.samples`."""
    return name in ("id", "class_id", "hop", "name", "position") or name.startswith(CATEGORY_PREFIX)


def get_ground_truth(split: Split, subset: str = "test", *, balanced: bool = False) -> GroundTruth:
    """Return the ground truth of one subset in order of id, without the samples of omitted classes."""
    samples = split.subset(subset)
    names = split.get_class_names().astype("category").loc[samples["class_id"]].array
    table = samples[["id", "class_id"]].assign(hop=split.get_sample_hops(samples), name=names)
    if balanced:
        table = table.join(samples["position"])
    table = table.dropna().astype({"hop": "int64"}).sort_values("id", ignore_index=True)
    unknown_count = (table["hop"] > 0).sum()
    for name, class_ids in split.get_unknown_categories().items():
        is_member = table["class_id"].isin(class_ids)
        if 0 < is_member.sum() < unknown_count:
            table[CATEGORY_PREFIX + name] = is_member.astype("int8")
    return GroundTruth(table, is_balanced=balanced)
