"""The published semi-supervised splits of ImageNet-30."""

from dataclasses import dataclass
from typing import ClassVar, cast

import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.data.sources.imagenet import ImageNet30
from osrbench.errors import ConfigError, DataFormatError
from osrbench.splits.builders.base import register
from osrbench.splits.builders.task import TaskSplitBuilder
from osrbench.tasks import OSSL

LABELLED_PERCENTAGES = (1, 5)


@register("ossl/imagenet30")
@dataclass(frozen=True)
class ImageNet30SplitBuilder(TaskSplitBuilder):
    """Labels the images of a published list, whose repeated lines are kept as `repeats`."""

    labelled_percent: int = 1
    task: ClassVar = OSSL

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labelled_percent not in LABELLED_PERCENTAGES:
            raise ConfigError(
                f"ImageNet-30 has lists for 1 and 5 percent only, got `labelled_percent={self.labelled_percent}`."
            )
        if self.known not in (None, 20) or self.unknown:
            raise ConfigError("ImageNet-30's lists label the first 20 classes; remove `known` and `unknown`.")

    @override
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        listed_ids = cast(ImageNet30, source).read_file_list(f"train_labeled_p{self.labelled_percent}")["id"]
        missing_ids = listed_ids[~listed_ids.isin(train["id"])]
        if len(missing_ids) and not self.validation:
            raise DataFormatError(
                f"The labelled list names {missing_ids.iloc[0]}, which the unlabelled one lacks; check both."
            )
        labelled = train[train["id"].isin(listed_ids) & train["class_id"].isin(known_ids)]
        return {"labelled": labelled.assign(repeats=labelled["id"].map(listed_ids.value_counts())), "unlabelled": train}
