"""Splits for open-set semi-supervised learning."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data import Source
from osrbench.errors import ConfigError
from osrbench.settings import bounded
from osrbench.splits.builders.base import register
from osrbench.splits.builders.task import TaskSplitBuilder
from osrbench.tasks import OSSL
from osrbench.utils.arrays import Array


@register("ossl")
@dataclass(frozen=True)
class OSSLSplitBuilder(TaskSplitBuilder):
    """Labels a few images of each known class. The unlabelled subset is the training set, or a mixture drawn from it.

    Attributes:
        labels_per_class: The number of labelled images in each known class.
        correlated: Whether known and unknown classes are chosen to be similar.
        unlabelled: The size of the mixture.
        outlier_share: The fraction of the mixture that is of unknown classes.
    """

    labels_per_class: int = bounded(5, 1)
    correlated: bool = False
    unlabelled: int | None = bounded(None, 1)
    outlier_share: float | None = bounded(None, 0, 1)
    task: ClassVar = OSSL

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.unlabelled is None) != (self.outlier_share is None):
            raise ConfigError("`unlabelled` and `outlier_share` set the mixture together; give both or neither.")
        if self.correlated and self.unknown:
            raise ConfigError("Give either `correlated` or `unknown`, and not both.")

    @override
    def get_conventional_classes(self, source: Source) -> list[int] | None:
        return source.get_semi_supervised_classes(self.known, self.correlated)

    @override
    def select_training_subsets(
        self, train: pd.DataFrame, known_ids: list[int], source: Source
    ) -> dict[str, pd.DataFrame]:
        # As in the GGR code: the legacy generator, and one full permutation for each class in turn.
        rng = np.random.RandomState(self.seed)
        rows_by_class = train.groupby("class_id").indices

        def sample_rows(class_id: int, count: int, option: str) -> Array:
            rows = np.asarray(rows_by_class.get(class_id, []))
            if len(rows) < count:
                raise ConfigError(
                    f"Class {class_id} has {len(rows):,} training images, not {count:,}; "
                    f"lower `{option}={getattr(self, option)}`."
                )
            return rows[rng.permutation(len(rows))[:count]]

        if self.unlabelled is None or self.outlier_share is None:
            labelled_rows = [sample_rows(class_id, self.labels_per_class, "labels_per_class") for class_id in known_ids]
            return {"labelled": train.iloc[np.concatenate(labelled_rows)], "unlabelled": train}

        unknown_ids = source.order_unknown_classes(sorted(set(train["class_id"].unique().tolist()) - set(known_ids)))
        inliers_per_class = int(self.unlabelled * (1 - self.outlier_share)) // len(known_ids)
        outliers_per_class = (self.unlabelled - inliers_per_class * len(known_ids)) // max(1, len(unknown_ids))
        known_rows = [
            sample_rows(class_id, self.labels_per_class + inliers_per_class, "unlabelled") for class_id in known_ids
        ]
        unknown_rows = [sample_rows(class_id, outliers_per_class, "unlabelled") for class_id in unknown_ids]
        labelled_rows = [rows[: self.labels_per_class] for rows in known_rows]
        return {
            "labelled": train.iloc[np.concatenate(labelled_rows)],
            "unlabelled": train.iloc[np.sort(np.concatenate([*known_rows, *unknown_rows]))],
        }
