"""Checking a split's hash, classes, subsets, hops and images."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import pandas as pd

from osrbench.data import SOURCES, Source
from osrbench.data.image_io import DECODE_ERRORS, hash_pixels
from osrbench.errors import InputError, format_count, format_list
from osrbench.splits.protocols import find_protocol
from osrbench.splits.split import SUBSETS, TRAINING_SUBSETS, Split, get_roles
from osrbench.splits.summary import get_split_notes
from osrbench.splits.taxonomy import Taxonomy, has_complete_lineages
from osrbench.utils.filesystem import PathLike
from osrbench.utils.parallel import map_in_threads

PASSED = "ok"
FAULT = "FAULT"
INHERITED = "inherited"
NOTE = "note"
DISJOINT_SUBSET_PAIRS = (*product(TRAINING_SUBSETS, ("val", "test")), ("val", "test"))


class Finding(NamedTuple):
    """The result of one check.

    Attributes:
        status: "ok", "FAULT", "note", or "inherited" for a flaw of the published data that is kept for comparability.
        message: What was checked or found.
    """

    status: str
    message: str


def audit(split: Split | PathLike, data: PathLike | None = None, *, images: bool = True) -> list[Finding]:
    """Check a split, as `osrbench audit` does.

    Args:
        split: A split or its directory.
        data: Where the images are. The default is where they were when the split was built.
        images: Whether to decode every image and look for identical pixels in disjoint subsets.

    Returns:
        One finding for each check. A failed check is returned and not raised.

    Raises:
        InputError: If the directory is not a split, or `data` is not its dataset.
    """
    findings = []
    if not isinstance(split, Split):
        split, is_intact = Split.load_unverified(split)
        faults = [] if is_intact else ["The content does not match its hash."]
        findings.append(_make_finding("The content matches its hash.", faults))
    findings.append(_make_finding("Every class has one role.", _find_class_faults(split)))
    findings.append(_check_hops(split))
    if not split.classes["id"].is_unique:
        return findings
    if split.samples is not None:
        findings += _check_samples(split, split.samples)
        can_locate_images = data or "data" in split.location or not SOURCES[split.source].location_fields
        if images and can_locate_images:
            findings += _check_images(split.samples, split.open(data))
        else:
            findings.append(Finding(NOTE, "The images were not compared; that needs `data`."))
    findings += [Finding(INHERITED, flaw) for flaw in _find_inherited_flaws(split)]
    findings += [Finding(NOTE, note) for note in get_split_notes(split)]
    if split.left_out:
        unused_files = f"{format_count(len(split.left_out), 'file')} ({format_list(split.left_out, 3)})"
        findings.append(Finding(NOTE, f"Left out of the split: {unused_files}."))
    return findings


def _make_finding(success_message: str, faults: Iterable[str], fault_status: str = FAULT) -> Finding:
    fault_message = " ".join(faults)
    return Finding(fault_status, fault_message) if fault_message else Finding(PASSED, success_message)


def _find_class_faults(split: Split) -> Iterator[str]:
    classes = split.classes
    duplicate_ids = classes["id"][classes["id"].duplicated()]
    if len(duplicate_ids):
        yield f"Classes {format_list(duplicate_ids)} are listed twice."
    inconsistent_ids = classes["id"][get_roles(classes["hop"]) != classes["role"]]
    if len(inconsistent_ids):
        yield f"Classes {format_list(inconsistent_ids)} have a role that their hop contradicts."


def _check_hops(split: Split) -> Finding:
    classes = split.classes
    if not has_complete_lineages(classes, split.ranks):
        if protocol := find_protocol(split):
            return Finding(PASSED, f"The classes and hops are those packaged for {protocol.name}.")
        return Finding(NOTE, "The hops were not checked, because some classes have no lineage.")
    try:
        taxonomy = Taxonomy.from_classes(classes, split.ranks)
    except InputError as error:
        return Finding(FAULT, str(error))
    known_mask = taxonomy.species.isin(split.class_ids("known"))
    expected_hops = classes["id"].map(pd.Series(taxonomy.compute_hops(known_mask), taxonomy.species))
    mismatches = classes.assign(expected_hop=expected_hops)[(classes["hop"] != expected_hops).fillna(False)]
    if mismatches.empty:
        return Finding(PASSED, f"The hops of all {classes['hop'].count():,} listed classes follow from their lineages.")
    example = "class {id} is listed at {hop} but lies at {expected_hop}".format(**mismatches.iloc[0])
    return Finding(FAULT, f"The hop is wrong for {format_count(len(mismatches), 'class')} (first: {example}).")


def _check_samples(split: Split, samples: pd.DataFrame) -> Iterator[Finding]:
    success_message = "The subsets are disjoint, and hold only the classes they may."
    yield _make_finding(success_message, _find_subset_faults(split, samples))
    if "group" in samples:
        yield _make_finding("No group spans training and test subsets.", _find_overlaps(samples, "group", "group"))


def _find_subset_faults(split: Split, samples: pd.DataFrame) -> Iterator[str]:
    subset = samples["subset"]
    is_known = samples["class_id"].isin(split.class_ids("known"))
    is_test_unknown = samples["class_id"].isin(samples["class_id"][(subset == "test") & ~is_known].unique())
    task = split.task_spec
    may_be_unlabelled = is_known.map({True: task.unlabelled_has_known, False: task.unlabelled_has_unknown})
    masks_by_fault = {
        "in no known subset": ~subset.isin(SUBSETS),
        "of no listed class": ~samples["class_id"].isin(split.classes["id"]),
        "listed twice in a subset": samples.duplicated(["id", "subset"]),
        "given two classes": samples.duplicated("id") & ~samples.duplicated(["id", "class_id"]),
        "labelled, but not of a known class": (subset == "labelled") & ~is_known,
        "unlabelled, which this task does not allow": (subset == "unlabelled") & ~may_be_unlabelled,
        "in val, but of a class that is unknown in test": (subset == "val") & is_test_unknown,
    }
    for fault, mask in masks_by_fault.items():
        if mask.any():
            yield f"{format_count(mask.sum(), 'sample')} {fault} (first: {samples['id'][mask].iloc[0]})."
    yield from _find_overlaps(samples, "id", "id")


def _find_overlaps(samples: pd.DataFrame, column: str, noun: str) -> Iterator[str]:
    """Describe the values of `column` that occur in two subsets which must be disjoint."""
    samples_by_subset = {name: samples[samples["subset"] == name].dropna(subset=column) for name in SUBSETS}
    for first_name, second_name in DISJOINT_SUBSET_PAIRS:
        first = samples_by_subset[first_name]
        second = samples_by_subset[second_name]
        overlap = second[second[column].isin(first[column])]
        if overlap.empty:
            continue
        second_id = overlap["id"].iloc[0]
        first_id = first["id"][first[column] == overlap[column].iloc[0]].iloc[0]
        example = first_id if first_id == second_id else f"{first_id} and {second_id}"
        shared_count = format_count(overlap[column].nunique(), noun)
        yield f"{first_name} and {second_name} share {shared_count} (first: {example})."


def _check_images(samples: pd.DataFrame, source: Source) -> Iterator[Finding]:
    def hash_image(sample_id: str) -> str | None:
        try:
            image = source.decode_image(sample_id)
        except InputError:
            raise
        except DECODE_ERRORS:
            return None
        return hash_pixels(image).hex()

    sample_ids = samples["id"].unique().tolist()
    hash_image(sample_ids[0])  # A source loads its data for the first image, which must happen on one thread.
    digests = pd.Series(map_in_threads(hash_image, sample_ids, "comparing"), index=sample_ids, dtype=object)
    unreadable_ids = digests.index[digests.isna()]
    if len(unreadable_ids):
        yield Finding(
            FAULT, f"{format_count(len(unreadable_ids), 'image')} missing or unreadable: {format_list(unreadable_ids)}."
        )
    else:
        yield Finding(PASSED, f"All {len(sample_ids):,} images can be read.")
    yield _make_finding(
        f"None of the {digests.count():,} images that were read is in two disjoint subsets.",
        _find_overlaps(samples.assign(pixels=samples["id"].map(digests)), "pixels", "identical image"),
        INHERITED if source.is_published else FAULT,
    )


def _find_inherited_flaws(split: Split) -> Iterator[str]:
    omitted_names = split.get_class_names()[split.class_ids("omitted")]
    if len(omitted_names):
        yield (
            f"The published lists omit {len(omitted_names)} species ({format_list(omitted_names, 5)}): "
            "plants whose genus has the name of a known animal's."
        )
    if split.samples is None:
        return
    for subset in SUBSETS:
        repeats = split.subset(subset)["repeats"]
        if (repeats > 1).any():
            yield f"The {subset} list repeats lines: {len(repeats):,} distinct of {repeats.sum():,}."
