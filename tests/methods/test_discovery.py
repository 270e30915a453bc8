from functools import partial

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from osrbench import metrics
from osrbench.methods import nscl_loss
from osrbench.methods.discovery import ProjectorSettings
from osrbench.methods.nscl import NSCL, NSCLSettings, compute_nscl_terms
from osrbench.methods.spectral import Spectral, SpectralAll
from osrbench.splits import make_split
from tests.helpers.golden import assert_matches_golden, load_golden, make_leaf_tensors
from tests.helpers.training import make_batch, make_context, read_run_outputs, train_briefly

NSCL_CASES = [case for case in load_golden("nscl")["cases"] if case["params"]["mu"] == 1]
NSCL_ARGUMENT_NAMES = ("a", "a2", "y", "u", "u2")
KNOWN_VIEW, NOVEL_VIEW = torch.zeros(3, 4), torch.ones(2, 4)


def make_method_on_projections(method_class, settings):
    """Create a method whose views are taken as its projections."""
    method = method_class(settings, make_context({"unlabelled": 5}))
    method.project_images = lambda projections: (projections,)
    return method


def get_graph_weights(case):
    return {name: case["params"][name] for name in ("alpha", "beta")}


@pytest.mark.parametrize("case", NSCL_CASES)
class TestNSCLGolden:
    def test_terms(self, case):
        inputs = make_leaf_tensors(case)
        projections = [inputs[name] for name in ("a", "a2", "u", "u2")]
        terms = compute_nscl_terms(projections, inputs["y"], NSCLSettings(**get_graph_weights(case)))
        assert_matches_golden({f"t{number}": term for number, term in enumerate(terms, start=1)}, inputs, case)

    def test_loss_function(self, case):
        inputs = make_leaf_tensors(case)
        compute_loss = partial(nscl_loss, *(inputs[name] for name in NSCL_ARGUMENT_NAMES), **get_graph_weights(case))
        losses = {"total": compute_loss(), "total_single_cross_term": compute_loss(cross_term=1)}
        assert_matches_golden(losses, inputs, case)

    def test_loss_function_on_lists_and_class_names(self, case):
        inputs = case["inputs"] | {"y": [f"class {label}" for label in case["inputs"]["y"]]}
        loss = nscl_loss(*(inputs[name] for name in NSCL_ARGUMENT_NAMES), **get_graph_weights(case))
        assert loss.item() == pytest.approx(case["losses"]["total"])

    def test_method(self, case):
        inputs = make_leaf_tensors(case)
        method = make_method_on_projections(NSCL, NSCLSettings(**get_graph_weights(case)))
        batch = make_batch(
            labels=inputs["y"], labelled=[inputs["a"], inputs["a2"]], unlabelled=[inputs["u"], inputs["u2"]]
        )
        assert_matches_golden({"total": sum(method.losses(batch))}, inputs, case)


@pytest.mark.parametrize(
    "views",
    [
        (KNOWN_VIEW, KNOWN_VIEW[:2], NOVEL_VIEW, NOVEL_VIEW),
        (KNOWN_VIEW, KNOWN_VIEW, NOVEL_VIEW[:1], NOVEL_VIEW[:1]),
        (KNOWN_VIEW, KNOWN_VIEW, NOVEL_VIEW, NOVEL_VIEW.T),
    ],
)
def test_nscl_loss_mismatched_views_raise(views):
    with pytest.raises(ValueError, match="two views of each"):
        nscl_loss(*views[:2], [0, 0, 1], *views[2:])


def test_nscl_loss_has_finite_gradient_at_zero_projection():
    known = KNOWN_VIEW.clone().requires_grad_()
    nscl_loss(known, known, [0, 0, 1], NOVEL_VIEW.bfloat16(), NOVEL_VIEW).backward()
    assert known.grad.isfinite().all()


@pytest.mark.parametrize(("method_class", "labelled_count"), [(Spectral, 0), (SpectralAll, 2)])
@pytest.mark.parametrize("case", load_golden("spectral")["cases"])
def test_spectral_loss_matches_golden(case, method_class, labelled_count):
    inputs = make_leaf_tensors(case)
    views = inputs["u"], inputs["u2"]
    batch = make_batch(
        labelled=[view[:labelled_count] for view in views], unlabelled=[view[labelled_count:] for view in views]
    )
    method = make_method_on_projections(method_class, ProjectorSettings(mu=case["params"]["mu"]))
    assert_matches_golden({"total": sum(method.losses(batch))}, inputs, case)


def test_run_is_scored_by_k_means_and_linear_probe():
    record = train_briefly("nscl", {"steps": 30}, out="run")
    outputs = read_run_outputs("run").merge(make_split("digits", "ncd").samples)
    novel_training = outputs[outputs["subset"] == "unlabelled"]
    novel_test = outputs[(outputs["subset"] == "test") & (outputs["class_id"] >= 5)]
    k_means = KMeans(5, n_init=5, random_state=0).fit(np.stack(novel_training["features"]))
    for rows, metric, subset in (
        (novel_training, "accuracy_new", "unlabelled"),
        (novel_test, "task_aware_accuracy_new", "all"),
    ):
        expected = metrics.clustering_accuracy(rows["class_id"], k_means.predict(np.stack(rows["features"])), [])
        assert record.value(metric, subset=subset) == pytest.approx(expected["accuracy_new"])
    assert record.value("task_aware_accuracy_old") == record.value("closed_set_accuracy")
