"""Fitting rules on training outputs, and the barriers against test data."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from benchmarks.synthetic import make_synthetic_model
from osrbench import scores
from osrbench.errors import RuleNotApplicableError
from osrbench.evaluation import Record, evaluate
from osrbench.evaluation.outputs_io import write_outputs
from osrbench.splits import make_split
from tests.helpers.commands import run_cli
from tests.helpers.outputs import concatenate_subsets, drop_keys, make_model_outputs

SPLIT = make_split("digits", "osr")
KNOWN_IDS = SPLIT.class_ids("known")
TEST, VAL, FIT = (make_model_outputs(SPLIT, subset) for subset in ("test", "val", "labelled"))
IS_KNOWN = SPLIT.subset("test")["class_id"].isin(KNOWN_IDS).to_numpy()
FEW_FIT = {key: values[::30] for key, values in drop_keys(FIT, "weight", "bias").items()}
TEST_WITHOUT_IDS = drop_keys(TEST, "id") | {"known": IS_KNOWN, "label": SPLIT.subset("test")["class_id"]}
FIT_WITHOUT_IDS = drop_keys(FIT, "id") | {"label": SPLIT.subset("labelled")["class_id"]}


def test_eval_with_fit_outputs_runs_all_applicable_rules():
    SPLIT.save("split")
    np.savez("test.npz", **TEST)
    write_outputs(Path("fit.parquet"), FIT)
    result = run_cli(
        "eval", "--outputs", "test.npz", "--fit-outputs", "fit.parquet", "--split", "split", "--out", "run"
    )
    record = Record.load("run")
    assert record.left_out.keys() == {"ensemble", "disagreement", "member-max"}
    assert "Left out disagreement, ensemble, member-max: needs the logits of several --outputs." in result.stdout
    assert {*record.rules, *record.left_out} == set(scores.RULES.get_names()) - {"odin"}
    assert record.rules["vim"]["settings"] == {"dimensions": 8}


def test_evaluate_equals_separately_fitted_rules():
    record = evaluate(TEST, fit_outputs=FIT, split=SPLIT)
    training = drop_keys(FIT, "id") | {"labels": np.searchsorted(KNOWN_IDS, SPLIT.subset("labelled")["class_id"])}
    assert len(record.rules) > 20
    for name in record.rules:
        values = scores.create(name).fit(**training).score(**drop_keys(TEST, "id"))
        assert record.value("auroc", name) == pytest.approx(roc_auc_score(IS_KNOWN, values)), name


def test_evaluate_leaves_out_inapplicable_rules():
    record = evaluate(TEST, fit_outputs=FEW_FIT, split=SPLIT, rules="all")
    assert "mahalanobis" in record.rules
    assert "lower tail" in record.left_out["openmax"]
    assert "the head's weight and bias" in record.left_out["react"]


def test_evaluate_without_fit_outputs_leaves_out_fitted_rules():
    assert "`fit_outputs`" in evaluate(TEST, split=SPLIT, rules="all").left_out["knn"]


@pytest.mark.parametrize(
    ("rule", "message"), [("knn:k=50", "knn:k=50: k is 50"), ("react", "react needs `fit_outputs` with the head")]
)
def test_evaluate_named_inapplicable_rule_raises(rule, message):
    with pytest.raises(RuleNotApplicableError, match=message):
        evaluate(TEST, fit_outputs=FEW_FIT, split=SPLIT, rules=f"all,{rule}")


def test_evaluate_derives_logits_from_head_over_more_classes():
    wide_head = {
        "weight": np.vstack([np.ones(16), FIT["weight"]]),
        "bias": [99, *FIT["bias"]],
        "classes": [77, *KNOWN_IDS],
    }
    options = {"split": SPLIT, "rules": "msp,react,she", "bootstrap": 0}
    record = evaluate(drop_keys(TEST, "logits"), fit_outputs=drop_keys(FIT, "logits") | wide_head, **options)
    expected = [result.value for result in evaluate(TEST, fit_outputs=FIT, **options).results]
    assert [result.value for result in record.results] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fit_outputs", "message"),
    [
        (drop_keys(concatenate_subsets(labelled=FIT, test=TEST), "subset"), "500 test samples"),
        (FIT | {"subset": ["test"] * len(FIT["id"])}, "nothing may be fitted"),
        (drop_keys(FIT, "id"), "no id column"),
        (VAL, "no labelled samples"),
        (FIT | {"id": np.char.add("x", FIT["id"])}, "not among the split's training"),
        (FIT | {"weight": FIT["weight"][::-1]}, "do not map the features"),
        ({"id": FIT["id"], "features": FIT["features"][:, 1:]}, "16 and 15 features"),
    ],
)
def test_evaluate_leaking_or_inconsistent_fit_outputs_raise(fit_outputs, message):
    with pytest.raises(ValueError, match=message):
        evaluate(TEST, fit_outputs=fit_outputs, split=SPLIT)


@pytest.mark.parametrize("outputs", [TEST_WITHOUT_IDS, drop_keys(TEST_WITHOUT_IDS, "label")])
def test_evaluate_without_split_fits_on_label_column(outputs):
    expected = evaluate(TEST, fit_outputs=FIT, split=SPLIT, rules="ghost").value("auroc")
    assert evaluate(outputs, fit_outputs=FIT_WITHOUT_IDS, rules="ghost").value("auroc") == expected


@pytest.mark.parametrize(
    ("outputs", "fit_outputs", "message"),
    [
        (TEST_WITHOUT_IDS, TEST_WITHOUT_IDS, "unknown samples among"),
        (TEST_WITHOUT_IDS, drop_keys(TEST_WITHOUT_IDS, "known", "label"), "the test samples' own"),
        (
            TEST_WITHOUT_IDS | {"id": range(500)},
            FIT_WITHOUT_IDS | {"id": range(499, 499 + len(FIT["id"]))},
            "1 test sample ",
        ),
    ],
)
def test_evaluate_without_split_leaking_fit_outputs_raise(outputs, fit_outputs, message):
    with pytest.raises(ValueError, match=message):
        evaluate(outputs, fit_outputs=fit_outputs, rules="knn")


def test_evaluate_fits_on_labelled_part_of_unlabelled_subset_only(digits_split):
    samples = digits_split.samples[digits_split.samples["subset"] != "labelled"]
    features = np.random.default_rng(0).normal(size=(len(samples), 3))
    outputs = {"id": samples["id"], "subset": samples["subset"], "features": features}
    record = evaluate(outputs, split=digits_split, rules="knn:k=30")
    bank = features[samples["id"].isin(digits_split.subset("labelled")["id"])]
    expected_scores = -cdist(features[samples["subset"] == "test"], bank, "cosine").max(1)
    is_known = digits_split.subset("test")["class_id"] < 6
    assert record.value("auroc") == pytest.approx(roc_auc_score(is_known, expected_scores))


def test_default_rules_neither_copy_bank_nor_store_its_logits():
    training, test = make_synthetic_model(fit_count=60_000, test_count=20, feature_dim=256, class_count=300)
    peaks = []
    for row_count in (30_000, 60_000):  # The difference excludes the work space, whose size is fixed.
        fit_outputs = {"label": training["labels"][:row_count], "features": training["features"][:row_count]}
        fit_outputs |= {key: training[key] for key in ("weight", "bias")}
        tracemalloc.start()
        evaluate({"known": np.arange(20) < 10, **test}, fit_outputs=fit_outputs, rules="knn,nnguide,react", bootstrap=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.5 * training["features"][30_000:].nbytes
