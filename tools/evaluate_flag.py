"""Measure `flag`'s defaults on long-tailed reference sets that are drawn from CUB-200-2011.

Usage: python tools/evaluate_flag.py CUB_200_2011/images

The defaults were chosen on the draws with seeds 100 to 105, so this uses others.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from osrbench.errors import ConfigError
from osrbench.inference import flag

LONG_TAILED_SEEDS = range(6)
SMALL_SEEDS = range(10, 30)
NEW_SPECIES_COUNT = 40
NEW_PHOTOS_PER_SPECIES = 5
POOL_SIZE = 30  # The first photos of each species, from which the others are drawn.
MAX_RARE_SIZE = 2


def measure_draw(images: Path, sizes: Sequence[int], new_species_count: int, rng: np.random.Generator) -> dict:
    """Flag other photos of species with `sizes` reference photos each, and of new species."""
    species = sorted(images.iterdir())
    selected = [species[index] for index in rng.permutation(len(species))]
    reference_sizes = dict(zip(selected, [*sizes, *[0] * new_species_count], strict=False))
    photos = []
    with tempfile.TemporaryDirectory() as reference_directory:
        for directory, size in reference_sizes.items():
            paths = sorted(directory.iterdir())[:POOL_SIZE]
            paths = [paths[index] for index in rng.permutation(len(paths))]
            for path in paths[:size]:
                Path(reference_directory, directory.name).mkdir(exist_ok=True)
                shutil.copy(path, Path(reference_directory, directory.name))
            photos += paths[size : size + NEW_PHOTOS_PER_SPECIES]
        try:
            result = flag(reference_directory, photos)
        except ConfigError as error:
            print(error)
            return {"refused": 1}
    directories = result.table["photo"].map(lambda photo: Path(photo).parent)
    size = directories.map(reference_sizes)
    is_accepted = result.table["verdict"] == "known"
    is_named = result.table["nearest_known"] == directories.map(lambda directory: directory.name)
    return {
        "refused": 0,
        "known accepted": is_accepted[size > 0].mean(),
        "known named": is_named[size > 0].mean(),
        "accepted and named": (is_accepted & is_named)[size > 0].mean(),
        "rare named": is_named[size.between(1, MAX_RARE_SIZE)].mean(),
        "new caught": 1 - is_accepted[size == 0].mean(),
        "predicted accepted": 1 - result.error_rates.false_alarm_rate,
        "predicted caught": 1 - result.error_rates.miss_rate,
    }


def main(images: str) -> None:
    """Print the rates of each draw, and their means."""
    long_tailed, small = {}, {}
    for seed in LONG_TAILED_SEEDS:
        rng = np.random.default_rng(seed)
        sizes = [*rng.integers(1, 6, 30), *rng.integers(8, 25, 50)]
        long_tailed[seed] = measure_draw(Path(images), sizes, NEW_SPECIES_COUNT, rng)
    for seed in SMALL_SEEDS:
        small[seed] = measure_draw(Path(images), [5] * 10, 5, np.random.default_rng(seed))
    for title, draws in (("80 species of 1 to 24 photos", long_tailed), ("10 species of 5 photos", small)):
        table = pd.DataFrame.from_dict(draws, orient="index")
        table.loc["mean"] = table.mean()
        print(title, (100 * table).round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
