"""The decisions that precede an evaluation: its splits, its rules, and the subsets that those need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from osrbench.data import SOURCES
from osrbench.errors import ConfigError
from osrbench.evaluation.config import EvaluationConfig
from osrbench.evaluation.detector import OpenSetDetector
from osrbench.evaluation.ground_truth import GroundTruth, get_ground_truth
from osrbench.evaluation.members import TrainingOutputs
from osrbench.evaluation.rule_selection import ALL_RULES, AvailableInputs, parse_rule_specs, select_rules
from osrbench.scores import Rule
from osrbench.scores.backend import NUMPY_BACKEND, ArrayBackend, select_backend
from osrbench.scores.base import FIT_INPUT_NAMES, MATRIX_NAMES
from osrbench.settings import MAX_SEED
from osrbench.splits import Protocol, Split
from osrbench.splits.protocols import resolve_splits
from osrbench.tasks import TaskSpec
from osrbench.utils.filesystem import PathLike

DEFAULT_LOGIT_RULES = ("msp", "max-logit", "energy")
DEFAULT_ENSEMBLE_RULES = ("ensemble", "ensemble:of=logit", "disagreement")
PROBE_RULE = "knn"  # On pretrained features, distances separate unknown classes better than a probe's confidence.
MAX_OPTIONAL_LABELLED_SAMPLES = 100_000  # A trained method's outputs cover this many even if no rule needs them.


@dataclass(frozen=True)
class EvaluationPlan:
    """What one run evaluates, and how.

    Attributes:
        config: The evaluation options.
        protocol: The protocol that the splits belong to, if any.
        splits: The split for each seed. It is empty if the outputs carry their own ground truth.
        preferred_rules: Candidates for the primary rule, where `config` asks for all rules.
        has_default_rules: Whether the rules in `config` are defaults, and not the user's choice.
        backend: Where the rules' matrix products run.
    """

    config: EvaluationConfig
    protocol: Protocol | None
    splits: Mapping[int, Split]
    preferred_rules: Sequence[str] = ()
    has_default_rules: bool = False
    backend: ArrayBackend = NUMPY_BACKEND

    @classmethod
    def create(
        cls,
        config: EvaluationConfig,
        protocol: str | None = None,
        split: Split | PathLike | None = None,
        seeds: Sequence[int] | None = None,
        data: PathLike | None = None,
        device: str | None = None,
    ) -> Self:
        """Resolve a protocol or a split, or neither, and check that `config` applies to it."""
        backend = select_backend(device)
        if protocol is None and split is None:
            plan = cls(config, None, {}, backend=backend)
            if config.rank or config.balance:
                raise ConfigError("`rank` and `balance` need a `protocol` or a `split`; give one, or remove them.")
        else:
            plan = cls(config, *resolve_splits(protocol, split, _validate_seeds(seeds), data), backend=backend)
        if config.on == "val" and not (plan.splits and plan.first_split.validation_classes):
            raise ConfigError(
                "`on=val` needs unknown classes in val, so give a `split` that was built with `validation`."
            )
        return plan

    @property
    def first_split(self) -> Split:
        """The first seed's split."""
        return next(iter(self.splits.values()))

    def with_output_defaults(self, available: AvailableInputs, *, has_fit_outputs: bool) -> Self:
        """Default to the score columns and the logit rules; with fit outputs or only features, to all rules."""
        rules = list(available.score_columns)
        if "member_logits" in available.matrices:
            rules += DEFAULT_ENSEMBLE_RULES
        if "logits" in available.matrices:
            rules += DEFAULT_LOGIT_RULES if available.has_raw_logits else (*DEFAULT_LOGIT_RULES, "entropy")
        if has_fit_outputs or (available.matrices and not rules):
            rules.append(ALL_RULES)
        return self._with_default_rules(rules)

    def with_model_defaults(self) -> Self:
        """Default to all rules."""
        return self._with_default_rules([ALL_RULES])

    def with_probe_defaults(self) -> Self:
        """Prefer the rule that suits a linear probe."""
        return replace(self, preferred_rules=[PROBE_RULE])

    def with_method_defaults(self, method_rule: str, member_count: int) -> Self:
        """Default to the method's own rule, preceded by the ensemble rules if it has several members."""
        rules = [method_rule]
        if member_count > 1:
            rules = [*DEFAULT_ENSEMBLE_RULES, *rules]
        return replace(self._with_default_rules(rules), preferred_rules=rules)

    def get_network_rules(
        self, score_columns: Sequence[str] = (), member_count: int = 1, *, has_model: bool = False
    ) -> dict[str, Rule]:
        """Return the rules by name, after checking them against everything that a network can provide."""
        matrices = [*MATRIX_NAMES, "member_logits"] if member_count > 1 else MATRIX_NAMES
        available = AvailableInputs(score_columns, matrices, FIT_INPUT_NAMES, has_model=has_model)
        return select_rules(self.config.rules, available).rules

    def fits_on_labelled(self, score_columns: Sequence[str] = (), member_count: int = 1) -> bool:
        """Return whether any of a network's rules needs outputs for the labelled samples."""
        return any(rule.uses_training_samples for rule in self.get_network_rules(score_columns, member_count).values())

    def needs_logits(self) -> bool:
        """Return whether any rule needs more than a network's features and their labels."""
        rules = self.get_network_rules().values()
        return any({*rule.needs, *rule.learns_from} - {"features", "labels"} for rule in rules)

    def get_fit_subsets(self, split: Split, *, needs_labelled: bool) -> list[str]:
        """Return the training subsets whose outputs the threshold needs, and the rules if `needs_labelled`."""
        calibration_subset = "unlabelled" if split.task_spec.has_mixed_unlabelled else "val"
        if calibration_subset == self.config.on or calibration_subset not in split.counts()["samples"]:
            return ["labelled"]
        return [calibration_subset, "labelled"] if needs_labelled else [calibration_subset]

    def get_stored_subsets(self, split: Split, *, needs_labelled: bool) -> list[str]:
        """Return the subsets whose outputs a training run stores: all of them, except a large, unneeded one."""
        sizes = split.counts()["samples"]
        subsets = [subset for subset in sizes if subset not in ("test", self.config.on)]
        is_labelled_needed = "labelled" in self.get_fit_subsets(split, needs_labelled=needs_labelled)
        if not is_labelled_needed and sizes["labelled"] > MAX_OPTIONAL_LABELLED_SAMPLES:
            subsets.remove("labelled")
        return [self.config.on, *subsets]

    def get_ground_truth(self, split: Split) -> GroundTruth:
        """Return the ground truth of the evaluated subset."""
        return get_ground_truth(split, self.config.on, balanced=is_balanced(split, self.config.balance))

    def fit_detector(
        self,
        members: Sequence[TrainingOutputs],
        available: AvailableInputs,
        task: TaskSpec | None = None,
        *,
        has_model_decision: bool = False,
    ) -> OpenSetDetector:
        """Fit a detector with the plan's rules and threshold on each member's training outputs."""
        detector = OpenSetDetector(self.config.rules, self.config.threshold, higher_is=self.config.higher_is)
        return detector.fit_outputs(
            members,
            available,
            preferred_rules=self.preferred_rules,
            are_default_rules=self.has_default_rules,
            unlabelled_has_known=task is not None and task.has_mixed_unlabelled,
            has_model_decision=has_model_decision,
        )

    def _with_default_rules(self, rules: list[str]) -> Self:
        if parse_rule_specs(self.config.rules):
            return self
        return replace(self, config=replace(self.config, rules=rules), has_default_rules=True)


def is_balanced(split: Split, balance: bool | None = None) -> bool:
    """Return whether each hop is subsampled to equally many known and unknown samples: by default, as published."""
    if balance is not None:
        return balance
    return SOURCES[split.source].balances_hops and split.task_spec.uses_hierarchy


def _validate_seeds(seeds: Sequence[int] | None) -> list[int] | None:
    if seeds is None:
        return None
    if not len(seeds) or len(set(seeds)) < len(seeds) or not all(0 <= seed <= MAX_SEED for seed in seeds):
        raise ConfigError(f"Seeds must be distinct integers in [0, {MAX_SEED}], as in 0,1,2; got {list(seeds)}.")
    return [int(seed) for seed in seeds]
