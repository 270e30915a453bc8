from pathlib import Path

import pandas as pd
import pytest

from osrbench import leaderboard
from osrbench.evaluation import evaluate
from osrbench.splits import make_split
from tests.helpers.outputs import get_metric_names, make_synthetic_outputs


def test_evaluate_reads_empty_prediction_as_rejection(offset_split):
    table = make_synthetic_outputs(offset_split)[["id", "true_class"]]
    table["prediction"] = table["true_class"].where(table["true_class"].between(3, 7))
    table.to_csv("decisions.csv")
    record = evaluate("decisions.csv", split=offset_split)
    assert record.value("balanced_accuracy", "prediction") == pytest.approx(6 / 7)
    assert get_metric_names(record) == {"balanced_accuracy", "known_accepted", "unknown_rejected"}
    assert record.threshold_rule == "own"


def test_evaluate_matches_clusters_to_classes(digits_split):
    table = make_synthetic_outputs(digits_split)[["id", "true_class"]]
    record = evaluate(table.assign(cluster=-table["true_class"].clip(upper=8)), split=digits_split)
    class_sizes = table["true_class"].value_counts()
    assert record.value("accuracy_old") == record.value("task_aware_accuracy_old") == 1
    assert record.value("accuracy_new") == pytest.approx(
        1 - class_sizes[[8, 9]].min() / class_sizes[[6, 7, 8, 9]].sum()
    )


def test_novel_training_images_have_their_own_matching_and_rank():
    table = make_synthetic_outputs(make_split("digits", "ncd"), ("test", "unlabelled"))[["id", "subset", "true_class"]]
    table["cluster"] = table["true_class"].where(table["subset"] == "test", -table["true_class"].clip(upper=8))
    class_sizes = table["true_class"][table["subset"] == "unlabelled"].value_counts()
    expected = 1 - class_sizes[[8, 9]].min() / class_sizes.sum()
    record = evaluate(table, protocol="ncd-digits-5", out="run")
    assert record.value("accuracy_new") == 1
    assert record.value("accuracy_new", subset="unlabelled") == expected

    Path("meta.toml").write_text("deterministic = true")
    leaderboard.submit("run", "Mine", meta="meta.toml")
    row = pd.read_csv("leaderboards/ncd-digits-5.csv").iloc[0]
    assert (row["rank"], row["accuracy_new_unlabelled"]) == (1, round(100 * expected, 2))
    assert leaderboard.verify() == 1
