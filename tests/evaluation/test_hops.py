"""Results by hop and by taxonomic rank."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import average_precision_score, roc_auc_score

from osrbench import metrics
from osrbench.evaluation import Record, evaluate
from osrbench.splits import make_split
from tests.helpers.commands import run_cli
from tests.helpers.outputs import get_logits, get_metric_names, make_synthetic_outputs

BIRDS_PROTOCOL = "osr-inat2021-birds"
SPECIES_IDS = np.repeat(np.arange(10_000), 10)


@pytest.fixture(scope="module")
def inat_outputs():
    """Scores that fall with the hop, which is -1 for an omitted species."""
    hops = make_split("inat2021", taxon="birds").classes["hop"].fillna(-1).to_numpy()[SPECIES_IDS]
    sample_ids = [f"val/{species:05}_Some_species/{index}.jpg" for index, species in enumerate(SPECIES_IDS)]
    return pd.DataFrame({"id": sample_ids, "score": np.random.default_rng(0).normal(-0.3 * hops), "hop": hops})


def test_eval_reports_each_hop(inat_outputs):
    inat_outputs.sample(frac=1, random_state=0).to_parquet("birds.parquet")
    result = run_cli("eval", "--outputs", "birds.parquet", "--protocol", BIRDS_PROTOCOL, "--out", "run", "--no-balance")
    record = Record.load("run")
    for hop in range(1, 8):
        rows = inat_outputs[inat_outputs["hop"].isin([0, hop])]
        expected = roc_auc_score(rows["hop"] == 0, rows["score"])
        assert record.value("auroc", subset=f"hop-{hop}") == pytest.approx(expected)
        expected_row = f"score hop-{hop} 7,450 {(rows['hop'] > 0).sum():,} {100 * expected:.2f}"
        assert expected_row in " ".join(result.stdout.split())


def test_evaluate_ignores_omitted_species(inat_outputs):
    record = evaluate(inat_outputs, protocol=BIRDS_PROTOCOL, balance=False)
    assert "Ignored 50 rows of classes that the split omits." in record.notes
    listed_outputs = inat_outputs[inat_outputs["hop"] >= 0]
    assert evaluate(listed_outputs, protocol=BIRDS_PROTOCOL, balance=False).results == record.results


def test_evaluate_balances_inat_hops_as_published(inat_outputs):
    record = evaluate(inat_outputs, protocol=BIRDS_PROTOCOL)
    outputs = inat_outputs.sort_values("id")
    for hop, size in ((1, 2970), (7, 7450)):
        groups = [outputs["score"][outputs["hop"] == group_hop].to_numpy() for group_hop in (0, hop)]
        subsamples = [np.random.RandomState(0).choice(group, size, replace=False) for group in groups]
        expected = average_precision_score(np.repeat([0, 1], size), -np.concatenate(subsamples))
        assert record.counts[f"hop-{hop}"] == {"known": size, "unknown": size}
        assert record.value("aupr", subset=f"hop-{hop}") == pytest.approx(expected)
    assert record.counts["all"] == {"known": 7450, "unknown": 92_500}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.iloc[1:], "species 0 has 9"),
        (lambda table: table.assign(id=table["id"].str.replace("val/", "train/")), "official file_name"),
    ],
)
def test_evaluate_incomplete_inat_outputs_raises(inat_outputs, corrupt, message):
    with pytest.raises(ValueError, match=message):
        evaluate(corrupt(inat_outputs), protocol=BIRDS_PROTOCOL)


def test_evaluate_infers_lineages_from_inat_file_names():
    sample_ids = [
        f"val/{species:05}_K_P_C_O_F_G{species // 4}_epithet/{i}.jpg" for i, species in enumerate(SPECIES_IDS)
    ]
    known_ids = make_split("inat2021", taxon="birds").class_ids("known")
    record = evaluate({"id": sample_ids, "prediction": np.full(len(sample_ids), known_ids[0])}, protocol=BIRDS_PROTOCOL)
    assert record.value("closed_set_accuracy_genus") == pytest.approx((known_ids // 4 == known_ids[0] // 4).mean())


class TestRanks:
    split = make_split("digits", "osr", known=8)
    known_ids = split.class_ids("known")
    table = make_synthetic_outputs(split)
    is_known = table["true_class"].isin(known_ids)
    taxon_by_class = split.classes.set_index("id")["lookalikes"]
    predicted_classes = known_ids[get_logits(table).argmax(1)]
    predicted_taxa = taxon_by_class[predicted_classes].to_numpy()
    rank_accuracy = (predicted_taxa == taxon_by_class[table["true_class"]].to_numpy())[is_known].mean()

    def make_coarse_outputs(self):
        known_taxa = np.unique(self.taxon_by_class[self.known_ids])
        return {"id": self.table["id"], "logits": 2.0 * (self.predicted_taxa[:, None] == known_taxa)}

    def test_accuracy_is_reported_at_each_rank(self):
        record = evaluate(self.table, split=self.split)
        assert record.value("closed_set_accuracy_lookalikes") == pytest.approx(self.rank_accuracy)

    def test_calibration_error_uses_top_probability(self):
        confidences = softmax(get_logits(self.table), axis=1).max(1)[self.is_known]
        is_correct = (self.predicted_classes == self.table["true_class"])[self.is_known]
        expected = metrics.calibration_error(confidences, is_correct)
        assert evaluate(self.table, split=self.split).value("calibration_error") == pytest.approx(expected)

    def test_coarse_logits_without_rank_raise(self):
        with pytest.raises(ValueError, match="give `rank=lookalikes`"):
            evaluate(self.make_coarse_outputs(), split=self.split)

    def test_coarse_model_is_measured_at_its_rank_only(self):
        record = evaluate(self.make_coarse_outputs(), split=self.split, rank="Lookalikes")
        assert record.value("closed_set_accuracy_lookalikes") == pytest.approx(self.rank_accuracy)
        assert "closed_set_accuracy" not in get_metric_names(record)
