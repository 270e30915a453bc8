"""Validated settings as frozen dataclasses, and the user's overrides of them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_type_hints

import msgspec

from osrbench.errors import ConfigError, make_unknown_name_error

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound="Settings")

BOOLEAN_STRINGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
MAX_SEED = 2**32 - 1  # The range of NumPy's legacy generator, which the published splits use.

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", Path: "a path"}
_STRING_PARSERS: dict[type, Callable[[str], Any]] = {
    bool: lambda text: BOOLEAN_STRINGS[text.casefold()],
    int: int,
    float: float,
    str: str,
    Path: lambda text: Path(text).expanduser(),
}


def bounded(default: T, low: float, high: float = math.inf, *, strict: bool = False) -> T:
    """Declare a numeric field of a `Settings` class.

    Args:
        default: The default value. None is allowed, and is not validated.
        low: The lower bound.
        high: The inclusive upper bound.
        strict: Whether `low` itself is excluded.

    Returns:
        A dataclass field, typed as its default.
    """
    upper_bound: dict[str, Any] = {"le": high} if math.isfinite(high) else {}
    constraint = msgspec.Meta(gt=low, **upper_bound) if strict else msgspec.Meta(ge=low, **upper_bound)
    opening = "(" if strict else "["
    closing = "]" if math.isfinite(high) else ")"
    return field(default=default, metadata={"constraint": constraint, "interval": f"{opening}{low}, {high}{closing}"})


def one_of(default: str, *other_choices: str) -> str:
    """Declare a field of a `Settings` class that takes `default` or one of `other_choices`."""
    return field(default=default, metadata={"choices": (default, *other_choices)})


@dataclass(frozen=True)
class Settings:
    """Base class of settings. Fields declared with `bounded` or `one_of` are validated on construction.

    Users can override the fields whose type is bool, int, float, str or Path, optionally with None.

    Attributes:
        field_scopes: The scope of each field that does not belong to the scope of the class as a whole.
    """

    field_scopes: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if "choices" in setting.metadata and value not in setting.metadata["choices"]:
                raise make_unknown_name_error(
                    f"choice of {setting.name} named", str(value), setting.metadata["choices"]
                )
            constraint = setting.metadata.get("constraint")
            if constraint and value is not None and not _satisfies_constraint(value, constraint):
                raise ConfigError(
                    f"{setting.name} must be in {setting.metadata['interval']}, got {setting.name}={value}."
                )

    def to_dict(self) -> dict[str, Any]:
        """Return the values of the fields that users can override."""
        return {name: getattr(self, name) for name in _get_field_types(type(self))}

    def to_scoped_dict(self, scope: str) -> dict[str, Any]:
        """Return `to_dict()` with keys of the form `scope.name`."""
        return {f"{self.field_scopes.get(name, scope)}.{name}": value for name, value in self.to_dict().items()}


class ConfigOverrides:
    """A user's overrides, distributed over several `Settings` objects.

    A key is `scope.name`, or a bare `name` that exists in only one scope.
    """

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        self._values = dict(values or {})
        self._scoped_keys_by_key: dict[str, set[str]] = defaultdict(set)

    def apply(self, settings: SettingsT, scope: str = "") -> SettingsT:
        """Return a copy of `settings` with the overrides that name its fields. A scoped key overrides a bare one."""
        changes = {}
        for name, field_type in _get_field_types(type(settings)).items():
            keys = [name]
            if scope:
                keys.append(f"{settings.field_scopes.get(name, scope)}.{name}")
            for key in keys:
                self._scoped_keys_by_key[key].add(keys[-1])
                if key in self._values:
                    changes[name] = _convert_value(key, self._values[key], field_type)
        return replace(settings, **changes)

    def get_unused_keys(self) -> list[str]:
        """Return the keys that matched no field in any call of `apply`."""
        return [key for key in self._values if key not in self._scoped_keys_by_key]

    def check_all_used(self, owner: str) -> None:
        """Check that each key matched exactly one field.

        Args:
            owner: The name of the method or rule being configured, for error messages.

        Raises:
            ConfigError: If a key matched no field, or fields in several scopes.
        """
        for key in self._values:
            if not self._scoped_keys_by_key:
                raise ConfigError(f"{owner} has no settings; remove {key!r}.")
            matches = sorted(self._scoped_keys_by_key.get(key, ()))
            if not matches:
                choices = [choice for choice in self._scoped_keys_by_key if ("." in choice) == ("." in key)]
                raise make_unknown_name_error(f"{owner} setting", key, choices)
            if len(matches) > 1:
                raise ConfigError(f"The setting {key!r} is ambiguous for {owner}; write {' or '.join(matches)}.")


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Parse strings such as "steps=300" into a dictionary."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise ConfigError(f"{assignment!r} is not a setting; write it as KEY=VALUE.")
        values[key.strip().replace("-", "_")] = value.strip()
    return values


def _satisfies_constraint(value: float, constraint: msgspec.Meta) -> bool:
    try:
        msgspec.convert(float(value), Annotated[float, constraint])
    except msgspec.ValidationError:
        return False
    return math.isfinite(value)


def _get_field_types(settings_class: type[Settings]) -> dict[str, type]:
    """Return the type, without None, of each field that users can override."""
    type_hints = get_type_hints(settings_class)
    field_types = {}
    for setting in fields(settings_class):
        hint = type_hints[setting.name]
        if isinstance(hint, UnionType):
            hint = next(member for member in get_args(hint) if member is not NoneType)
        if hint in _TYPE_DESCRIPTIONS:
            field_types[setting.name] = hint
    return field_types


def _convert_value(key: str, value: Any, field_type: type) -> Any:
    try:
        if isinstance(value, str):
            return _STRING_PARSERS[field_type](value)
        if field_type is Path:
            return Path(value)
        is_numpy_scalar = hasattr(value, "item")
        return msgspec.convert(value.item() if is_numpy_scalar else value, field_type)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{key} must be {_TYPE_DESCRIPTIONS[field_type]}, got {key}={value!r}.") from error
