import numpy as np
import pytest

from osrbench.evaluation import evaluate
from osrbench.methods.dac import compute_head_agreement
from osrbench.methods.iomatch import IOMatch
from osrbench.methods.openmatch import OpenMatch
from osrbench.methods.safe_student import SafeStudent
from osrbench.methods.uagreg import UAGreg
from tests.helpers.golden import load_golden, make_leaf_tensors

GOLDEN = load_golden("ossl_scores")
INPUTS = {name: tensor.detach() for name, tensor in make_leaf_tensors(GOLDEN).items()}
SCORES = {
    "fixmatch": INPUTS["z"].softmax(1).amax(1),
    "openmatch": 1 - OpenMatch.compute_score(INPUTS["z"], INPUTS["o"]),  # The authors' is the outlier probability.
    "iomatch": IOMatch.compute_score(INPUTS["z"], INPUTS["o"]),
    "dac": compute_head_agreement(INPUTS["c"].softmax(2)),
    "mtc": INPUTS["b"][:, 0].sigmoid(),
    "safestudent": SafeStudent.compute_score(INPUTS["z"]),
    "uagreg": UAGreg.compute_score(INPUTS["v"]),
}


@pytest.mark.parametrize("method", SCORES)
def test_score_matches_golden(method):
    np.testing.assert_allclose(SCORES[method], GOLDEN["methods"][method]["score"], atol=1e-6)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("fixmatch", {"rules": "msp", "threshold": 0.95}),
        ("openmatch", {"higher_is": "unknown"}),
        ("iomatch", {}),
        ("dac", {}),
        ("mtc", {}),
        ("safestudent", {}),
        ("uagreg", {}),
    ],
)
def test_threshold_and_accuracies_match_golden(method, options):
    values, expected = SCORES[method], GOLDEN["methods"][method]
    outputs = {"known": INPUTS["y"] < GOLDEN["K"], "label": INPUTS["y"], "logits": INPUTS["z"], "score": values}
    record = evaluate(outputs, **{"rules": "score", "threshold": "otsu-test", **options})
    (threshold,) = record.thresholds["0"].values()
    if method == "dac":  # The authors scale its scores to [0, 1].
        threshold = ((threshold - values.min()) / (values.max() - values.min())).item()
    assert threshold == pytest.approx(expected["threshold"], abs=1e-5)
    assert record.value("balanced_accuracy") == pytest.approx(expected["open_balanced_acc"])
    assert record.value("closed_set_accuracy") == pytest.approx(expected["closed_acc"])
