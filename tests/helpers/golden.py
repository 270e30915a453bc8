"""The values that the papers' own code gives."""

import json

import numpy as np
import pandas as pd
import torch

from tests.helpers.environment import TESTS_DIRECTORY


def load_golden(name):
    return json.loads((TESTS_DIRECTORY / "golden" / f"{name}.json").read_text())


def make_leaf_tensors(case):
    """Convert a case's inputs to tensors: integers as they are, and other numbers to float64 with gradients."""
    tensors = {name: torch.from_numpy(np.array(values)) for name, values in case["inputs"].items()}
    return {name: tensor.requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}


def assert_matches_golden(losses, inputs, case):
    """Assert that each loss has the case's value, and its gradient with respect to every input."""
    for loss_name, loss in losses.items():
        np.testing.assert_allclose(loss.item(), case["losses"][loss_name], rtol=1e-7, atol=1e-9, err_msg=loss_name)
        for input_name, tensor in inputs.items():
            if tensor.requires_grad:
                (gradient,) = torch.autograd.grad(loss + 0 * tensor.sum(), tensor, retain_graph=True)
                expected = case["grads"][loss_name].get(input_name, 0)
                np.testing.assert_allclose(gradient, expected, rtol=1e-7, atol=1e-9, err_msg=loss_name)


def load_synthetic_categories():
    """Load the synthetic taxonomy from which the iNat2021-OSR authors' script produced the golden lists."""
    golden = load_golden("osr_splits")
    table = pd.DataFrame(golden["lineage"], columns=golden["ranks"]).assign(n_train=golden["train_images"])
    return table.reset_index(names="id")
