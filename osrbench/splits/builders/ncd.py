"""Splits for novel class discovery."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.splits.builders.base import register
from osrbench.splits.builders.task import TaskSplitBuilder
from osrbench.tasks import NCD


@register("ncd")
@dataclass(frozen=True)
class NCDSplitBuilder(TaskSplitBuilder):
    """Labels every training image of a known class. Those of the novel classes are unlabelled."""

    task: ClassVar = NCD

    @override
    def get_conventional_classes(self, source: Source) -> list[int] | None:
        return source.get_discovery_classes(self.known)

    @override
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        is_known = train["class_id"].isin(known_ids)
        return {"labelled": train[is_known], "unlabelled": train[~is_known]}
