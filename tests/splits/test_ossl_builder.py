import hashlib

import numpy as np
import pytest

from osrbench.data.array_source import ArrayDataset, ArraySubset
from osrbench.data.sources.cifar import Cifar
from osrbench.splits import Split, make_split
from tests.helpers.commands import run_cli
from tests.helpers.golden import load_golden

GOLDEN_INDICES = load_golden("ossl_labelled_indices")
GOLDEN_RANKS = load_golden("ossl_split_ranks")["cases"]


@pytest.mark.parametrize("case", GOLDEN_INDICES["cases"], ids=lambda case: case["name"])
def test_labelled_images_match_golden(cifar_directory, case):
    options = ["--known", case["K"], "--labels-per-class", case["num_labels"] // case["K"], "--seed", case["seed"]]
    run_cli("make-splits", case["dataset"], "--task", "ossl", *options, "--data", cifar_directory, "--out", "split")
    split = Split.load("split")
    labelled = split.subset("labelled")
    assert labelled["id"].tolist() == [f"train/{index}" for index in case["indices"]]
    assert labelled["class_id"].tolist() == case["original_labels"]
    assert split.class_ids("known")[case["new_labels"]].tolist() == case["original_labels"]
    training_labels = split.subset("unlabelled")["class_id"].to_numpy(np.uint8)
    assert hashlib.sha256(training_labels).hexdigest() == GOLDEN_INDICES["train_label_sha256"][case["dataset"]]
    assert len(split.subset("test")) == 10_000


@pytest.mark.parametrize("case", GOLDEN_RANKS)
def test_known_classes_and_within_class_ranks_match_golden(monkeypatch, tmp_path, case):
    class_count = len(case["original_class_of_new_label"])
    subset = ArraySubset(None, np.arange(50_000) % class_count, np.arange(50_000))  # Any order of labels will do.
    dataset = ArrayDataset(["name"] * class_count, {"train": subset, "test": subset})
    monkeypatch.setattr(Cifar, "load_dataset", lambda _: dataset)
    split = make_split(
        case["dataset"],
        seed=case["seed"],
        data=tmp_path,
        known=case["K"],
        labels_per_class=case["num_labels"] // case["K"],
        correlated=case["correlated"],
    )
    assert split.class_ids("known").tolist() == case["original_class_of_new_label"][: case["K"]]
    ranks = split.subset("labelled")["position"].to_numpy().reshape(case["K"], -1) // class_count
    assert ranks.tolist() == case["rank_within_class"]


def test_outlier_mixture_matches_ggr_code_draw(cifar_directory):
    options = {"data": cifar_directory, "correlated": True, "seed": 3}
    mixture_split = make_split("cifar10", unlabelled=20_000, outlier_share=0.5, **options)
    full_split = make_split("cifar10", **options)
    unlabelled = mixture_split.subset("unlabelled")
    assert mixture_split.subset("labelled").equals(full_split.subset("labelled"))
    assert unlabelled["class_id"].value_counts().sort_index().tolist() == [1671] * 6 + [2501] * 4
    rng = np.random.RandomState(3)
    labels = full_split.subset("unlabelled")["class_id"].to_numpy()
    expected_positions = [
        rng.choice(np.flatnonzero(labels == label), 1671 if label < 6 else 2501, replace=False)
        for label in GOLDEN_RANKS[4]["original_class_of_new_label"]
    ]
    assert unlabelled["position"].tolist() == sorted(np.concatenate(expected_positions))
