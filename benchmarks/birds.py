"""The iNat2021 birds job with all default rules: 189,290 + 100,000 samples, 2,048 features and 745 logits.

At full size it is compared with its matrix products alone. At a tenth, the rules that pytorch-ood has are compared.
"""

import tempfile
from functools import partial

import numpy as np
import torch

from benchmarks.synthetic import BIRDS
from benchmarks.timing import measure_process, measure_seconds, print_speedup, write_inputs

TILE_ROWS = 4096


def count_multiplications() -> dict[str, int]:
    """Return the multiplications that the default rules need at the least, by precision."""
    fit_count, test_count, feature_dim, class_count = BIRDS
    covariances = 2 * fit_count * feature_dim**2 // 2  # Of the features, and of the unit-norm ones. Both are symmetric.
    rotations = 4 * test_count * feature_dim**2  # Within classes and overall, for each of the two.
    residuals = (fit_count + test_count) * feature_dim**2 // 2  # vim
    # The fit logits; four Mahalanobis rules, plda and six heads; kl-matching and plda's two forms.
    class_products = class_count * (feature_dim * (fit_count + 11 * test_count) + 3 * class_count * test_count)
    return {
        "float32": fit_count * test_count * feature_dim,  # One search, for knn and nnguide.
        "float64": covariances + rotations + residuals + class_products,
    }


def measure_product_seconds() -> float:
    """Return the time of those multiplications, at the best rate that NumPy reaches on large square tiles."""
    seconds = 0.0
    for dtype, count in count_multiplications().items():
        first, second = np.random.default_rng(0).random((2, TILE_ROWS, TILE_ROWS), dtype)
        seconds += min(measure_seconds(partial(np.matmul, first, second)) for _ in range(5)) * count / TILE_ROWS**3
    return seconds


def compare_with_peer() -> None:
    """Time the rules that pytorch-ood also has, on a tenth of the samples."""
    from benchmarks.peers import PEER_RULES
    from benchmarks.rules import run_peer_rules, run_rules
    from benchmarks.synthetic import make_synthetic_model

    model = make_synthetic_model(BIRDS.fit_count // 10, BIRDS.test_count // 10, BIRDS.feature_dim, BIRDS.class_count)
    runs = [partial(run, model, list(PEER_RULES)) for run in (run_rules, run_peer_rules)]
    print_speedup(f"{len(PEER_RULES)} rules at a tenth of the size", *runs, repeats=1, warmup_runs=0)


def main() -> None:
    """Run the benchmark, on a GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as temp_path:
        write_inputs("write_birds_outputs", temp_path)
        command = "eval --outputs test.npz --fit-outputs fit.npz --out run --device " + ("cuda" if has_gpu else "cpu")
        usage = measure_process("-m", "osrbench", *command.split(), cwd=temp_path)
    print(f"  {command:72} {usage.seconds:7.1f} s {usage.gigabytes:5.2f} GB", flush=True)
    if not has_gpu:
        product_seconds = measure_product_seconds()
        print(f"  {'its matrix products alone':72} {product_seconds:7.1f} s {usage.seconds / product_seconds:5.2f}x")
        compare_with_peer()
