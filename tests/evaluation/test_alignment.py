"""Joining outputs to a split."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import average_precision_score, roc_auc_score

from osrbench.evaluation import evaluate
from osrbench.splits import make_split
from tests.helpers.commands import run_cli, run_cli_expecting_error
from tests.helpers.outputs import DIGITS_PROTOCOL, get_logits, make_synthetic_outputs


def test_evaluate_joins_rows_by_id(offset_split):
    table = make_synthetic_outputs(offset_split)
    logits, is_known = get_logits(table), table["true_class"].between(2, 7)
    record = evaluate(table.sample(frac=1, random_state=1).set_index("id"), split=offset_split)
    assert record.value("auroc", "msp") == pytest.approx(roc_auc_score(is_known, softmax(logits, axis=1).max(1)))
    assert record.value("aupr", "max-logit") == pytest.approx(average_precision_score(~is_known, -logits.max(1)))


def test_evaluate_maps_logits_to_known_classes_in_ascending_order(offset_split):
    table = make_synthetic_outputs(offset_split)
    is_correct = get_logits(table).argmax(1) + 2 == table["true_class"]
    expected = is_correct[table["true_class"].between(2, 7)].mean()
    assert evaluate(table, split=offset_split).value("closed_set_accuracy") == pytest.approx(expected)


def test_evaluate_custom_split_has_no_protocol_or_hops(offset_split):
    record = evaluate(make_synthetic_outputs(offset_split), split=offset_split)
    assert {result.subset for result in record.results} == {"all"}
    assert record.protocol is None


def test_evaluate_selects_known_columns_by_logit_classes(offset_split):
    table = make_synthetic_outputs(offset_split)
    outputs = {"id": table["id"], "logits": np.pad(get_logits(table), ((0, 0), (2, 2)), constant_values=99)}
    record = evaluate(outputs, split=offset_split, logit_classes=range(10))
    assert record.results == evaluate(table, split=offset_split).results


def test_evaluate_reads_class_ids_from_logit_headers(offset_split):
    table = make_synthetic_outputs(offset_split)
    renamed = table.rename(columns={f"logit_{index}": f"logit_{index + 2}" for index in range(6)})
    assert evaluate(renamed, split=offset_split).results == evaluate(table, split=offset_split).results


@pytest.mark.parametrize(
    "labels",
    [
        ["crow", "wren", "wren", "owl"],
        ["crow", "wren", "Wren.", "owl"],
        ["A", "a", "a", "b"],
        [3, 20, 20, 4],
        [0, 1, 1, None],
        [0.0, 1.0, 1.0, 0.0],
    ],
)
def test_evaluate_without_split_orders_logits_by_label(labels):
    outputs = {"known": [True, True, True, False], "label": labels, "logits": [[2, 0], [0, 2], [2, 0], [0, 0]]}
    assert evaluate(outputs).value("closed_set_accuracy") == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.iloc[12:], "has no row for 12 of the split's 500 test samples (first: test/"),
        (lambda table: pd.concat([table, table.iloc[3:5]]), "repeats 2 ids (first: test/"),
        (lambda table: table.drop(columns="id"), "never matched by position"),
        (
            lambda table: table.assign(id=range(500)),
            "500 ids (first: 0) not among the split's test samples, whose ids look like",
        ),
        (lambda table: table.assign(subset="tests"), "did you mean 'test'"),
        (lambda table: table.assign(logit_3=np.nan), "NaN"),
        (lambda table: table.assign(logit_6=0), "7 logits for 6 known classes (one may stand for unknown)"),
        (lambda table: table.rename(columns={"logit_0": "logit_6"}), "missing: 7"),
        (lambda table: table.assign(prediction=0), "not column numbers"),
        (lambda table: table.assign(known=table["true_class"] < 6), "contradicts the split"),
    ],
)
def test_eval_outputs_inconsistent_with_split_fails(offset_split, corrupt, message):
    offset_split.save("split")
    corrupt(make_synthetic_outputs(offset_split)).to_csv("outputs.csv", index=False)
    assert message in run_cli_expecting_error("eval", "--outputs", "outputs.csv", "--split", "split")


@pytest.fixture
def seed_2_split():
    split = make_split("digits", seed=2)
    split.save("split")
    make_synthetic_outputs(split).to_csv("outputs.csv")
    return split


def test_eval_identifies_protocol_and_seed_of_saved_split(seed_2_split):
    record = json.loads(run_cli("eval", "--outputs", "outputs.csv", "--split", "split", "--json").stdout)
    assert record["protocol"] == DIGITS_PROTOCOL
    assert record["split_hashes"] == {"2": seed_2_split.hash}
    assert record["budget"] == "external"
    assert list(record["results"][0]) == ["rule", "subset", "metric", "value", "seed", "low", "high"]
    assert {row["seed"] for row in record["results"]} == {2, None}


def test_evaluate_split_under_another_seed_has_no_protocol(seed_2_split):
    assert evaluate("outputs.csv", split="split", seed=1).protocol is None
