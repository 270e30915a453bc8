from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax

from osrbench.evaluation import Record, evaluate
from osrbench.splits import make_split
from tests.helpers.commands import run_cli
from tests.helpers.outputs import DIGITS_PROTOCOL, drop_keys, get_logits, make_model_outputs, make_synthetic_outputs

SPLIT = make_split("digits", "osr")
KNOWN_IDS = SPLIT.class_ids("known")
TABLE = make_synthetic_outputs(SPLIT, margin=4)
FIT = drop_keys(make_model_outputs(SPLIT, "labelled"), "logits", "weight", "bias")
TEST = drop_keys(make_model_outputs(SPLIT, "test"), "logits")


def make_outputs(class_count=6):
    labels = np.arange(600) % (class_count + 4)
    logits = np.random.default_rng(0).normal(size=(600, class_count)) + 4 * (labels[:, None] == np.arange(class_count))
    return {"known": labels < class_count, "label": labels, "logits": logits}


@pytest.mark.parametrize(
    "encode",
    [lambda ids: ids, lambda ids: pd.Index(KNOWN_IDS).get_indexer(ids), lambda ids: "digit " + ids.astype(str)],
)
def test_label_column_in_any_encoding_changes_nothing(encode):
    labelled = evaluate(TABLE.assign(label=encode(TABLE["true_class"])), split=SPLIT)
    assert labelled.results == evaluate(TABLE, split=SPLIT).results


def test_shuffled_label_column_raises():
    with pytest.raises(ValueError, match=r"label column .* contradicts the split"):
        evaluate(TABLE.assign(label=np.roll(TABLE["true_class"], 1)), split=SPLIT)


def test_subset_column_that_contradicts_split_raises():
    table = make_synthetic_outputs(SPLIT, ("test", "labelled"))
    table.loc[table.index[0], "subset"] = "val"
    with pytest.raises(ValueError, match="does not have in its val subset"):
        evaluate(table, split=SPLIT)


def test_training_rows_get_their_subset_from_split():
    table = make_synthetic_outputs(SPLIT, ("test", "labelled", "val"))
    generic = table.assign(subset=table["subset"].where(table["subset"] == "test", "train"))
    assert evaluate(generic, split=SPLIT).results == evaluate(table, split=SPLIT).results


def test_split_column_selects_test_rows():
    table = pd.DataFrame(
        {"Split": ["test"] * 4 + ["train"] * 2, "known": [1, 1, 0, 0, 1, 1], "score": [3, 1, 2, 0, 9, 9]}
    )
    assert evaluate(table).value("auroc") == 0.75


def test_split_column_of_folds_is_ignored():
    assert evaluate({"split": [1, 2], "known": [1, 0], "score": [1, 0]}).value("auroc") == 1


def test_split_column_that_contradicts_subset_column_raises():
    with pytest.raises(ValueError, match="subset is test but split is train"):
        evaluate({"subset": ["test"] * 2, "split": ["test", "train"], "known": [1, 0], "score": [1, 0]})


def test_outputs_without_test_rows_raise():
    with pytest.raises(ValueError, match="no test rows, only val"):
        evaluate({"subset": ["val"] * 2, "known": [1, 0], "label": [0, 1], "score": [1, 0]})


def test_fit_outputs_of_another_seed_name_that_seed():
    split = make_split("digits", seed=1)
    with pytest.raises(ValueError, match="labelled with `seed=1`"):
        evaluate(
            make_model_outputs(split, "test"),
            fit_outputs=make_model_outputs(split, "labelled"),
            protocol=DIGITS_PROTOCOL,
        )


def test_fit_outputs_without_a_known_class_raise():
    is_kept = (SPLIT.subset("labelled")["class_id"] != KNOWN_IDS[2]).to_numpy()
    with pytest.raises(ValueError, match=rf"no labelled sample for 1 of the 6 known classes \({KNOWN_IDS[2]}\)"):
        evaluate(TEST, fit_outputs={key: values[is_kept] for key, values in FIT.items()}, split=SPLIT)


def test_fit_outputs_without_a_known_class_raise_without_split():
    outputs = {"known": [1, 1, 0], "label": list("abc"), "features": np.eye(3)}
    with pytest.raises(ValueError, match=r"known classes \(b\)"):
        evaluate(outputs, fit_outputs={"label": ["a"], "features": np.ones((1, 3))})


@pytest.mark.parametrize("label_offset", [0, 1])
def test_extra_logit_raises_without_split(label_offset):
    outputs = make_outputs()
    with pytest.raises(ValueError, match="7 logits for 6 known classes"):
        evaluate(
            outputs | {"label": outputs["label"] + label_offset, "logits": np.c_[outputs["logits"], np.zeros(600)]}
        )


def test_sorted_top_k_logits_raise():
    outputs = make_outputs()
    with pytest.raises(ValueError, match="top-k values"):
        evaluate(outputs | {"logits": -np.sort(-outputs["logits"])})


def test_permuted_logits_raise_with_their_order():
    outputs = make_outputs()
    with pytest.raises(ValueError, match="if they are 0, 2, 1, 3, 4, 5"):
        evaluate(outputs | {"logits": outputs["logits"][:, [0, 2, 1, 3, 4, 5]]})


def test_stated_logit_order_is_not_questioned():
    outputs = make_outputs()
    record = evaluate(outputs | {"logits": outputs["logits"][:, ::-1]}, logit_classes=range(6))
    assert record.value("closed_set_accuracy") < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_random_logits_pass_order_check(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(10), np.maximum(2, 200 // np.arange(1, 11) ** 2))
    logits = rng.normal(size=(len(labels), 8)) + rng.normal(size=8)
    assert (
        evaluate({"known": labels < 8, "label": labels, "logits": logits}, bootstrap=0).value("closed_set_accuracy")
        < 0.8
    )


def test_repeated_file_names_raise():
    with pytest.raises(ValueError, match="repeats 1 file_name"):
        evaluate({"filename": ["a.jpg", "a.jpg", "b.jpg"], "known": [1, 1, 0], "score": [0.9, 0.1, 0.3]})


def test_file_name_column_serves_as_id():
    assert (
        evaluate(TABLE.rename(columns={"id": "file_name"}), split=SPLIT).results == evaluate(TABLE, split=SPLIT).results
    )


def test_members_with_other_label_order_raise():
    outputs = make_outputs()
    order = np.arange(600).reshape(60, 10)[:, [1, 0, *range(2, 10)]].ravel()
    with pytest.raises(ValueError, match="another order"):
        evaluate([outputs, {key: values[order] for key, values in outputs.items()}])


def test_labels_that_differ_by_case_raise_without_logits():
    with pytest.raises(ValueError, match="'A' and 'a'"):
        evaluate({"known": [1, 1, 0], "label": list("AaX"), "prediction": list("AAA")})


@pytest.mark.parametrize(
    ("key", "normalize"), [("probabilities", softmax), ("logits", softmax), ("logits", log_softmax)]
)
def test_probabilities_give_softmax_results_only(key, normalize):
    outputs = make_outputs()
    record = evaluate(drop_keys(outputs, "logits") | {key: normalize(outputs["logits"], axis=1)})
    expected = evaluate(outputs, rules="msp,entropy")
    assert [result.value for result in record.results] == pytest.approx([result.value for result in expected.results])
    assert "probabilities" in record.left_out["energy"]


def test_percentages_as_probabilities_raise():
    with pytest.raises(ValueError, match="sum to 1"):
        evaluate({"known": [1, 0], "probability_0": [90, 50], "probability_1": [10, 50]})


@pytest.mark.parametrize(
    ("directory", "msp_auroc", "entropy_auroc", "accuracy"),
    [
        ("in_cifar-10_out_cifar-100", 0.968904, 0.968968, 0.9887),
        ("in_roman-numeral_out_mnist", 0.908997, 0.929902, 0.796694),
    ],
)
def test_published_outputs_give_published_results(shared_data, directory, msp_auroc, entropy_auroc, accuracy):
    path = shared_data / "published_outputs" / directory
    is_known = ~np.load(path / "ood_mask.npy").astype(bool)
    labels = np.full(len(is_known), -1)
    labels[is_known] = np.load(path / "in_distribution_test_dataset_class_labels.npy")
    np.savez("outputs.npz", known=is_known, label=labels, probabilities=np.load(path / "pred_probs.npy"))
    run_cli("eval", "--outputs", "outputs.npz", "--out", "run")
    record = Record.load("run")
    values = [record.value("auroc", "msp"), record.value("auroc", "entropy"), record.value("closed_set_accuracy")]
    assert [round(value, 6) for value in values] == [msp_auroc, entropy_auroc, accuracy]


def test_csv_as_users_write_it_is_read():
    lines = [
        "# logit_Sooty Tern,logit_NA,known,label,prediction",
        "2,0,1.0e+00,sooty tern,Sooty Tern",
        "0,3,1.0e+00,NA,NA",
    ]
    Path("outputs.csv").write_text("\n".join([*lines, "1,1,0.0e+00,NA,-1"]))
    record = evaluate("outputs.csv")
    assert [record.value(metric) for metric in ("auroc", "closed_set_accuracy", "balanced_accuracy")] == [1, 1, 1]


def test_class_names_are_accepted_for_logits_and_predictions():
    names = [f"Digit {class_id}" for class_id in range(10)]
    split = replace(SPLIT, classes=SPLIT.classes.assign(name=names))
    logits, known_names = get_logits(TABLE), np.array(names)[KNOWN_IDS]
    outputs = {"id": TABLE["id"], "logits": logits[:, ::-1], "prediction": np.char.upper(known_names[logits.argmax(1)])}
    assert (
        evaluate(outputs, split=split, logit_classes=known_names[::-1]).results == evaluate(TABLE, split=split).results
    )


def test_bytes_that_are_not_utf_8_raise():
    with pytest.raises(ValueError, match="not UTF-8"):
        evaluate({"id": np.array([b"caf\xe9", b"b"]), "known": [1, 0], "score": [1, 0]})


def test_seen_and_unseen_outliers_are_reported_separately(digits_split):
    samples = digits_split.samples
    split = replace(digits_split, samples=samples[(samples["subset"] != "unlabelled") | (samples["class_id"] != 9)])
    test = split.subset("test")
    record = evaluate(
        {"id": test["id"], "score": test["class_id"].map({6: 0, 7: 0, 8: 0, 9: 2}).fillna(1)}, split=split
    )
    assert [record.value("auroc", subset=name) for name in ("seen-outliers", "unseen-outliers")] == [1, 0]


def test_each_outlier_set_is_reported_separately(cifar_directory):
    split = make_split("cifar10", data=cifar_directory, outliers="gaussian,uniform")
    test = split.subset("test")
    record = evaluate(
        {"id": test["id"], "score": test["class_id"].map({10: 0, 11: 2}).fillna(1)}, split=split, bootstrap=0
    )
    subsets = ("seen-outliers", "unseen-outliers", "outliers-gaussian", "outliers-uniform")
    assert [record.value("auroc", subset=name) for name in subsets] == [0.5, 0.5, 1, 0]
