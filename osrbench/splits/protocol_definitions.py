"""The declaration of every protocol. After adding one, pin its hashes with `tools/package_splits.py`."""

from collections.abc import Iterator
from dataclasses import replace

from osrbench.splits.builders.imagenet30 import LABELLED_PERCENTAGES
from osrbench.splits.builders.inat2021 import PUBLISHED_SEED
from osrbench.splits.protocol import Protocol

GGR_PAPER = "Chen et al., 2026"
NSCL_PAPER = "Sun et al., 2023"
INAT_OSR_PAPER = "Lang et al., 2024"
SSB_PAPER = "Vaze et al., 2022"
OSRBENCH = "osrbench"
CUB_HOPS_SUMMARY = "104 known birds, and 96 others at hops 1 to 4"

# By taxon and `mini`, without the images of omitted species.
INAT2021_SUBSET_SIZES = {
    ("birds", False): {"labelled": 189_290, "val": 21_033, "test": 99_950},
    ("birds", True): {"labelled": 33_525, "val": 3_725, "test": 99_950},
    ("insects", False): {"labelled": 359_056, "val": 39_896, "test": 99_750},
    ("insects", True): {"labelled": 67_545, "val": 7_505, "test": 99_750},
}


def iter_protocols() -> Iterator[Protocol]:
    """Yield every protocol, in the order in which they are listed."""
    yield from _iter_cub_protocols()
    yield from _iter_ossl_protocols()
    yield from _iter_ncd_protocols()
    yield from _iter_gcd_protocols()
    yield from _iter_osr_protocols()


def _iter_cub_protocols() -> Iterator[Protocol]:
    yield Protocol("osr-cub-hops", "osr", "cub", {"seed": 0}, CUB_HOPS_SUMMARY, OSRBENCH)
    yield Protocol(
        name="osr-cub-ssb",
        task="osr",
        source="cub",
        options={"seed": 0, "classes": "ssb"},
        summary="the Semantic Shift Benchmark: 100 known birds, and 32 easy and 68 hard unknown ones",
        origin=SSB_PAPER,
        primary_subset="hard",
    )
    yield Protocol(
        "ossl-cub-hops-n5", "ossl", "cub", {"labels_per_class": 5}, f"{CUB_HOPS_SUMMARY}; 5 labels a class", OSRBENCH
    )
    yield Protocol("ncd-cub-hops", "ncd", "cub", {"seed": 0}, f"{CUB_HOPS_SUMMARY} to be clustered", OSRBENCH)


def _iter_gcd_protocols() -> Iterator[Protocol]:
    for source, known_count in (("digits", 5), ("cub", 100), ("cifar10", 5), ("cifar100", 80)):
        summary = f"{known_count} known classes with half of their images labelled; all others are to be clustered"
        protocol = Protocol(f"gcd-{source}", "gcd", source, {"seed": 0}, summary, SSB_PAPER)
        yield replace(protocol, origin=OSRBENCH, demonstrates="gcd-cub") if source == "digits" else protocol


def _iter_ossl_protocols() -> Iterator[Protocol]:
    yield replace(_make_ossl_protocol("digits", 6, 4, 5), origin=OSRBENCH, demonstrates="ossl-cifar10-6-4-n5")
    for source, known_count, unknown_count, correlated in (
        ("cifar10", 6, 4, False),
        ("cifar10", 6, 4, True),
        ("cifar100", 20, 80, False),
        ("cifar100", 20, 80, True),
        ("cifar100", 50, 50, False),  # 50 classes cannot be spread evenly over 20 superclasses.
    ):
        for labels_per_class in (5, 10, 25):
            yield _make_ossl_protocol(source, known_count, unknown_count, labels_per_class, correlated)
    for percent in LABELLED_PERCENTAGES:
        yield Protocol(
            name=f"ossl-imagenet30-20-10-p{percent}",
            task="ossl",
            source="imagenet30",
            options={"labelled_percent": percent, "seed": 0},
            summary=f"20 known and 10 unknown classes, {percent}% labelled",
            origin=GGR_PAPER,
        )


def _iter_ncd_protocols() -> Iterator[Protocol]:
    yield replace(_make_ncd_protocol("digits", 5), origin=OSRBENCH, demonstrates="ncd-cifar10-5")
    for source, known_count in (("cifar10", 5), ("cifar100", 80), ("cifar100", 50)):
        yield _make_ncd_protocol(source, known_count)


def _iter_osr_protocols() -> Iterator[Protocol]:
    yield Protocol(
        name="osr-digits-hops",
        task="osr",
        source="digits",
        options={"seed": 0},
        summary="hops 1 and 2 in a tree of look-alike digits, derived from the training images",
        origin=OSRBENCH,
        demonstrates="osr-inat2021-birds",
    )
    yield Protocol(
        name="osr-cifar100-hops",
        task="osr",
        source="cifar100",
        options={"seed": 0},
        summary="hops 1 and 2 over the superclasses",
        origin=OSRBENCH,
    )
    for (taxon, mini), subset_sizes in INAT2021_SUBSET_SIZES.items():
        yield Protocol(
            name=f"osr-inat2021-{taxon}{'-mini' if mini else ''}",
            task="osr",
            source="inat2021",
            options={"taxon": taxon, "seed": PUBLISHED_SEED, "mini": mini},
            summary=f"known {taxon}{' from train_mini' if mini else ''}, and unknown species at hops 1 to 7",
            origin=INAT_OSR_PAPER,
            subset_sizes=subset_sizes,
        )


def _make_ossl_protocol(
    source: str, known_count: int, unknown_count: int, labels_per_class: int, correlated: bool = False
) -> Protocol:
    unknown_classes = f"{unknown_count} similar unknown" if correlated else f"{unknown_count} unknown"
    return Protocol(
        name=f"ossl-{source}-{known_count}-{unknown_count}{'-correlated' if correlated else ''}-n{labels_per_class}",
        task="ossl",
        source=source,
        options={"known": known_count, "labels_per_class": labels_per_class, "correlated": correlated},
        summary=f"{known_count} known and {unknown_classes} classes, {labels_per_class} labels a class",
        origin=GGR_PAPER,
    )


def _make_ncd_protocol(source: str, known_count: int) -> Protocol:
    return Protocol(
        name=f"ncd-{source}-{known_count}",
        task="ncd",
        source=source,
        options={"known": known_count, "seed": 0},
        summary=f"the first {known_count} classes known, the others to be clustered",
        origin=NSCL_PAPER,
    )
