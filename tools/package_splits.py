"""Write the packaged splits: python tools/package_splits.py CATEGORY_TABLE CIFAR_DIR IMAGENET30_LISTS CUB_DIR.

CUB_DIR holds the official lists, `taxonomy.csv` (class_name, order, family, genus) and the Semantic Shift Benchmark's
`cub_ssb_splits.json`. Run it after adding a protocol. It fails instead of replacing a split with a different one.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from osrbench.data import DatasetIndex
from osrbench.data.sources import cub
from osrbench.leaderboard import ground_truth_store
from osrbench.splits import PROTOCOLS, Taxonomy, make_split
from osrbench.splits.builders.inat2021 import PUBLISHED_TAXA
from osrbench.splits.builders.osr import OSRSplitBuilder
from osrbench.splits.builders.ossl import OSSLSplitBuilder
from osrbench.splits.hops import select_known_classes
from osrbench.splits.protocol import HASHES_FORMAT_VERSION
from osrbench.utils.filesystem import get_package_data_dir, write_json


def _package_cub(cub_directory: Path, directory: Path) -> None:
    classes = pd.read_csv(cub_directory / "taxonomy.csv").rename(columns={"class_name": "name"}).reset_index(names="id")
    index = DatasetIndex(classes, cub.read_official_lists(cub_directory), cub.RANKS)
    taxonomy = Taxonomy.from_classes(classes, cub.RANKS)
    image_counts = np.bincount(index.samples["class_id"][index.samples["part"] == "train"])
    known_mask = select_known_classes(taxonomy, np.ones(len(classes), bool), image_counts, seed=0)
    OSSLSplitBuilder().assemble_split(cub.CUB(), index, taxonomy, known_mask).save(directory / cub.HOPS_SPLIT)

    benchmark = json.loads((cub_directory / "cub_ssb_splits.json").read_text(encoding="utf-8"))
    known_mask = classes["id"].isin(benchmark["known_classes"]).to_numpy()
    split = OSRSplitBuilder().assemble_split(cub.CUB(classes="ssb"), index, taxonomy, known_mask)
    # As published, "hard" includes the medium classes.
    difficulties = np.where(classes["id"].isin(benchmark["unknown_classes"]["Easy"]), "easy", "hard")
    table = split.classes[["id", "role", "hop"]].assign(difficulty=np.where(known_mask, "", difficulties))
    replace(split, classes=table, samples=None).save(directory / cub.SSB_SPLIT)


def main(category_table: str, cifar_directory: str, imagenet30_lists: str, cub_directory: str) -> None:
    """Write the published class lists, and every protocol's split hashes and label hashes."""
    directory = get_package_data_dir("splits")
    _package_cub(Path(cub_directory), directory)
    for taxon in PUBLISHED_TAXA:
        split = make_split("inat2021", taxon=taxon, metadata=category_table)
        replace(split, classes=split.classes[["id", "role", "hop"]]).save(directory / f"osr-inat2021-{taxon}")
    data_by_source = {"cifar10": cifar_directory, "cifar100": cifar_directory, "imagenet30": imagenet30_lists}
    split_hashes = {}
    label_hashes = {}
    for name, protocol in PROTOCOLS.items():
        splits = {seed: protocol.split(seed, data_by_source.get(protocol.source)) for seed in protocol.seeds}
        split_hashes[name] = {str(seed): split.hash for seed, split in splits.items()}
        if protocol.pins_samples:
            label_hashes[name] = ground_truth_store.compute_label_hashes(splits[protocol.seeds[0]])
    write_json(directory / "hashes.json", {"format_version": HASHES_FORMAT_VERSION, **split_hashes})
    write_json(
        directory / ground_truth_store.PINNED_HASHES_FILE,
        {"format_version": ground_truth_store.FORMAT_VERSION, **label_hashes},
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
