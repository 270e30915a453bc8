"""Fitting rules on each member of an ensemble, and averaging the members' scores."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from osrbench.errors import InputError
from osrbench.evaluation.outputs import OutputsSlice
from osrbench.evaluation.rule_selection import PRECOMPUTED_SCORE
from osrbench.scores import Rule, TrainingStatistics, compute_scores
from osrbench.utils.arrays import Array
from osrbench.utils.progress import get_progress_options

LARGE_BANK_ELEMENTS = 10_000_000


@dataclass(frozen=True)
class FittedRules:
    """Rules that are ready to score.

    Attributes:
        rules_by_member: For each member, its own fitted copy of every rule, by name.
    """

    rules_by_member: Sequence[Mapping[str, Rule]]

    @classmethod
    def fit(
        cls, rules: Mapping[str, Rule], statistics: Sequence[TrainingStatistics], failures: dict[str, str]
    ) -> "FittedRules":
        """Fit `rules` on each member's `statistics`. A rule that fails is dropped, with its error in `failures`."""
        rules_by_member: list[dict[str, Rule]] = [{} for _ in statistics]
        # One step on a large bank can take many seconds, so its progress bar must appear before the first.
        is_large = any(matrix.size > LARGE_BANK_ELEMENTS for matrix in statistics[0].matrices.values())
        needs_fit = any(rule.needs_fit for rule in rules.values())
        options = get_progress_options("fitting rules", "rule", leave=False, delay=0 if is_large and needs_fit else 1)
        for name, rule in tqdm(rules.items(), **options):
            try:
                fitted = [copy.copy(rule).fit_statistics(member) if rule.needs_fit else rule for member in statistics]
            except InputError as error:
                failures[name] = str(error)
                continue
            for member_rules, fitted_rule in zip(rules_by_member, fitted, strict=True):
                member_rules[name] = fitted_rule
        return cls(rules_by_member)

    @property
    def rules(self) -> Mapping[str, Rule]:
        """The first member's rules."""
        return self.rules_by_member[0]

    def select(self, names: Sequence[str]) -> "FittedRules":
        """Keep only the named rules."""
        return FittedRules([{name: rules[name] for name in names} for rules in self.rules_by_member])

    def score(self, slices: Sequence[OutputsSlice], failures: dict[str, str]) -> dict[str, Array]:
        """Score the same samples in each member's outputs.

        An ensemble rule sees all members' logits. Any other rule's scores are averaged over the members. A rule whose
        inputs are missing is skipped, and one that fails has its error in `failures`.
        """
        ensemble_rules = {name: rule for name, rule in self.rules.items() if "member_logits" in rule.needs}
        scores = {}
        if ensemble_rules and all("logits" in outputs.matrices for outputs, _ in slices):
            matrices = {"member_logits": [outputs_slice.get_matrix("logits") for outputs_slice in slices]}
            scores = compute_scores(ensemble_rules, matrices, np.arange(len(slices[0].indices)), failures)
        member_scores = [
            _score_member(rules, outputs_slice, failures)
            for rules, outputs_slice in zip(self.rules_by_member, slices, strict=True)
        ]
        for name, rule in self.rules.items():
            values = [member[name] for member in member_scores if name in member]
            if len(values) == len(slices):
                scores[name] = rule.average_member_scores(np.stack(values)) if len(values) > 1 else values[0]
        return {name: scores[name] for name in self.rules if name in scores}


def _score_member(rules: Mapping[str, Rule], outputs_slice: OutputsSlice, failures: dict[str, str]) -> dict[str, Array]:
    outputs, indices = outputs_slice
    scores = {}
    applicable_rules = {}
    for name, rule in rules.items():
        if rule is PRECOMPUTED_SCORE or "model" in rule.needs:
            if name in outputs.scores:
                scores[name] = outputs.scores[name][indices].astype(float)
        elif set(rule.needs) <= outputs.matrices.keys():
            applicable_rules[name] = rule
    return scores | compute_scores(applicable_rules, outputs.matrices, indices, failures)
