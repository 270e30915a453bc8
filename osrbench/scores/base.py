"""The base class of scoring rules, their registry, and scoring with several rules in one pass."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from tqdm import tqdm

from osrbench.errors import ConfigError, DataFormatError, InputError, NotFittedError, RuleNotApplicableError
from osrbench.registry import Registry
from osrbench.scores.chunks import MATMUL_ROWS, map_chunks
from osrbench.scores.inputs import ScoreInputs
from osrbench.scores.math import log_sigmoid, log_sum_exp, sigmoid
from osrbench.scores.training_statistics import TrainingStatistics
from osrbench.settings import ConfigOverrides, Settings, parse_assignments
from osrbench.utils.arrays import Array, ArrayLike, as_finite_array, check_consistent_length
from osrbench.utils.progress import get_progress_options

MATRIX_NAMES = ("logits", "features")
FIT_INPUT_NAMES = ("logits", "features", "labels", "head")


@dataclass(frozen=True)
class Rule(Settings):
    """Base class of scoring rules. A subclass is a frozen dataclass whose fields are its settings.

    A subclass overrides `score_chunk`, or defines `compute`. The parameters of `compute` are filled by name, with
    `logits` and `features` in float64, with the `head`, or with an entry that `learn` returned.

    Attributes:
        needs: What it scores: any of "logits", "features" and "member_logits", or else "model", if the scores are
            computed while the model runs.
        learns_from: What it is fitted on: any of "logits", "features", "labels" and "head".
        assumes_non_negative: Whether it was designed for features after a ReLU.
        fitted_state: What `learn` returned, and the `head`. It is empty before `fit`.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    learns_from: ClassVar[tuple[str, ...]] = ()
    assumes_non_negative: ClassVar[bool] = False
    compute: ClassVar[Callable[..., Array]]
    fitted_state: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def learn(self, bank: TrainingStatistics) -> Mapping[str, Any]:
        """Compute what scoring needs from the training outputs.

        Args:
            bank: The outputs for the labelled training samples, with everything in `learns_from`.

        Returns:
            The fitted values by name. An entry named like a setting is recorded as that setting's effective value.

        Raises:
            RuleNotApplicableError: If the rule cannot be fitted on these outputs.
        """
        return {}

    def score_chunk(self, inputs: ScoreInputs) -> Array:
        """Score one chunk of samples. It may be called from several threads at once.

        Args:
            inputs: The outputs for N samples, with everything in `needs`.

        Returns:
            The scores, shape (N,).

        Raises:
            RuleNotApplicableError: If the rule cannot score these outputs.
        """
        arguments = {}
        for name in _get_required_parameters(self.compute):
            if name in self.fitted_state:
                arguments[name] = self.fitted_state[name]
            elif name in self.needs:
                arguments[name] = getattr(inputs, name)
            else:
                raise ConfigError(f"A rule asks for {name!r}, which is neither in its needs nor learned by it.")
        return self.compute(**arguments)

    def classify_chunk(self, inputs: ScoreInputs) -> Array | None:
        """Return each sample's most likely class, in the labels' sorted order, or None if the rule has no opinion."""
        return None

    @property
    def in_log_odds(self) -> bool:
        """Whether the scores are the log-odds of a probability, which would itself saturate."""
        return False

    @property
    def is_shift_invariant(self) -> bool:
        """Whether adding a constant to a sample's logits leaves its score unchanged, so that probabilities suffice."""
        return False

    @property
    def needs_fit(self) -> bool:
        """Whether `fit` has yet to be called."""
        return bool(self.learns_from) and not self.fitted_state

    @property
    def uses_training_samples(self) -> bool:
        """Whether fitting needs outputs for training samples, and not only the head."""
        return bool(set(self.learns_from) - {"head"})

    def fit(
        self,
        *,
        features: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> Self:
        """Fit the rule on the outputs for labelled training samples.

        Args:
            features: Shape (n_samples, feature_dim).
            logits: Shape (n_samples, n_classes). The head computes them if they are missing.
            labels: Each sample's class, shape (n_samples,).
            weight: The head's weight, shape (n_classes, feature_dim).
            bias: The head's bias, shape (n_classes,).

        Returns:
            This rule.

        Raises:
            InputError: If an input in `learns_from` is missing, or the rule cannot be fitted on it.
        """
        statistics = TrainingStatistics.from_arrays(
            features=features, logits=logits, labels=labels, weight=weight, bias=bias
        )
        return self.fit_statistics(statistics)

    def fit_statistics(self, statistics: TrainingStatistics) -> Self:
        """Fit the rule like `fit`, on statistics that other rules may share."""
        for name in self.learns_from:
            if not statistics.has_input(name):
                arguments = "weight=..., bias=..." if name == "head" else f"{name}=..."
                raise RuleNotApplicableError(f"This rule is fitted on the {name}, so call it as fit({arguments}).")
        input_sizes = {key: matrix.shape[1] for key, matrix in statistics.matrices.items()}
        if statistics.head:
            head_sizes = dict(zip(MATRIX_NAMES, statistics.head.weight.shape, strict=True))
            if any(head_sizes[key] != size for key, size in input_sizes.items()):
                raise DataFormatError(
                    f"weight has the shape {statistics.head.weight.shape}; make it (logits, features)."
                )
            input_sizes = head_sizes
        state = {**self.learn(statistics), "head": statistics.head, "input_sizes": input_sizes}
        object.__setattr__(self, "fitted_state", state)
        return self

    def score(self, *, logits: ArrayLike | None = None, features: ArrayLike | None = None) -> Array:
        """Score samples. A sample's score does not depend on the other samples.

        Args:
            logits: Shape (n_samples, n_classes), or (n_members, n_samples, n_classes) for an ensemble rule. A fitted
                head computes them if they are missing.
            features: Shape (n_samples, feature_dim).

        Returns:
            float64 scores, shape (n_samples,). Higher means more likely known.

        Raises:
            NotFittedError: If the rule has to be fitted first.
            InputError: If an input in `needs` is missing or invalid.
        """
        if "model" in self.needs:
            raise RuleNotApplicableError("This rule needs the model itself, so give it to evaluate_model.")
        if "member_logits" in self.needs and logits is not None:
            member_logits = [as_finite_array(member, "Each member of logits", 2) for member in logits]
            if len({member.shape for member in member_logits}) != 1 or not member_logits[0].shape[1]:
                raise DataFormatError("logits must hold a matrix for each member, all of one shape.")
            return compute_scores({"": self}, {"member_logits": member_logits}, np.arange(len(member_logits[0])))[""]
        head = self.fitted_state.get("head")
        derive_logits = "logits" in self.needs and logits is None and head is not None
        arguments = {"logits": logits, "features": features}
        matrices = {}
        for key in ("features",) if derive_logits else self.needs:
            if arguments.get(key) is None:
                name = key.removeprefix("member_")
                raise RuleNotApplicableError(f"This rule needs {name}, so call it as score({name}=...).")
            matrices[key] = as_finite_array(arguments[key], key, 2)
        check_consistent_length(**matrices)
        if head is not None and derive_logits:
            matrices["logits"] = head.compute_logits(matrices["features"])
        sample_count = len(next(iter(matrices.values())))
        return compute_scores({"": self}, matrices, np.arange(sample_count))[""]

    def get_effective_params(self) -> dict[str, Any]:
        """Return the settings, with the values that fitting chose."""
        return {name: self.fitted_state.get(name, value) for name, value in self.to_dict().items()}

    def clone_unfitted(self) -> Self:
        """Return an unfitted copy whose settings are those that fitting chose."""
        return replace(self, **self.get_effective_params())

    def to_usual_units(self, scores: Array) -> Array:
        """Convert scores to the units that papers state: probabilities instead of log-odds."""
        return sigmoid(scores) if self.in_log_odds else scores

    def from_usual_units(self, values: Array) -> Array:
        """Invert `to_usual_units`."""
        if not self.in_log_odds:
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(values) - np.log1p(-values))

    def average_member_scores(self, scores: Array) -> Array:
        """Average scores of shape (n_members, n_samples) in their usual units, and return the mean as a score."""
        if not self.in_log_odds:
            return np.asarray(scores.mean(axis=0))
        return np.asarray(log_sum_exp(log_sigmoid(scores), 0) - log_sum_exp(log_sigmoid(-scores), 0))


RULES: Registry[Any] = Registry("rule", "osrbench.scores.rules", entry_point_group="osrbench.rules")
register = RULES.register


def create(name: str, /, **settings: object) -> Rule:
    """Create a rule by name, as in `create("energy", temperature=2)`.

    Args:
        name: A name from `osrbench list rules`, or `module:name` for your own.
        **settings: The rule's settings.

    Returns:
        An unfitted rule.

    Raises:
        ConfigError: If the name or a setting is unknown, or a value is invalid.
    """
    overrides = ConfigOverrides(settings)
    rule = overrides.apply(as_rule(RULES[name]))
    overrides.check_all_used(name)
    return rule


def parse(text: str) -> Rule:
    """Create a rule from its command-line form.

    Args:
        text: A name and settings separated by colons, as in "energy:temperature=2" or "my_module:my_rule:k=3".

    Returns:
        An unfitted rule.

    Raises:
        ConfigError: If the name or a setting is unknown, or a value is invalid.
    """
    name, *assignments = text.split(":")
    if assignments and "=" not in assignments[0] and name not in RULES:
        name = f"{name}:{assignments.pop(0)}"
    return create(name, **parse_assignments(assignments))


def as_rule(entry: Any) -> Rule:
    """Convert a rule, a rule class, or a function whose parameters are `logits` or `features`, to a rule."""
    if isinstance(entry, Rule):
        return entry
    if isinstance(entry, type) and issubclass(entry, Rule):
        return entry()
    parameters = _get_required_parameters(entry) if callable(entry) else ()
    if not parameters or not set(parameters) <= set(MATRIX_NAMES):
        raise ConfigError(f"{entry!r} is not a rule; write a Rule, or a function of logits, features or both.")
    rule: Rule = type("FunctionRule", (Rule,), {"needs": parameters, "compute": staticmethod(entry)})()
    return rule


def compute_scores(
    rules: Mapping[str, Rule], matrices: Mapping[str, Any], indices: Array, failures: dict[str, str] | None = None
) -> dict[str, Array]:
    """Score samples with several fitted rules, in one pass that shares their intermediate results.

    Args:
        rules: The rules by name.
        matrices: Validated outputs, as `map_chunks` takes them.
        indices: The rows to score.
        failures: If given, receives the error message of each rule that fails, instead of the error being raised.

    Returns:
        The scores of each rule that succeeded, shape (len(indices),).
    """
    errors: dict[str, str] = {}

    def score_chunk(inputs: ScoreInputs) -> tuple[int, dict[str, Array]]:
        scores = {}
        for name, rule in rules.items():
            if name in errors:
                continue
            try:
                scores[name] = _validate_scores(rule.score_chunk(inputs), inputs.indices)
            except InputError as error:
                if failures is None:
                    raise
                errors.setdefault(name, str(error))
        return len(inputs.indices), scores

    for rule in rules.values():
        _check_can_score(rule, matrices)
    required_matrices = {key: matrices[key] for rule in rules.values() for key in rule.needs}
    if not required_matrices or not len(indices):
        return {name: np.empty(0) for name in rules}
    min_rows = MATMUL_ROWS if any(rule.learns_from for rule in rules.values()) else 1
    chunks = []
    with tqdm(total=len(indices), **get_progress_options("scoring", "sample")) as progress_bar:
        for row_count, chunk in map_chunks(score_chunk, required_matrices, indices, min_rows):
            chunks.append(chunk)
            progress_bar.update(row_count)
    if failures is not None:
        failures.update(errors)
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in rules if name not in errors}


def _check_can_score(rule: Rule, matrices: Mapping[str, Any]) -> None:
    if rule.needs_fit:
        raise NotFittedError("This rule learns from training outputs, so call fit before score.")
    for key in set(rule.needs) & set(MATRIX_NAMES):
        size = matrices[key].shape[1]
        if not size:
            raise DataFormatError(f"{key} must have at least one column.")
        fitted_size = rule.fitted_state["input_sizes"].get(key, size) if rule.learns_from else size
        if fitted_size != size:
            raise DataFormatError(
                f"There are {size:,} {key} for each sample, but {fitted_size:,} in fitting; use one model for both."
            )


def _validate_scores(raw_scores: ArrayLike, indices: Array) -> Array:
    scores = np.asarray(raw_scores, np.float64)
    if scores.shape != indices.shape:
        raise RuleNotApplicableError(
            f"A rule must return one number for each sample, got shape {scores.shape} for {len(indices)} samples."
        )
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        raise RuleNotApplicableError(
            f"The score at index {indices[is_finite.argmin()]} is not finite; check its outputs."
        )
    return scores


def _get_required_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    if inspect.ismethod(function):  # Caching a bound method would keep its rule's fitted state alive.
        return _inspect_required_parameters(function.__func__)[1:]
    return _inspect_required_parameters(function)


@cache
def _inspect_required_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)
