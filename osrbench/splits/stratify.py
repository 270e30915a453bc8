"""Stratified hold-out sampling that keeps groups of samples together."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from osrbench.utils.arrays import Array


def stratified_group_holdout(samples: pd.DataFrame, fraction: float, seed: int) -> Array:
    """Select about `fraction` of each class's samples without dividing any leakage group.

    Every class keeps at least one sample and, where its groups allow it, has at least one held out.

    Args:
        samples: A table with `class_id` and, optionally, `leakage_group`.
        fraction: The fraction to hold out.
        seed: The seed of NumPy's legacy generator, whose stream never changes.

    Returns:
        A mask of the held-out rows.
    """
    labels = samples["class_id"].tolist()
    groups = pd.factorize(samples["leakage_group"])[0] if "leakage_group" in samples else np.arange(len(samples))
    labels_by_group: dict[int, list[int]] = defaultdict(list)
    for group, label in zip(groups.tolist(), labels, strict=True):
        labels_by_group[group].append(label)
    class_sizes = Counter(labels)
    target_counts = {label: max(1.0, fraction * size) for label, size in class_sizes.items()}
    holdout_counts = dict.fromkeys(labels, 0)
    is_held_out = np.zeros(len(labels_by_group), bool)

    def try_hold_out(group: int, *, require_improvement: bool) -> None:
        group_labels = labels_by_group[group]
        counts = {group_labels[0]: 1} if len(group_labels) == 1 else Counter(group_labels)  # Counter is slow.
        improvement = 0.0
        for label, count in counts.items():
            if holdout_counts[label] + count >= class_sizes[label]:
                return
            excess = holdout_counts[label] - target_counts[label]
            improvement += abs(excess) - abs(holdout_counts[label] + count - target_counts[label])
        if improvement > 0 or not require_improvement:
            is_held_out[group] = True
            for label, count in counts.items():
                holdout_counts[label] += count

    group_order = np.random.RandomState(seed).permutation(len(labels_by_group)).tolist()
    for group in group_order:
        try_hold_out(group, require_improvement=True)
    if not all(holdout_counts.values()):
        for group in sorted(group_order, key=lambda group: len(labels_by_group[group])):
            if not all(holdout_counts[label] for label in labels_by_group[group]):
                try_hold_out(group, require_improvement=False)
    return np.asarray(is_held_out[groups])
