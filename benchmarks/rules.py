"""Rules, including their fitting, against faiss and pytorch-ood on 512 features and 100 classes."""

from functools import partial

import faiss
import numpy as np
import torch

from benchmarks.peers import PEER_RULES
from benchmarks.synthetic import SyntheticModel, make_synthetic_model
from benchmarks.timing import print_speedup
from osrbench import scores
from osrbench.scores import TrainingStatistics

SHARED_RULES = [name for name in PEER_RULES if not name.startswith(("knn", "nnguide"))]


def run_rules(model: SyntheticModel, specs: list[str]) -> None:
    """Fit the rules, and score the test samples."""
    statistics = TrainingStatistics.from_arrays(**model.training)
    rules = {spec: scores.parse(spec).fit_statistics(statistics) for spec in specs}
    scores.compute_scores(rules, model.test, np.arange(len(model.test["logits"])))


@torch.no_grad()
def run_peer_rules(model: SyntheticModel, specs: list[str]) -> None:
    """Do the same with pytorch-ood."""
    for spec in specs:
        PEER_RULES[spec](model)


def _search_with_faiss(model: SyntheticModel) -> None:
    bank, queries = model.training["features"].copy(), model.test["features"].copy()
    faiss.normalize_L2(bank)
    faiss.normalize_L2(queries)
    index = faiss.IndexFlatL2(bank.shape[1])
    index.add(bank)
    index.search(queries, 50)


def main() -> None:
    """Run the benchmark."""
    for fit_count, test_count, repeats, warmup_runs in ((50_000, 10_000, 3, 1), (500_000, 100_000, 1, 0)):
        print_result = partial(print_speedup, repeats=repeats, warmup_runs=warmup_runs)
        model = make_synthetic_model(fit_count, test_count, 512, 100)
        for label, specs in (
            ("mahalanobis", ["mahalanobis:shrinkage=0"]),
            (f"{len(SHARED_RULES)} shared rules", SHARED_RULES),
        ):
            name = f"{label}, {fit_count:,} + {test_count:,}"
            print_result(name, partial(run_rules, model, specs), partial(run_peer_rules, model, specs))
        model = make_synthetic_model(50_000, test_count, 512, 100)
        name = f"knn against faiss, 50,000 x {test_count:,}"
        print_result(name, partial(run_rules, model, ["knn:k=50"]), partial(_search_with_faiss, model))
