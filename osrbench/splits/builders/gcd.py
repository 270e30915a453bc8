"""Splits for generalized category discovery (Vaze et al., 2022)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.splits.builders.base import register
from osrbench.splits.builders.task import TaskSplitBuilder
from osrbench.splits.stratify import stratified_group_holdout
from osrbench.tasks import GCD


@register("gcd")
@dataclass(frozen=True)
class GCDSplitBuilder(TaskSplitBuilder):
    """Labels half of the known classes' training images. All other training images are unlabelled."""

    task: ClassVar = GCD

    @override
    def get_conventional_classes(self, source: Source) -> list[int] | None:
        return source.get_generalized_discovery_classes(self.known)

    @override
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        candidates = train[train["class_id"].isin(known_ids)]
        if source.is_published:  # The published draw uses the legacy generator, and is not stratified.
            rows = np.random.RandomState(self.seed).permutation(len(candidates))[: len(candidates) // 2]
            labelled = candidates.iloc[np.sort(rows)]
        else:  # Every class keeps a label, and an evaluated image shares no group with a labelled one.
            labelled = candidates[~stratified_group_holdout(candidates, 0.5, self.seed)]
        return {"labelled": labelled, "unlabelled": train.drop(labelled.index)}
