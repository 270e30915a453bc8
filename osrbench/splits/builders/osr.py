"""Splits for open-set recognition."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.splits.builders.base import register
from osrbench.splits.builders.task import TaskSplitBuilder
from osrbench.tasks import OSR


@register("osr")
@dataclass(frozen=True)
class OSRSplitBuilder(TaskSplitBuilder):
    """Labels the known classes' training images, except a tenth for validation. No other image is trained on."""

    task: ClassVar = OSR
    always_holds_out_val: ClassVar = True

    @override
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        return {"labelled": train[train["class_id"].isin(known_ids)]}
