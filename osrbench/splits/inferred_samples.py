"""Samples for a split that lists classes only, inferred from sample ids that encode their class."""

from dataclasses import replace

import pandas as pd

from osrbench.data import SOURCES
from osrbench.errors import DataFormatError, format_count
from osrbench.splits.split import Split, build_sample_table


def add_inferred_test_samples(split: Split, sample_ids: "pd.Series[str]", origin: str) -> Split:
    """Return `split` with `sample_ids`, which must cover every class fully, as its test subset.

    `origin` names where the ids came from, for error messages.
    """
    source = SOURCES[split.source]
    sample_ids = sample_ids.sort_values(ignore_index=True)
    class_ids = source.infer_class_ids(sample_ids, "test")
    invalid_ids = sample_ids[~class_ids.isin(split.classes["id"])]
    if len(invalid_ids):
        raise DataFormatError(
            f"{origin} has {format_count(len(invalid_ids), 'id')} (first: {invalid_ids.iloc[0]}) without the form of "
            f"{split.source}'s test files; use their official file_name, as in {source.id_example}."
        )
    listed_classes = split.classes.loc[split.classes["role"] != "omitted", "id"]
    class_sizes = class_ids.value_counts().reindex(listed_classes, fill_value=0)
    wrong_sizes = class_sizes[class_sizes != source.test_samples_per_class]
    if len(wrong_sizes):
        raise DataFormatError(
            f"{origin} does not have {source.test_samples_per_class} rows for {len(wrong_sizes):,} of the split's "
            f"{len(listed_classes):,} species (first: species {wrong_sizes.index[0]} has {wrong_sizes.iloc[0]}); "
            "give one row for each image of the official validation set."
        )
    classes = split.classes
    if not set(split.ranks) <= set(classes.columns):
        inferred_classes = source.infer_classes(sample_ids[~class_ids.duplicated()])
        if len(inferred_classes) >= len(listed_classes):
            classes = classes.merge(inferred_classes, how="left", on="id")
    test = pd.DataFrame({"id": sample_ids, "class_id": class_ids.astype("int64"), "position": sample_ids.index})
    return replace(split, classes=classes, samples=build_sample_table(test=test))


def infer_training_samples(split: Split, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` whose `id` names a training image of a known class, with `subset` and `class_id`."""
    class_ids = SOURCES[split.source].infer_class_ids(rows["id"], "train")
    is_valid = class_ids.isin(split.class_ids("known")) & rows["subset"].isin(["labelled", "val"])
    return rows.loc[is_valid, ["id", "subset"]].assign(class_id=class_ids[is_valid].astype("int64"))
