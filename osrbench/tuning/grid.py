"""Expanding a grid into its combinations, and telling a rule's settings from a method's."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from osrbench import scores
from osrbench.errors import ConfigError, format_list
from osrbench.evaluation.rule_selection import parse_rule_specs

MAX_COMBINATIONS = 1000

Combination = dict[str, object]


@dataclass(frozen=True)
class SearchGrid:
    """The values to try.

    Attributes:
        rule: The rule that is evaluated, with its fixed settings, or None for a method's own.
        rule_values: The values of each of the rule's settings.
        method_values: The values of each of the method's or the recipe's settings.
    """

    rule: str | None
    rule_values: Mapping[str, Sequence[object]]
    method_values: Mapping[str, Sequence[object]]

    @classmethod
    def create(cls, grid: Mapping[str, Sequence[object]], rules: str | None, *, has_method: bool) -> Self:
        """Assign each key to the rule or to the method. `RULE.KEY` and `RULE:KEY` also name the rule."""
        if not grid or not all(len(values) and not isinstance(values, str) for values in grid.values()):
            raise ConfigError("`grid` needs a list of values for each setting, as in `grid=k=1,5,25`.")
        combination_count = math.prod(map(len, grid.values()))
        if combination_count > MAX_COMBINATIONS:
            raise ConfigError(f"`grid` has {combination_count:,} combinations; the limit is {MAX_COMBINATIONS:,}.")

        named_rules = list(parse_rule_specs(rules or ""))
        rule_values, bare_values = {}, {}
        for key, values in grid.items():
            prefix, setting = _split_rule_prefix(key, has_method=has_method)
            if prefix is None:
                bare_values[key] = values
                continue
            rule_values[setting] = values
            if not any(f"{name}:".startswith(f"{prefix}:") for name in named_rules):
                named_rules.append(prefix)
        if not named_rules and not has_method:
            named_rules = _find_rules_with_settings(list(bare_values))
        if len(named_rules) > 1 or not (named_rules or has_method):
            candidates = f" ({format_list(named_rules)})" if named_rules else ""
            raise ConfigError(f"tune searches the settings of one rule; name it with `rules`{candidates}.")

        rule = next(iter(named_rules), None)
        method_values = {}
        for key, values in bare_values.items():
            if not has_method or (rule and key in scores.parse(rule).to_dict()):
                rule_values[key] = values
            else:
                method_values[key] = values
        search_grid = cls(rule, rule_values, method_values)
        if rule_values:
            for name in search_grid.get_rule_candidates():
                scores.parse(name)  # Raises for an unknown setting or an invalid value.
        return search_grid

    def get_rule_candidates(self) -> dict[str, Combination]:
        """Return each combination of the rule's settings, under the name that `rules` accepts for it."""
        if self.rule is None:
            return {}
        candidates = {}
        for combination in _expand_combinations(self.rule_values):
            suffixes = [f":{key}={value}".casefold() for key, value in combination.items()]
            name = self.rule.casefold() if self.rule.casefold().partition(":")[0] in scores.RULES else self.rule
            candidates[name + "".join(suffixes)] = combination
        return candidates

    def get_method_candidates(self) -> list[Combination]:
        """Return each combination of the method's settings."""
        return _expand_combinations(self.method_values)


def _expand_combinations(values_by_key: Mapping[str, Sequence[object]]) -> list[Combination]:
    distinct_values = [dict.fromkeys(values) for values in values_by_key.values()]
    return [dict(zip(values_by_key, values, strict=True)) for values in itertools.product(*distinct_values)]


def _split_rule_prefix(key: str, *, has_method: bool) -> tuple[str | None, str]:
    """Return the rule that a key names, if any, and the setting. Any other prefix is a method setting's scope."""
    prefix, _, setting = key.rpartition("." if "." in key.rpartition(":")[2] else ":")
    if prefix and (":" in key or not has_method or prefix.replace("_", "-") in scores.RULES):
        return (prefix if ":" in prefix else prefix.replace("_", "-")), setting
    return None, key


def _find_rules_with_settings(keys: Sequence[str]) -> list[str]:
    return [name for name in scores.RULES.get_names() if set(keys) <= set(scores.create(name).to_dict())]
