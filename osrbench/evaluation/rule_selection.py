"""Selecting the rules to run: those that were named, or all that the outputs allow."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from typing import Any, NamedTuple

from osrbench import scores
from osrbench.errors import ConfigError, RuleNotApplicableError, format_list, make_unknown_name_error
from osrbench.evaluation.notes import Note, NoteCode
from osrbench.scores.base import Rule, as_rule

RuleSpecs = str | Sequence[Any] | Mapping[str, Any]  # Names, rule objects or functions.

ALL_RULES = "all"
# All rules are run in this order, followed by the others. The first that can run is the primary rule.
PRIMARY_RULES = ("ensemble", "msp", "knn", "max-logit", "energy", "mahalanobis", "relative-mahalanobis")
PRECOMPUTED_SCORE = Rule()  # Stands for a score column of the outputs.

_FIT_INPUT_DESCRIPTIONS = {"head": "the head's weight and bias", "labels": "a label column"}


class AvailableInputs(NamedTuple):
    """What the outputs offer to the rules.

    Attributes:
        score_columns: The names of the precomputed scores.
        matrices: Any of "logits", "features" and "member_logits", for the evaluated samples.
        fit_inputs: Any of "logits", "features", "labels" and "head", for the labelled training samples.
        has_raw_logits: False if the logits were derived from probabilities.
        has_model: Whether the outputs have the scores of the rules that need the model itself.
    """

    score_columns: Sequence[str]
    matrices: Collection[str]
    fit_inputs: Collection[str]
    has_raw_logits: bool = True
    has_model: bool = False

    def get_missing_input(self, rule: Rule) -> str | None:
        """Describe the first input that `rule` needs and the outputs lack."""
        if "model" in rule.needs:
            return None if self.has_model else "the `model` itself"
        for name in rule.needs:
            if name not in self.matrices:
                return "the logits of several `outputs`" if name == "member_logits" else f"{name} in the outputs"
        if {"logits", "member_logits"} & set(rule.needs) and not self.has_raw_logits and not rule.is_shift_invariant:
            return "the logits themselves, and the outputs hold probabilities"
        if rule.needs_fit:
            for name in rule.learns_from:
                if name not in self.fit_inputs:
                    return f"`fit_outputs` with {_FIT_INPUT_DESCRIPTIONS.get(name, name)}"
        return None


class RuleSelection(NamedTuple):
    """The rules of an evaluation.

    Attributes:
        rules: The rules to run, by name.
        required: The rules that were named explicitly. Their failure is an error; any other rule is left out.
        left_out: The reason for each rule that cannot run.
    """

    rules: dict[str, Rule]
    required: Collection[str]
    left_out: dict[str, str]


def parse_rule_specs(specs: RuleSpecs) -> dict[str, Any]:
    """Return, by name, the user's own rule or function, or None for a name that has yet to be looked up."""
    if isinstance(specs, Mapping):
        return {name: scores.parse(rule) if isinstance(rule, str) else rule for name, rule in specs.items()}
    parsed: dict[str, Any] = {}
    for spec in specs.split(",") if isinstance(specs, str) else specs:
        if not isinstance(spec, str):
            name = _get_rule_name(spec)
            if parsed.setdefault(name, spec) is not spec:
                raise ConfigError(f"Two rules are called {name}; give them distinct names, as a dictionary.")
        elif parsed and "=" in spec.partition(":")[0]:  # The second setting in "knn:k=10,normalize=false".
            previous_name, _ = parsed.popitem()
            parsed[f"{previous_name}:{spec.strip()}"] = None
        elif spec.strip():
            parsed[spec.strip()] = None
    return parsed


def select_rules(
    specs: RuleSpecs, available: AvailableInputs, preferred: Sequence[str] = (), *, are_defaults: bool = False
) -> RuleSelection:
    """Resolve rule specifications against what the outputs offer.

    Args:
        specs: The rules.
        available: What the outputs offer.
        preferred: Candidates for the primary rule, which is the first, where `specs` names none besides "all".
        are_defaults: Whether the user did not choose `specs`, so that a rule which cannot run is left out.

    Returns:
        The selection.

    Raises:
        InputError: If a named rule is unknown, or needs an input that is not available.
    """
    rules: dict[str, Rule] = {}
    left_out = {}
    includes_all = False
    for spec, custom_rule in parse_rule_specs(specs).items():
        if custom_rule is None and spec.casefold() == ALL_RULES:
            includes_all = True
            continue
        name, rule = _look_up_rule(spec, available) if custom_rule is None else (spec, as_rule(custom_rule))
        if not (missing_input := available.get_missing_input(rule)):
            rules[name] = rule
        elif are_defaults:
            left_out[name] = f"Needs {missing_input}."
        else:
            raise RuleNotApplicableError(f"The rule {name} needs {missing_input}; add that, or remove the rule.")

    required = set() if are_defaults else set(rules)
    if includes_all:
        other_rules = dict.fromkeys(available.score_columns, PRECOMPUTED_SCORE)
        for name, rule in _iter_registered_rules(is_ensemble="member_logits" in available.matrices):
            if missing_input := available.get_missing_input(rule):
                left_out[name] = f"Needs {missing_input}."
            else:
                other_rules.setdefault(name, rule)
        for name in (*preferred, *available.score_columns, *PRIMARY_RULES, *other_rules):
            if name in other_rules:
                rules.setdefault(name, other_rules[name])
    return RuleSelection(rules, required, left_out)


def load_custom_rules(specs: RuleSpecs) -> list[Any]:
    """Return the rule objects and functions among `specs`, importing those that are named as `module:name`."""
    rules = []
    for spec, custom_rule in parse_rule_specs(specs).items():
        name, *suffixes = spec.split(":")
        if custom_rule is not None:
            rules.append(custom_rule)
        elif name.casefold() in scores.RULES:
            rules.append(scores.RULES[name.casefold()])
        elif suffixes and "=" not in suffixes[0]:
            rules.append(scores.RULES[f"{name}:{suffixes[0]}"])
    return rules


def make_left_out_notes(left_out: Mapping[str, str]) -> list[Note]:
    """Return one note for each distinct reason for which rules were left out."""
    names_by_reason = defaultdict(list)
    for name, reason in left_out.items():
        names_by_reason[reason].append(name)
    return [
        Note(NoteCode.RULE_LEFT_OUT, f"Left out {format_list(names, len(names))}: {reason[0].lower()}{reason[1:]}")
        for reason, names in names_by_reason.items()
    ]


def _look_up_rule(spec: str, available: AvailableInputs) -> tuple[str, Rule]:
    if spec.casefold() in available.score_columns:
        return spec.casefold(), PRECOMPUTED_SCORE
    name, *suffixes = spec.split(":")
    if name.casefold() in scores.RULES:
        return spec.casefold(), scores.parse(spec.casefold())
    is_import_path = bool(suffixes) and "=" not in suffixes[0]
    if not is_import_path:
        raise make_unknown_name_error("rule", name, [ALL_RULES, *available.score_columns, *scores.RULES.get_names()])
    return spec, scores.parse(spec)


def _iter_registered_rules(*, is_ensemble: bool) -> Iterator[tuple[str, Rule]]:
    """Yield each rule with its defaults and, for an ensemble, each ensemble rule with every combination of choices."""
    for name in scores.RULES.get_names():
        rule = scores.create(name)
        if "model" in rule.needs:  # It takes several more passes over the images, so it must be named.
            continue
        suffixes_by_setting = []
        if is_ensemble and "member_logits" in rule.needs:
            for setting in fields(rule):
                other_choices = setting.metadata.get("choices", ())[1:]
                suffixes_by_setting.append(["", *(f":{setting.name}={choice}" for choice in other_choices)])
        for suffixes in product(*suffixes_by_setting):
            spec = name + "".join(suffixes)
            yield spec, scores.parse(spec)


def _get_rule_name(rule: Any) -> str:
    if not isinstance(rule, Rule):
        return str(getattr(rule, "__name__", type(rule).__name__))
    defaults = {setting.name: setting.default for setting in fields(rule)}
    suffixes = [f":{key}={value}".lower() for key, value in rule.to_dict().items() if value != defaults[key]]
    return scores.RULES.get_name(type(rule), type(rule).__name__) + "".join(suffixes)
