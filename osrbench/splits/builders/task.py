"""The steps that the splits of all tasks share: the test set, the known classes, their hops and validation."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data import SOURCES, DatasetIndex, Source
from osrbench.errors import ConfigError, DataFormatError, format_list, make_unknown_name_error
from osrbench.settings import bounded
from osrbench.splits.builders.base import SplitBuilder
from osrbench.splits.hops import select_known_classes
from osrbench.splits.split import Split, build_class_table, build_sample_table
from osrbench.splits.stratify import stratified_group_holdout
from osrbench.splits.taxonomy import Taxonomy
from osrbench.splits.validation_classes import select_validation_classes
from osrbench.tasks import TaskSpec
from osrbench.utils.arrays import Array
from osrbench.utils.text import normalize_name

TEST_FRACTION = 0.2
VALIDATION_FRACTION = 0.1
KNOWN_FRACTION = 0.6


@dataclass(frozen=True)
class TaskSplitBuilder(SplitBuilder):
    """Base class of the builders. A subclass decides what its task may train on.

    Attributes:
        known: The number of known classes.
        unknown: The comma-separated names of the unknown classes.
        test_share: The fraction to test on, if the data has no test set.
        task: The task that the builder is for.
        always_holds_out_val: Whether known classes get a val subset even without `validation`.
    """

    known: int | None = bounded(None, 2)
    unknown: str | None = None
    test_share: float | None = bounded(None, 0, 0.9, strict=True)
    task: ClassVar[TaskSpec]
    always_holds_out_val: ClassVar[bool] = False

    @abstractmethod
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        """Select the samples to train on.

        Args:
            train: The rows of `DatasetIndex.samples` that are in neither the test nor the val subset.
            known_ids: The known classes, ascending.
            source: The dataset.

        Returns:
            The rows of `train` for "labelled" and, if the task has it, "unlabelled".
        """

    def get_conventional_classes(self, source: Source) -> list[int] | None:
        """Return the classes that the literature uses as known, or None to choose them by seed."""
        return source.get_default_known_classes(self.known)

    def select_validation_samples(self, candidates: pd.DataFrame) -> Array:
        """Return a mask of the training samples to hold out as val."""
        return stratified_group_holdout(candidates, VALIDATION_FRACTION, self.seed)

    @override
    def build(self, source: Source) -> Split:
        index = source.load_index(self.task)
        is_test_set_drawn = not index.has_test_set
        if is_test_set_drawn:
            is_test = stratified_group_holdout(index.samples, self.test_share or TEST_FRACTION, self.seed)
            index = replace(index, samples=index.samples.assign(part=np.where(is_test, "test", "train")))
        elif self.test_share:
            raise ConfigError(f"The data has a test set of its own; remove `test_share={self.test_share}`.")
        taxonomy = Taxonomy.from_classes(index.classes, index.ranks)
        known_mask = self._select_known_classes(source, index, taxonomy)
        return self.assemble_split(source, index, taxonomy, known_mask, is_test_set_drawn=is_test_set_drawn)

    def assemble_split(
        self,
        source: Source,
        index: DatasetIndex,
        taxonomy: Taxonomy,
        known_mask: Array,
        *,
        is_test_set_drawn: bool = False,
    ) -> Split:
        """Build the split for a mask of known classes. `is_test_set_drawn` is false for the source's own test set."""
        class_ids = index.classes["id"].to_numpy()
        # The validation unknowns are taken from the known classes, so that tuning never sees the test unknowns.
        validation_unknown_mask = np.zeros_like(known_mask)
        if self.validation:
            validation_unknown_mask = select_validation_classes(
                taxonomy, known_mask, _count_training_images(index), self.seed
            )
            known_mask = known_mask & ~validation_unknown_mask
        known_ids = class_ids[known_mask]
        validation_unknown_ids = class_ids[validation_unknown_mask]

        train = index.samples[index.samples["part"] == "train"]
        test = index.samples[index.samples["part"] == "test"]
        subsets = {}
        own_val = index.samples[index.samples["part"] == "val"]
        if len(own_val):
            subsets["val"] = own_val[own_val["class_id"].isin([*known_ids, *validation_unknown_ids])]
            train = train[~_shares_group_mask(train, subsets["val"])]
        elif self.validation or (self.always_holds_out_val and not source.has_published_training_set):
            candidates = train[train["class_id"].isin([*known_ids, *validation_unknown_ids])]
            subsets["val"] = candidates[self.select_validation_samples(candidates)]
            train = train[~_shares_group_mask(train, subsets["val"])]
        subsets = self.select_training_subsets(train, known_ids.tolist(), source) | subsets
        if is_test_set_drawn:  # Images of unknown classes that nothing trains on can be tested on as well.
            is_unused = ~train["class_id"].isin(known_ids) & ~_shares_group_mask(train, pd.concat(subsets.values()))
            test = pd.concat([test, train[is_unused]]).sort_index()
        subsets["test"] = test[~test["class_id"].isin(validation_unknown_ids)]
        for role, role_ids in (("known", known_ids), ("unknown", class_ids[~known_mask])):
            if not subsets["test"]["class_id"].isin(role_ids).any():
                raise DataFormatError(
                    f"No image of a {role} class is left to test on; add images, or use smaller groups."
                )

        parameters = self.to_dict() | {"known": len(known_ids), "ranks": list(index.ranks)}
        if self.validation:
            parameters["validation_classes"] = validation_unknown_ids.tolist()
        hops = dict(zip(taxonomy.species.tolist(), taxonomy.compute_hops(known_mask).tolist(), strict=True))
        return Split(
            task=self.task.name,
            source=SOURCES.get_name(type(source)),
            classes=build_class_table(index.classes, hops),
            samples=build_sample_table(**subsets),
            parameters=parameters,
            location=source.get_location(),
            notes=index.notes,
            left_out=index.skipped,
        )

    def _select_known_classes(self, source: Source, index: DatasetIndex, taxonomy: Taxonomy) -> Array:
        image_counts = _count_training_images(index)
        is_trainable = image_counts > 0
        max_known_count = min(is_trainable.sum(), len(is_trainable) - 1)
        if self.unknown and self.known:
            raise ConfigError("Give either `known` or `unknown`, and not both.")
        if self.known and self.known > max_known_count:
            raise ConfigError(
                f"The data has {is_trainable.sum()} classes to train on, so `known` must be at most "
                f"{max_known_count}, got `known={self.known}`."
            )

        if self.unknown:
            known_mask = is_trainable & ~_match_class_names(index.classes, self.unknown)
        elif (conventional_ids := self.get_conventional_classes(source)) is not None:
            known_mask = index.classes["id"].isin(conventional_ids).to_numpy()
        elif not self.task.has_unlabelled_subset and not self.known and not is_trainable.all():
            known_mask = is_trainable  # The data's own test set has classes that its training set lacks.
        else:
            known_mask = is_trainable
            if index.ranks and not self.known:
                known_mask = select_known_classes(taxonomy, is_trainable, image_counts, self.seed)
            if (known_mask == is_trainable).all():  # The taxonomy is absent, overridden by `known`, or too small.
                known_count = self.known or max(2, round(KNOWN_FRACTION * is_trainable.sum()))
                known_mask = _sample_class_mask(is_trainable, known_count, self.seed)
        if known_mask.sum() < 2 or known_mask.all():
            raise ConfigError(
                "A split needs two known classes and an unknown one; the data has "
                f"{format_list(index.classes['name'])}."
            )
        return np.asarray(known_mask)


def _count_training_images(index: DatasetIndex) -> Array:
    counts = index.samples["class_id"][index.samples["part"] == "train"].value_counts()
    return counts.reindex(index.classes["id"], fill_value=0).to_numpy()


def _sample_class_mask(candidate_mask: Array, count: int, seed: int) -> Array:
    selected = np.random.RandomState(seed).permutation(np.flatnonzero(candidate_mask))[:count]
    return np.isin(np.arange(len(candidate_mask)), selected)


def _shares_group_mask(samples: pd.DataFrame, others: pd.DataFrame) -> Array:
    """Return a mask of the samples that are among `others`, or share a leakage group with one of them."""
    if "leakage_group" in samples:
        return samples["leakage_group"].isin(others["leakage_group"]).to_numpy()
    return np.asarray(samples.index.isin(others.index))


def _match_class_names(classes: pd.DataFrame, names: str) -> Array:
    class_keys = classes["name"].map(normalize_name)
    requested_keys = [normalize_name(name) for name in names.split(",") if name.strip()]
    for key in requested_keys:
        if key not in set(class_keys):
            raise make_unknown_name_error("class", key, class_keys)
    return class_keys.isin(requested_keys).to_numpy()
