"""Recognizing a run that has collapsed, without any test sample or hidden label."""

import numpy as np

from osrbench.evaluation import Outputs
from osrbench.evaluation.class_predictions import read_clusters
from osrbench.evaluation.outputs import OutputsSlice
from osrbench.utils.arrays import Array

MAX_MAJORITY_FRACTION = 0.9
MIN_ACCURACY_ABOVE_GUESS = 0.02


def find_collapse(outputs: Outputs, labels: Array) -> str | None:
    """Describe the sign of a collapse in a trained network's outputs, or return None if there is none.

    Args:
        outputs: Its outputs, with each subset in the split's order.
        labels: The labelled subset's logit columns.
    """
    slices = {
        subset: OutputsSlice(outputs, indices)
        for subset in ("labelled", "unlabelled", "val")
        if len(indices := np.flatnonzero(outputs.rows["subset"] == subset))
    }
    majority_fraction = np.bincount(labels).max() / len(labels)
    has_logits = "logits" in outputs.matrices
    if "labelled" in slices and has_logits:
        accuracy = np.mean(slices["labelled"].get_matrix("logits").argmax(1) == labels)
        if accuracy < min(majority_fraction + MIN_ACCURACY_ABOVE_GUESS, MAX_MAJORITY_FRACTION):
            return f"its accuracy on its own labelled images is {accuracy:.0%}, no better than a constant guess"
    if majority_fraction >= 0.5:  # One class may then really hold most images.
        return None
    for subset, outputs_slice in slices.items():
        if "cluster" in outputs.rows:
            noun, assignments = "cluster", read_clusters(outputs_slice)
        elif has_logits:
            noun, assignments = "class", outputs_slice.get_matrix("logits").argmax(1)
        else:
            break
        fraction = np.bincount(assignments).max() / len(assignments)
        if fraction > MAX_MAJORITY_FRACTION:
            return f"{fraction:.0%} of the {subset} images are in one {noun}"
    return None
