"""Scoring each reference sample with rules that were fitted without it, so that it scores like a new sample."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from osrbench.evaluation.members import TrainingOutputs
from osrbench.evaluation.scoring import FittedRules
from osrbench.scores import Rule
from osrbench.utils.arrays import Array
from osrbench.utils.progress import get_progress_options

FOLD_COUNT = 5
CLASS_FOLD_COUNT = 10
MAX_SCORED_SAMPLES = 10_000


class CalibrationScores(NamedTuple):
    """Scores of known samples by rule, and each sample's weight, if they are not equal."""

    scores: dict[str, Array]
    weights: Array | None = None


def cross_fit_scores(
    rules: Mapping[str, Rule], members: Sequence[TrainingOutputs], *, hold_out_classes: bool = False
) -> CalibrationScores:
    """Score the labelled samples fold by fold. A member's linear probe is fitted again for each fold too.

    Args:
        rules: The rules as fitted on all samples. Each fold uses the settings that this fit chose.
        members: Each member's training outputs, for the same samples.
        hold_out_classes: Whether a fold holds whole classes, so that its samples score like unknown ones.

    Returns:
        The scores of the rules that succeed in every fold. The weights make all classes count equally, because the
        samples of a rare class score lower.
    """
    labels, groups = members[0].labels, members[0].groups
    sample_count = len(members[0].subsets["labelled"].indices)
    classes = np.zeros(sample_count, np.int64) if labels is None else pd.factorize(labels, sort=True)[0]
    fold_count = max(CLASS_FOLD_COUNT if hold_out_classes else FOLD_COUNT, sample_count // MAX_SCORED_SAMPLES)
    folds = (
        assign_folds(np.zeros_like(classes), classes, fold_count)
        if hold_out_classes
        else assign_folds(classes, groups, fold_count)
    )
    unfitted_rules = {name: rule.clone_unfitted() if rule.learns_from else rule for name, rule in rules.items()}

    scored_indices = []
    fold_scores = []
    for fold in tqdm(np.unique(folds), **get_progress_options("calibrating", "fold", leave=False)):
        is_fitted = folds != fold
        # A sample whose class is missing from the other folds would score like an unknown one.
        indices = np.flatnonzero(~is_fitted & (hold_out_classes or np.isin(classes, classes[is_fitted])))
        if not len(indices) or not is_fitted.any():
            continue
        fold_members = [member.refit_probe(is_fitted) for member in members]
        statistics = [member.compute_statistics(is_fitted) for member in fold_members]
        fitted_rules = FittedRules.fit(unfitted_rules, statistics, {})
        fold_scores.append(
            fitted_rules.score([member.subsets["labelled"].take(indices) for member in fold_members], {})
        )
        scored_indices.append(indices)
        if sum(map(len, scored_indices)) >= MAX_SCORED_SAMPLES:
            break
    if not fold_scores:
        return CalibrationScores({})
    scored_classes = classes[np.concatenate(scored_indices)]
    names = [name for name in rules if all(name in scores for scores in fold_scores)]
    return CalibrationScores(
        {name: np.concatenate([scores[name] for scores in fold_scores]) for name in names},
        1 / np.bincount(scored_classes)[scored_classes],
    )


def assign_folds(classes: Array, groups: Array | None, fold_count: int) -> Array:
    """Spread each class's samples evenly over the folds, at random. The samples of one group share a fold."""
    group_indices = np.arange(len(classes)) if groups is None else pd.factorize(groups)[0]
    group_classes = classes[np.unique(group_indices, return_index=True)[1]]
    order = np.lexsort([np.random.default_rng(0).random(len(group_classes)), group_classes])
    return np.asarray((np.argsort(order) % fold_count)[group_indices])
