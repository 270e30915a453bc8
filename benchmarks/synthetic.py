"""The benchmarks' inputs. A function that takes no directory writes to the working directory."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from osrbench.evaluation.outputs_io import write_outputs
from osrbench.leaderboard.board import load_submitted_run
from osrbench.leaderboard.submission import Submission


class SyntheticModel(NamedTuple):
    """A model's outputs for training samples, with their labels and its head, and for test samples."""

    training: dict[str, np.ndarray]
    test: dict[str, np.ndarray]


class JobSize(NamedTuple):
    """The arguments of `make_synthetic_model`."""

    fit_count: int
    test_count: int
    feature_dim: int
    class_count: int


BIRDS = JobSize(189_290, 100_000, 2048, 745)


def make_synthetic_model(fit_count: int, test_count: int, feature_dim: int, class_count: int) -> SyntheticModel:
    """Draw features after a ReLU, and a mostly correct head. Half of the test samples are of unknown classes."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((2 * class_count, feature_dim), dtype=np.float32)
    weight = centers[:class_count] * np.float32(8 / feature_dim)
    bias = rng.normal(size=class_count).astype(np.float32) / 10

    def make_outputs(labels: np.ndarray) -> dict[str, np.ndarray]:
        features = np.maximum(
            centers[labels] + rng.standard_normal((len(labels), feature_dim), dtype=np.float32) + 0.5, 0
        )
        return {"features": features, "logits": features @ weight.T + bias}

    labels = rng.permutation(fit_count) % class_count
    training = make_outputs(labels) | {"labels": labels, "weight": weight, "bias": bias}
    return SyntheticModel(training, make_outputs(rng.integers(2 * class_count, size=test_count)))


def write_photo_dataset(directory: Path, images_per_class: int) -> None:
    """Write `photos/` and `taxonomy.csv` for 12 species, as JPEGs of 500 x 375 pixels and about 60 kB."""
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(0)
    originals = load_sample_images().images
    for index in range(12 * images_per_class):
        top, left = rng.integers((52, 140))
        path = directory / "photos" / f"s{index % 12}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(originals[index % 2][top : top + 375, left : left + 500]).save(path, quality=90)
    rows = "".join(f"f{species // 6},g{species // 3},s{species}\n" for species in range(12))
    (directory / "taxonomy.csv").write_text(f"family,genus,species\n{rows}")


def write_outputs_files() -> None:
    """Write score tables, iNat2021-sized logits, and CIFAR-sized features."""
    rng = np.random.default_rng(0)
    for name, row_count in (("small", 10_000), ("large", 1_000_000)):
        pd.DataFrame({"known": rng.random(row_count) < 0.6, "score": rng.normal(size=row_count)}).to_csv(f"{name}.csv")
    sample_ids = np.array([f"val/{index // 10:05}_Lineage/{index}.jpg" for index in rng.permutation(100_000)])
    logits = rng.standard_normal((len(sample_ids), 745), dtype=np.float32)
    np.savez("birds.npz", id=sample_ids, logits=logits)
    write_outputs(Path("birds.parquet"), {"id": sample_ids, "logits": logits})
    training, test = make_synthetic_model(50_000, 10_000, 512, 100)
    np.savez("fit.npz", label=training.pop("labels"), **training)
    np.savez("test.npz", known=rng.random(10_000) < 0.5, label=np.arange(10_000) % 100, **test)


def write_birds_outputs() -> None:
    """Write outputs of the size of the iNat2021 birds job. The head supplies the fit samples' logits."""
    training, test = make_synthetic_model(*BIRDS)
    del training["logits"]
    np.savez("fit.npz", label=training.pop("labels"), **training)
    is_known = test["logits"].max(axis=1) > np.median(test["logits"].max(axis=1))
    unknown_labels = BIRDS.class_count + np.arange(BIRDS.test_count) % BIRDS.class_count
    np.savez(
        "test.npz", known=is_known, label=np.where(is_known, test["logits"].argmax(axis=1), unknown_labels), **test
    )


def write_large_inputs() -> None:
    """Write a million rows of logits, and add 1,000 submissions to a copy of the leaderboards."""
    rng = np.random.default_rng(0)
    row_count = 1_000_000
    is_known = np.arange(row_count) % 5 > 0
    labels = np.where(is_known, rng.integers(1000, size=row_count), rng.integers(1000, 1500, size=row_count))
    np.savez(
        "million.npz", known=is_known, label=labels, logits=rng.standard_normal((row_count, 1000), dtype=np.float32)
    )
    directory = Path("leaderboards/submissions/ossl-cifar10-6-4-n5")
    submission = Submission.load(directory / "dac")
    predictions = load_submitted_run(directory.name, "dac").predictions
    for index in range(1000):
        replace(submission, name=f"copy {index}").save(directory / f"copy-{index}", predictions)


def write_network_inputs() -> None:
    """Write two photo datasets, and download ResNet-18's weights."""
    import timm

    timm.create_model("resnet18", pretrained=True)
    write_photo_dataset(Path("many"), 100)
    write_photo_dataset(Path("few"), 10)


def write_split_inputs() -> None:
    """Write a taxonomy of 100,000 species, and datasets of 1,000 and 100,000 images."""
    rng = np.random.default_rng(0)
    species = np.arange(100_000)
    taxon_sizes = {"kingdom": 50_000, "phylum": 10_000, "class": 2_500, "order": 400, "family": 40, "genus": 4}
    table = pd.DataFrame({rank: [f"{rank}{taxon}" for taxon in species // size] for rank, size in taxon_sizes.items()})
    table.assign(id=species, n_train=rng.integers(300, size=len(species))).to_csv("categories.csv")
    table[:1000].assign(species=[f"species{index}" for index in range(1000)]).to_csv("taxonomy.csv", index=False)
    for name, class_count in (("small", 10), ("large", 1000)):
        paths = [f"species{label}/{index}.jpg" for label in range(class_count) for index in range(100)]
        for path in paths:
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((128, 128)).save(Path(name, path))
        pd.DataFrame({"file": paths, "site": rng.integers(500, size=len(paths))}).to_csv(f"{name}/metadata.csv")
    images = [Path("large", path).read_bytes() for path in paths]
    pd.DataFrame({"image": images, "label": species // 100}).to_parquet("large.parquet")
