from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from osrbench.evaluation import evaluate
from osrbench.evaluation.outputs_io import read_outputs
from tests.helpers.commands import run_cli_expecting_error
from tests.helpers.files import truncate_file
from tests.helpers.outputs import get_logits, make_synthetic_outputs

CLEAN_CSV = "id,known,score\na,true,0.9\nb,false,0.25\nc,true,0.5\nd,false,0.75\n"
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'id,known,score\na,true,"0,9"\nb,false,"0,25"\nc,true,"0,5"\nd,false,"0,75"\n',
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "byte order mark and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "title": 'Score\n\nThe 12" model, by id\n' + CLEAN_CSV,
    "blank rows": CLEAN_CSV.replace("\nb", "\n\n,,\n  \nb") + ",,\n",
    "upper case and spaces": CLEAN_CSV.upper().replace(",", " , "),
    "index and empty column": "".join(f"{index or ''},{line},\n" for index, line in enumerate(CLEAN_CSV.splitlines())),
    "ones and zeros": CLEAN_CSV.replace("true", "1.0").replace("false", "0"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_evaluate_csv_variant(text):
    Path("scores.csv").write_text(text, encoding="utf-8", newline="")
    record = evaluate("scores.csv")
    assert record.value("auroc") == 0.75
    assert record.counts == {"all": {"known": 2, "unknown": 2}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("0.25", "NaN"), "NaN, empty or infinite value under 'score' in 1 row (first: b)"),
        (CLEAN_CSV.replace("0.25", ""), "(first: b)"),
        (CLEAN_CSV.replace("0.25", "high"), "'high' under 'score' in row 3"),
        (CLEAN_CSV.replace("0.25", '"1,250"'), "decimals or thousands"),
        (CLEAN_CSV.replace("0.25", "0,25"), "3 columns in its header but 4 in row 3 ('b,false,0,25')"),
        ("Title\n" + CLEAN_CSV.replace("\nb", "\n\n \nb").replace("0.25", "high"), "in row 6"),
        ("known,score\n1,1\n\n0,inf\n", "(first: row 4)"),
        (CLEAN_CSV.replace("false", "maybe"), "'maybe' under 'known' in row 3"),
        (CLEAN_CSV.replace("b,false", "b,"), "nothing under 'known' in 1 row (first: b)"),
        (CLEAN_CSV.replace("c,", "a,"), "repeats 1 id (first: a)"),
        (CLEAN_CSV.replace("id,", "Score,"), "more than one column named 'score'"),
        (CLEAN_CSV.replace("score", "confidence"), "nothing to evaluate"),
        (CLEAN_CSV.replace("known", "ood"), "add a known column"),
        (CLEAN_CSV.replace("false", "true"), "no unknown samples"),
        ("id,known,score\n", "no rows"),
        ("", "no header row"),
        (CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        ((CLEAN_CSV * 2000 + "é,true,1\n").encode("latin-1"), "not UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_eval_malformed_csv_fails_without_writing(content, message):
    Path("scores.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert message in run_cli_expecting_error("eval", "--outputs", "scores.csv")
    assert not Path("runs").exists()


def test_evaluate_gives_same_results_for_every_format(digits_split):
    table = make_synthetic_outputs(digits_split)
    sample_ids, logits = table["id"].to_numpy(str), get_logits(table)
    table[table.columns[::-1]].to_csv("columns.csv")
    table.set_index("id").to_parquet("columns.parquet")
    pd.DataFrame({"id": sample_ids, "logits": list(logits)}).to_parquet("lists.parquet")
    np.savez("arrays.npz", id=sample_ids, logits=logits)
    np.savez("bytes.npz", id=sample_ids.astype("S"), logits=logits[:, ::-1], classes=np.arange(6)[::-1])
    metadata = {"classes": "[5, 4, 3, 2, 1, 0]"}
    pq.write_table(pa.table({"id": sample_ids, "logits": list(logits[:, ::-1])}, metadata=metadata), "classes.parquet")
    expected = evaluate({"id": sample_ids, "logits": logits}, split=digits_split).results
    assert [evaluate(path, split=digits_split).results for path in list(Path().iterdir())] == [expected] * 6


def test_logit_columns_are_ordered_numerically():
    columns = {f"logit_{index}": [2.0 * (index == 10), 0] for index in sorted(range(12), key=str)}
    assert evaluate({"known": [True, False], "label": [10, 99], **columns}).value("closed_set_accuracy") == 1


def test_eval_never_unpickles_npz():
    class PickleProbe:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    np.savez("outputs.npz", id=np.array([PickleProbe()]), score=[1.0])
    assert "never unpickled" in run_cli_expecting_error("eval", "--outputs", "outputs.npz")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["outputs.npz", "outputs.parquet"])
@pytest.mark.parametrize("byte_count", [0, 200])
def test_eval_truncated_file_fails(name, byte_count):
    np.savez("outputs.npz", score=np.arange(99.0))
    pd.DataFrame({"score": np.arange(99.0)}).to_parquet("outputs.parquet")
    truncate_file(name, byte_count)
    assert f"{name} is truncated" in run_cli_expecting_error("eval", "--outputs", name)


def test_read_outputs_concatenates_row_groups():
    logits = np.random.default_rng(0).normal(size=(2500, 3)).astype(np.float32)
    pd.DataFrame({"logits": list(logits)}).to_parquet("outputs.parquet", row_group_size=700)
    assert np.array_equal(read_outputs("outputs.parquet").matrices["logits"], logits)


def test_eval_ragged_logits_fails():
    pd.DataFrame({"known": [True, False], "logits": [[1.0, 2.0, 3.0], [1.0]]}).to_parquet("outputs.parquet")
    assert "unequal length" in run_cli_expecting_error("eval", "--outputs", "outputs.parquet")


@pytest.mark.parametrize("name", ["large.npz", "large.parquet", "large.csv"])
def test_eval_file_above_uncompressed_limit_fails(monkeypatch, name):
    columns = {"known": np.arange(5000) % 2, "logit_0": np.zeros(5000), "logit_1": np.zeros(5000)}
    np.savez_compressed("large.npz", **columns)
    pd.DataFrame(columns).to_parquet("large.parquet")
    pd.DataFrame(columns).to_csv("large.csv")
    monkeypatch.setattr("osrbench.evaluation.outputs_io.MAX_UNCOMPRESSED_BYTES", 20_000)
    assert "and the limit is" in run_cli_expecting_error("eval", "--outputs", name)
