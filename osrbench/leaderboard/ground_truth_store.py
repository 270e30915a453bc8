"""The ids and labels that submissions are measured on, stored once under the hash of their content."""

from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from osrbench.errors import DataFormatError
from osrbench.evaluation.ground_truth import GroundTruth, get_ground_truth
from osrbench.evaluation.predictions import EVALUATION_SUBSET, UNLABELLED_SUBSET
from osrbench.splits import Protocol, Split
from osrbench.splits.inferred_samples import add_inferred_test_samples
from osrbench.utils.filesystem import (
    atomic_file,
    check_format_version,
    get_package_data_dir,
    read_manifest,
    wrap_decode_errors,
)
from osrbench.utils.hashing import hash_table

FORMAT_VERSION = 1
PINNED_HASHES_FILE = "test-sets.json"
KEY_LENGTH = 16


def get_ground_truth_key(ground_truth: GroundTruth) -> str:
    """Return the name under which `ground_truth` is stored."""
    return hash_table(ground_truth.samples)[:KEY_LENGTH]


def hash_labels(ground_truth: GroundTruth) -> str:
    """Hash the samples' ids, classes, hops and categories."""
    return hash_table(ground_truth.samples[["id", "class_id", "hop", *ground_truth.category_columns]])


def compute_label_hashes(split: Split) -> dict[str, str]:
    """Hash the labels of each subset of `split` that is evaluated."""
    hashes = {EVALUATION_SUBSET: hash_labels(get_ground_truth(split, "test"))}
    if split.task_spec.evaluates_clusters:
        hashes[UNLABELLED_SUBSET] = hash_labels(get_ground_truth(split, "unlabelled"))
    return hashes


def matches_protocol(ground_truth: GroundTruth, protocol: Protocol, subset: str) -> bool:
    """Check `ground_truth` against the packaged hash or, where only classes and counts are packaged, against those."""
    if protocol.pins_samples:
        expected_hashes = _load_pinned_hashes()[protocol.name]
    else:
        split = protocol.split(protocol.seeds[0])
        split = add_inferred_test_samples(split, ground_truth.ids, f"The test set of {protocol.name}")
        expected_hashes = compute_label_hashes(split)
    return expected_hashes.get(subset) == hash_labels(ground_truth)


def write_ground_truth(directory: Path, ground_truth: GroundTruth) -> None:
    """Store `ground_truth` in `directory`, unless it is there already."""
    path = directory / f"{get_ground_truth_key(ground_truth)}.parquet"
    if path.exists():
        return
    table = pa.table(dict(ground_truth.samples.items()), metadata={"format_version": str(FORMAT_VERSION)})
    with atomic_file(path) as temp_path:
        pq.write_table(table, temp_path, compression="zstd", use_dictionary=["class_id", "hop"])


def read_ground_truth(directory: Path, key: str) -> GroundTruth:
    """Read the ground truth that is stored under `key`, and check its hash."""
    path = directory / f"{key}.parquet"
    with wrap_decode_errors(path):
        with pq.ParquetFile(path) as parquet:
            table = parquet.read()
        check_format_version(path, int(table.schema.metadata.get(b"format_version")), FORMAT_VERSION)
        ground_truth = GroundTruth.from_stored_table(table.to_pandas())
        if get_ground_truth_key(ground_truth) != key:
            raise DataFormatError(f"{path} does not match the hash in its name, so it was edited; restore it.")
    return ground_truth


@cache
def _load_pinned_hashes() -> dict[str, dict[str, str]]:
    path = get_package_data_dir("splits") / PINNED_HASHES_FILE
    hashes, _ = read_manifest(path, FORMAT_VERSION, "an intact installation")
    return hashes
