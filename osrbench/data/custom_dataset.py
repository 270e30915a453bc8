"""What users' own datasets share: image validation, the taxonomy, and leakage groups."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
from typing_extensions import override

from osrbench.data.image_io import summarize_image
from osrbench.data.source import DatasetIndex, Source
from osrbench.data.taxonomy_table import read_taxonomy_table
from osrbench.errors import ConfigError, DataFormatError, format_count, format_list
from osrbench.tasks import OSR, TaskSpec
from osrbench.utils.arrays import Array
from osrbench.utils.parallel import map_in_threads


@dataclass(frozen=True)
class CustomSource(Source):
    """Base class of the sources that read a user's own images.

    Attributes:
        data: Where the images are.
        taxonomy: A table of the classes and the ranks above them.
        ranks: The table's comma-separated rank columns, from coarse to fine.
        group_by: The metadata column whose groups must not span training and test subsets.
    """

    data: Path | None = None
    taxonomy: Path | None = None
    ranks: str | None = None
    group_by: str | None = None
    default_task: ClassVar = OSR
    is_published: ClassVar = False

    @abstractmethod
    def scan_dataset(self) -> DatasetIndex:
        """List all samples, with a `group` column if `group_by` is set, without opening any image."""

    @override
    def load_index(self, task: TaskSpec) -> DatasetIndex:
        if self.ranks and not self.taxonomy:
            raise ConfigError("`ranks` names columns of the `taxonomy` table; give both or neither.")
        index = self.scan_dataset()
        self._check_class_count(index.classes, index.skipped)
        if self.taxonomy:  # Read before the images, which take longer to check.
            lineages, schema = read_taxonomy_table(self.taxonomy, index.classes["name"].tolist(), self.ranks)
            classes = index.classes.join(lineages)
            index = replace(
                index, classes=classes, ranks=tuple(lineages.columns), notes=[*index.notes, schema.describe()]
            )

        sample_ids = index.samples["id"].tolist()
        summaries = map_in_threads(
            lambda sample_id: summarize_image(self.get_image_file(sample_id)), sample_ids, "checking"
        )
        images = pd.DataFrame(summaries).assign(id=sample_ids)
        index = _drop_samples(index, dict(images.dropna(subset="error")[["id", "error"]].to_numpy()))
        content_ids = self._compute_content_ids(images[images["error"].isna()])
        index = assign_leakage_groups(replace(index, samples=index.samples.assign(content_id=content_ids)))

        classes = index.classes[index.classes["id"].isin(index.samples["class_id"])]
        self._check_class_count(classes, index.skipped)
        return replace(index, classes=classes.reset_index(drop=True), samples=index.samples.reset_index(drop=True))

    def _compute_content_ids(self, images: pd.DataFrame) -> Array:
        """Return integers that are equal for images of equal pixels, given the fields of `ImageSummary` and `id`."""
        # A reduced JPEG is decoded in full only if it may equal another JPEG, or an image in a lossless format.
        has_lossless_match = images["pixel_count"].isin(images["pixel_count"][~images["is_reduced"]])
        is_candidate = images["is_reduced"] & (images["digest"].duplicated(keep=False) | has_lossless_match)
        files = [self.get_image_file(sample_id) for sample_id in images["id"][is_candidate].tolist()]
        digests = images["digest"].to_numpy(object, copy=True)
        summaries = map_in_threads(partial(summarize_image, reduce=False), files, "comparing")
        digests[is_candidate] = np.array([summary.digest for summary in summaries], object)
        return pd.factorize(digests)[0]

    def _check_class_count(self, classes: pd.DataFrame, skipped: Mapping[str, str]) -> None:
        if len(classes) >= 2:
            return
        content = (
            f"only the class {format_list(classes['name'])}" if len(classes) else "no classes with readable images"
        )
        message = f"{self.data} has {content}; it needs a directory, or a label, for each of at least two classes."
        if skipped:
            ((reason, count),) = Counter(skipped.values()).most_common(1)
            message += f" Left out {format_count(count, 'file')} because {reason}."
        raise DataFormatError(message)


def assign_leakage_groups(index: DatasetIndex) -> DatasetIndex:
    """Replace `content_id` with `leakage_group`, which is equal for samples linked by a group or identical content."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    index = _drop_test_copies(_discard_leaking_test_set(index))
    samples = index.samples
    notes = list(index.notes)
    duplicate_count = int(samples["content_id"].duplicated().sum())
    if duplicate_count:
        notes.append(f"Identical images ({format_count(duplicate_count, 'duplicate')}) are kept in the same subset.")

    # Contents and groups are the nodes of a graph, in which each sample is an edge.
    content_nodes = samples["content_id"].to_numpy()
    group_nodes = content_nodes
    if "group" in samples:
        group_nodes = content_nodes.max(initial=0) + 1 + pd.factorize(samples["group"])[0]
    node_count = group_nodes.max(initial=0) + 1
    graph = coo_array((np.ones(len(samples)), (content_nodes, group_nodes)), shape=(node_count, node_count))
    _, components = connected_components(graph)
    samples = samples.drop(columns="content_id").assign(leakage_group=components[content_nodes])
    return replace(index, samples=samples, notes=notes)


def _discard_leaking_test_set(index: DatasetIndex) -> DatasetIndex:
    """Discard the dataset's own train/test partition if a group spans both parts."""
    if not index.has_test_set or "group" not in index.samples:
        return index
    leaking_count = int((index.samples.groupby("group")["part"].nunique() > 1).sum())
    if not leaking_count:
        return index
    note = (
        f"The data's own test set shares {format_count(leaking_count, 'group')} with training, so a new one is drawn."
    )
    return replace(index, samples=index.samples.drop(columns="part"), notes=[*index.notes, note])


def _drop_test_copies(index: DatasetIndex) -> DatasetIndex:
    """Drop the training images that are identical to a test image."""
    if not index.has_test_set:
        return index
    samples = index.samples
    test_id_by_content = samples[samples["part"] == "test"].drop_duplicates("content_id").set_index("content_id")["id"]
    copies = samples[(samples["part"] != "test") & samples["content_id"].isin(test_id_by_content.index)]
    reasons = "it is a copy of the test image " + copies["content_id"].map(test_id_by_content).astype(str)
    return _drop_samples(index, dict(zip(copies["id"], reasons, strict=True)))


def _drop_samples(index: DatasetIndex, reasons: dict[str, str]) -> DatasetIndex:
    samples = index.samples[~index.samples["id"].isin(reasons)]
    return replace(index, samples=samples, skipped={**index.skipped, **reasons})
