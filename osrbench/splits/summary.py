"""Summaries of a split for the terminal."""

import numpy as np
import pandas as pd

from osrbench.data import SOURCES
from osrbench.errors import format_count, format_list
from osrbench.splits.protocols import find_protocol
from osrbench.splits.split import Split
from osrbench.utils.text import format_table

MAX_CLASSES_SHOWN = 200
MAX_FILES_SHOWN = 20


def format_split_summary(split: Split) -> str:
    """Describe a split's classes, subsets, hops and unused files."""
    counts = split.counts()
    protocol = find_protocol(split)
    status = f"protocol {protocol.name}" if protocol else "no leaderboard"
    lines = []
    if not SOURCES[split.source].is_published:
        lines.append(_format_class_table(split))
    lines.append(
        f"{split.task} split of {split.source}, seed {split.parameters['seed']} ({status}), hash {split.hash[:16]}"
    )
    lines.append(f"Classes: {_format_counts(counts['classes'])}")
    if counts["samples"]:
        lines.append(f"Samples: {_format_counts(counts['samples'])}")
    if split.ranks:
        table = count_by_hop(split)
        rows = [[str(hop or "known"), *(f"{count:,}" for count in row)] for hop, *row in table.itertuples()]
        lines.append(format_table(["hop", *table.columns], rows, text_column_count=1))
    return "\n".join([*lines, *get_split_notes(split), *format_unused_files(split)])


def count_by_hop(split: Split) -> pd.DataFrame:
    """Count the classes and, if they are listed, the test images at every hop that the taxonomy allows, from 0."""
    hops = {"classes": split.classes["hop"][~split.classes["id"].isin(split.validation_classes)]}
    if split.samples is not None:
        hops["test images"] = split.get_sample_hops(split.subset("test"))
    all_hops = range(len(split.ranks) + 2)
    return pd.DataFrame({name: values.value_counts().reindex(all_hops, fill_value=0) for name, values in hops.items()})


def get_split_notes(split: Split) -> list[str]:
    """List the properties of a split that a user may not expect."""
    notes = list(split.notes)
    class_names = split.get_class_names()
    unknown_counts = count_by_hop(split).iloc[1:, -1]
    empty_hops = unknown_counts.index[unknown_counts == 0].tolist()
    if empty_hops:
        subject = f"Hop {empty_hops[0]} is" if len(empty_hops) == 1 else f"Hops {format_list(empty_hops)} are"
        notes.append(f"{subject} empty: nothing to test on lies at that distance from the known classes.")
    if split.validation_classes:
        notes.append(f"Unknown in val only, for eval --on val: {format_list(class_names[split.validation_classes])}.")
    if split.samples is None:
        content = (
            "classes and their names" if "name" in split.classes or "genus" in split.classes else "the packaged classes"
        )
        notes.append(
            f"It lists {content} only; `download`, or `metadata` with the annotation files, adds names and images."
        )
        return notes
    for subset in ("labelled", "test"):
        missing_ids = np.setdiff1d(split.class_ids("known"), split.subset(subset)["class_id"]).tolist()
        if missing_ids:
            names = format_list(class_names[missing_ids], 3)
            notes.append(f"No {subset} image for {format_count(len(missing_ids), 'known class')}: {names}.")
    return notes


def _format_class_table(split: Split) -> str:
    assert split.samples is not None
    classes = split.classes[:MAX_CLASSES_SHOWN]
    subsets = list(split.counts()["samples"])
    counts = split.samples.value_counts(["class_id", "subset"]).unstack(fill_value=0)
    count_rows = counts.reindex(index=classes["id"], columns=subsets, fill_value=0).to_numpy().tolist()
    class_rows = classes[["name", "role", "id", "hop"]].astype(str).to_numpy().tolist()
    rows = [
        [*class_row, *(f"{count:,}" for count in count_row)]
        for class_row, count_row in zip(class_rows, count_rows, strict=True)
    ]
    table = format_table(["class", "role", "id", "hop", *subsets], rows, text_column_count=2)
    if len(split.classes) > len(classes):
        table += f"\nand {len(split.classes) - len(classes):,} more in classes.csv"
    return table


def format_unused_files(split: Split) -> list[str]:
    """List the files that were left out, with their reasons."""
    # Rare reasons such as corruption come first, because there may be thousands of sidecar files and videos.
    reasons = pd.Series(split.left_out, dtype=object)
    reasons = reasons.iloc[reasons.map(reasons.value_counts()).argsort(kind="stable")]
    lines = [f"Left out {path}: {reason}." for path, reason in reasons[:MAX_FILES_SHOWN].items()]
    if len(reasons) > MAX_FILES_SHOWN:
        lines.append(f"Left out {len(reasons) - MAX_FILES_SHOWN:,} more; make-splits names them all in split.json.")
    return lines


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
