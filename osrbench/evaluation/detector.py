"""The open-set detector: scoring rules and their thresholds, fitted on training outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from osrbench.errors import ConfigError, NotFittedError, RuleNotApplicableError, format_list
from osrbench.evaluation.cross_fitting import CalibrationScores, cross_fit_scores
from osrbench.evaluation.members import TrainingOutputs
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.evaluation.outputs import Outputs, OutputsSlice
from osrbench.evaluation.rule_selection import PRECOMPUTED_SCORE, AvailableInputs, RuleSpecs, select_rules
from osrbench.evaluation.scoring import FittedRules
from osrbench.evaluation.thresholds import (
    CROSS_FITTED,
    NO_THRESHOLD,
    OTSU_ON_TEST,
    CalibrationData,
    ThresholdPolicy,
    check_threshold_option,
    get_min_calibration_size,
    get_score_sign,
    select_threshold_policy,
)
from osrbench.scores import Rule, ScoreInputs, TrainingStatistics
from osrbench.scores.backend import select_backend
from osrbench.scores.base import FIT_INPUT_NAMES
from osrbench.scores.chunks import map_matrix
from osrbench.scores.knn_search import find_nearest_by_cosine
from osrbench.scores.linear_head import HeadLogits
from osrbench.scores.math import l2_norms
from osrbench.utils.arrays import Array, ArrayLike


@dataclass(frozen=True)
class DetectionResult:
    """A detector's predictions for N samples. `scores` and `is_known` are those of its first rule.

    Attributes:
        scores_by_rule: Each rule's scores, shape (N,). Higher means more likely known.
        thresholds: The lowest accepted score of each rule that has a threshold.
        usual_thresholds: The same in each rule's usual units: a probability for `msp`, and the user's own sign.
        threshold_rule: The name of the threshold policy.
        rule_params: Each rule's effective `settings`, and whether its scores are `log_odds` or were `flipped`.
        left_out: The reason for each rule that could not run.
        notes: Remarks on the rules and thresholds.
        labels: The most likely known class of each sample, if `fit` was given labels.
    """

    scores_by_rule: Mapping[str, Array]
    thresholds: Mapping[str, float]
    usual_thresholds: dict[str, float]
    threshold_rule: str
    rule_params: dict[str, dict[str, Any]]
    left_out: dict[str, str]
    notes: Sequence[Note] = ()
    labels: Array | None = field(default=None)

    @property
    def rule(self) -> str:
        """The name of the first rule."""
        return next(iter(self.scores_by_rule))

    @property
    def scores(self) -> Array:
        """The scores, shape (N,). Higher means more likely known."""
        return self.scores_by_rule[self.rule]

    @property
    def is_known(self) -> Array | None:
        """Whether each sample is accepted, shape (N,), or None if there is no threshold."""
        if self.rule not in self.thresholds:
            return None
        return self.scores >= self.thresholds[self.rule]


class ErrorRates(NamedTuple):
    """The fractions of known samples that a detector rejects, and of unknown ones that it accepts."""

    false_alarm_rate: float
    miss_rate: float


class OpenSetDetector:
    """Decides whether samples belong to known classes, from a model's features or logits.

    Args:
        rule: A rule's name with any settings, as in "knn:k=3", a `Rule`, or several of either.
        threshold: "accept-95" or another percentage, a number in the rule's usual units, or "none". The default is
            "accept-95", which is cross-fitted on the reference features. Logits of the samples that a network was
            trained on cannot calibrate it; if it has not seen them, give "accept-95-labelled".
        higher_is: What a high precomputed score means: "known" or "unknown".
        device: "cuda" or "cuda:N" runs the matrix products of `fit` and `predict` on a GPU.

    Raises:
        ConfigError: If `threshold` or `higher_is` is invalid.

    Example:
        detector = OpenSetDetector("knn", threshold="accept-95").fit(features=train_features, labels=train_labels)
        predictions = detector.predict(features=new_features)
    """

    def __init__(
        self,
        rule: RuleSpecs | Rule = "knn",
        threshold: str | float | None = None,
        *,
        higher_is: str = "known",
        device: str | None = None,
    ) -> None:
        self._backend = select_backend(device)
        check_threshold_option(threshold)
        self._rule_specs = [rule] if isinstance(rule, Rule) or callable(rule) else rule
        self._threshold_option = threshold
        self._precomputed_sign = get_score_sign(higher_is)
        self._fitted_rules: FittedRules | None = None
        self._statistics: TrainingStatistics | None = None

    def fit(
        self,
        *,
        features: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> Self:
        """Fit the rules and their thresholds on the outputs for reference samples of the known classes.

        Args:
            features: Shape (n_samples, feature_dim).
            logits: Shape (n_samples, n_classes), in the sorted order of `labels`.
            labels: Each sample's class, as numbers or strings, shape (n_samples,).
            weight: The last linear layer's weight, shape (n_classes, feature_dim).
            bias: Its bias, shape (n_classes,).

        Returns:
            This detector.

        Raises:
            InputError: If an array is malformed, or a rule needs an input that is missing.
        """
        statistics = TrainingStatistics.from_arrays(
            features=features, logits=logits, labels=labels, weight=weight, bias=bias
        )
        self._statistics = statistics
        labelled = self._wrap_arrays(features, logits)
        training = TrainingOutputs(
            {"labelled": labelled}, statistics.labels, statistics.head, backend=self._backend, is_borrowed=True
        )
        fit_inputs = [name for name in FIT_INPUT_NAMES if statistics.has_input(name)]
        return self.fit_outputs([training], AvailableInputs((), labelled.outputs.matrices.keys(), fit_inputs))

    def predict(self, *, features: ArrayLike | None = None, logits: ArrayLike | None = None) -> DetectionResult:
        """Score new samples, decide which are known, and classify them.

        Args:
            features: Shape (n_samples, feature_dim).
            logits: Shape (n_samples, n_classes).

        Returns:
            The result. Its `labels` follow the logits or, without any, the rule or the nearest reference sample.

        Raises:
            NotFittedError: If `fit` has not been called.
            InputError: If an array is malformed, or a rule needs an input that is missing.
        """
        if self._statistics is None:
            raise NotFittedError("This OpenSetDetector is not fitted; call fit before predict.")
        samples = self._wrap_arrays(features, logits)
        result = self.predict_outputs([samples])
        labels = self._statistics.labels
        return result if labels is None else replace(result, labels=np.unique(labels)[self.classify(samples)])

    def classify(self, samples: OutputsSlice) -> Array:
        """Return the index of each sample's most likely class: by the logits, the first rule, or the nearest cosine."""
        assert self._fitted_rules is not None
        statistics = self._members[0].statistics
        has_class_logits = "logits" in samples.outputs.matrices and (
            statistics.labels is None
            or samples.outputs.matrices["logits"].shape[1] == statistics.class_indices.max() + 1
        )
        if has_class_logits or "features" not in samples.outputs.matrices:
            return np.asarray(samples.get_matrix("logits").argmax(axis=1))
        rule = next(iter(self._fitted_rules.rules.values()))
        features = samples.get_matrix("features")
        if rule.classify_chunk(ScoreInputs(raw_features=features[:1], indices=np.arange(1))) is None:
            return np.asarray(statistics.class_indices[find_nearest_by_cosine(statistics.features, features, 1)[:, 0]])
        return map_matrix(lambda inputs: np.asarray(rule.classify_chunk(inputs)), "features", features, "classifying")

    def set_threshold(self, rule: str, threshold: float, policy_name: str) -> None:
        """Use a threshold that was fitted earlier, as the lowest accepted score of `rule`."""
        self._policy = ThresholdPolicy(policy_name)
        self._thresholds = {rule: threshold}

    def estimate_error_rates(self) -> ErrorRates | None:
        """Estimate the first rule's errors by holding out reference samples, and then whole classes, in turn.

        Returns:
            The rates, in which all classes count equally, or None if the threshold was not cross-fitted or the rule
            cannot be fitted without some classes.
        """
        assert self._fitted_rules is not None
        name, rule = next(iter(self._fitted_rules.rules.items()))
        if not self._policy.name.endswith(CROSS_FITTED) or name not in self._thresholds:
            return None
        known, unknown = self._calibration, cross_fit_scores({name: rule}, self._members, hold_out_classes=True)
        if name not in unknown.scores:
            return None
        return ErrorRates(
            float(np.average(known.scores[name] < self._thresholds[name], weights=known.weights)),
            float(np.average(unknown.scores[name] >= self._thresholds[name], weights=unknown.weights)),
        )

    def fit_outputs(
        self,
        members: Sequence[TrainingOutputs],
        available: AvailableInputs,
        *,
        preferred_rules: Sequence[str] = (),
        are_default_rules: bool = False,
        unlabelled_has_known: bool = False,
        has_model_decision: bool = False,
    ) -> Self:
        """Fit on the training outputs of one model or of an ensemble.

        Args:
            members: Each member's training outputs.
            available: What all members' outputs offer.
            preferred_rules: Candidates for the primary rule, where the detector has all rules.
            are_default_rules: Whether a rule that cannot run is left out, even though it is named.
            unlabelled_has_known: Whether the unlabelled samples mix known and unknown classes.
            has_model_decision: Whether the outputs reject samples themselves.

        Returns:
            This detector.

        Raises:
            InputError: If a named rule or the threshold cannot be fitted.
        """
        selection = select_rules(self._rule_specs, available, preferred_rules, are_defaults=are_default_rules)
        if self._precomputed_sign < 0 and not any(rule is PRECOMPUTED_SCORE for rule in selection.rules.values()):
            raise ConfigError("`higher_is` flips a score column, and none is being evaluated; remove it.")
        subset_sizes = {
            subset: len(outputs_slice.indices)
            for subset, outputs_slice in members[0].subsets.items()
            if _has_same_samples(members, subset) and (subset != "unlabelled" or unlabelled_has_known)
        }
        has_probe = all(member.has_probe for member in members)
        has_classifier = "logits" in available.matrices or bool(available.score_columns)
        calibration_data = CalibrationData(subset_sizes, has_probe or not has_classifier, has_probe, has_model_decision)
        self._policy = select_threshold_policy(self._threshold_option, calibration_data)
        self._required_rules = selection.required
        failures: dict[str, str] = {}
        fitted_rules = FittedRules.fit(selection.rules, [member.statistics for member in members], failures)
        self._check_required_rules(failures)
        self._left_out = selection.left_out | failures
        self._class_size = members[0].statistics.class_size if "labelled" in members[0].subsets else None
        self._members = members
        scores, weights = self._calibration = self._compute_calibration_scores(fitted_rules, members)
        self._thresholds = self._fit_thresholds(scores, fitted_rules.rules, weights)
        self._is_calibration_too_small = not self._thresholds
        self._fitted_rules = fitted_rules
        return self

    def predict_outputs(self, slices: Sequence[OutputsSlice]) -> DetectionResult:
        """Score the same samples in each member's outputs, like `predict` but without `labels`."""
        if self._fitted_rules is None:
            raise NotFittedError("This OpenSetDetector is not fitted; call fit before predict.")
        rules = self._fitted_rules.rules
        failures: dict[str, str] = {}
        scores = self._fitted_rules.score(slices, failures)
        for name in rules.keys() - scores.keys():
            failures.setdefault(name, f"Needs {' and '.join(rules[name].needs)}.")
        self._check_required_rules(failures)
        if self._policy.name == OTSU_ON_TEST:
            thresholds = self._fit_thresholds(scores, rules)
        elif self._policy.fixed_value is not None:
            thresholds = self._convert_fixed_threshold(self._policy.fixed_value, {name: rules[name] for name in scores})
        else:
            thresholds = {name: self._thresholds[name] for name in scores if name in self._thresholds}

        signs = {name: self._get_sign(rules[name]) for name in scores}
        rule_params = {
            name: {
                "settings": rules[name].get_effective_params(),
                "log_odds": rules[name].in_log_odds,
                "flipped": sign < 0,
            }
            for name, sign in signs.items()
        }
        scored_rules = {name: rules[name] for name in scores}
        return DetectionResult(
            scores_by_rule={name: signs[name] * values for name, values in scores.items()},
            thresholds=thresholds,
            usual_thresholds={
                name: signs[name] * float(rules[name].to_usual_units(np.array(threshold)))
                for name, threshold in thresholds.items()
            },
            threshold_rule=NO_THRESHOLD if self._policy.subset and not thresholds else self._policy.name,
            rule_params=rule_params,
            left_out=self._left_out | failures,
            notes=[
                *self._get_rule_notes(scored_rules, slices[0].outputs),
                *self._get_threshold_notes(scores, thresholds),
            ],
        )

    def _wrap_arrays(self, features: ArrayLike | None, logits: ArrayLike | None) -> OutputsSlice:
        assert self._statistics is not None
        arrays = {key: values for key, values in (("features", features), ("logits", logits)) if values is not None}
        outputs = Outputs.from_columns(arrays, "The input")
        if logits is None and self._statistics.head:
            logits = HeadLogits(outputs.matrices["features"], self._statistics.head, self._backend)
            outputs = replace(outputs, matrices={**outputs.matrices, "logits": logits})
        return OutputsSlice.from_all_rows(outputs)

    def _get_sign(self, rule: Rule) -> float:
        return self._precomputed_sign if rule is PRECOMPUTED_SCORE else 1.0

    def _check_required_rules(self, failures: Mapping[str, str]) -> None:
        for name, message in failures.items():
            if name in self._required_rules:
                raise RuleNotApplicableError(f"{name}: {message}")

    def _compute_calibration_scores(
        self, fitted_rules: FittedRules, members: Sequence[TrainingOutputs]
    ) -> CalibrationScores:
        subset = self._policy.subset
        if subset is None:
            return CalibrationScores({})
        if subset == "labelled" and (
            self._policy.name.endswith(CROSS_FITTED)
            or any(rule.uses_training_samples for rule in fitted_rules.rules.values())
        ):
            return cross_fit_scores(fitted_rules.rules, members)
        return CalibrationScores(fitted_rules.score([member.subsets[subset] for member in members], {}))

    def _fit_thresholds(
        self, scores: Mapping[str, Array], rules: Mapping[str, Rule], weights: Array | None = None
    ) -> dict[str, float]:
        thresholds = {
            name: self._policy.fit(values, rules[name], self._get_sign(rules[name]), weights)
            for name, values in scores.items()
        }
        return {name: threshold for name, threshold in thresholds.items() if threshold is not None}

    def _convert_fixed_threshold(self, value: float, rules: Mapping[str, Rule]) -> dict[str, float]:
        if len(rules) != 1:
            raise ConfigError(f"`threshold={value}` has the units of one rule; name that one with `rules`.")
        ((name, rule),) = rules.items()
        threshold = float(rule.from_usual_units(np.array(self._get_sign(rule) * value)))
        if not np.isfinite(threshold):
            raise ConfigError(
                f"{name} is a probability, so the threshold must lie between 0 and 1, got `threshold={value}`."
            )
        return {name: threshold}

    def _get_rule_notes(self, rules: Mapping[str, Rule], outputs: Outputs) -> Iterator[Note]:
        features = outputs.matrices.get("features")
        if features is not None:
            relu_rules = [name for name, rule in rules.items() if rule.assumes_non_negative]
            if relu_rules and features.min() < 0:
                message = f"Some features are negative, which {format_list(relu_rules)} were not designed for."
                yield Note(NoteCode.RULE_ASSUMPTION, message)
            if "feature-norm" in rules and np.allclose(l2_norms(features[:100]), 1, atol=0.01):
                yield Note(
                    NoteCode.RULE_ASSUMPTION, "The features have unit norm, so feature-norm ranks by rounding errors."
                )
        if self._class_size is not None:
            names = [name for name, rule in rules.items() if rule.get_effective_params().get("k", 0) > self._class_size]
            if names:
                message = f"The k of {format_list(names)} exceeds a class's {self._class_size:.0f} fit samples."
                yield Note(NoteCode.RULE_ASSUMPTION, message)

    def _get_threshold_notes(self, scores: Mapping[str, Array], thresholds: Mapping[str, float]) -> Iterator[Note]:
        subset = self._policy.subset
        if self._policy.omission_reason and scores:
            yield Note(NoteCode.THRESHOLD, f"No threshold: {self._policy.omission_reason}.")
        if self._policy.name == OTSU_ON_TEST:
            yield Note(
                NoteCode.THRESHOLD,
                "Thresholds were fitted on the evaluated samples, so these results are never ranked.",
            )
        names = [name for name in scores if name not in thresholds]
        if self._is_calibration_too_small and self._policy.acceptance_rate:
            rate = self._policy.acceptance_rate
            yield Note(
                NoteCode.THRESHOLD,
                f"No threshold: accepting {100 * rate:g}% takes at least {get_min_calibration_size(rate):,} {subset} "
                "samples, and more if the classes' sizes differ. Fewer suffice for a lower rate.",
            )
        elif subset and names:
            yield Note(
                NoteCode.THRESHOLD,
                f"No threshold for {format_list(names)}: the {subset} outputs give too little to fit one.",
            )


def _has_same_samples(members: Sequence[TrainingOutputs], subset: str) -> bool:
    if len(members) == 1:
        return True
    if not all(subset in member.subsets for member in members):
        return False
    first_ids, *other_ids = (member.subsets[subset].get_column("id").tolist() for member in members)
    return all(sample_ids == first_ids for sample_ids in other_ids)
