"""Resolving a method's name and the user's overrides to a method, a gradient strategy and their settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from osrbench.errors import ConfigError
from osrbench.methods.base import METHODS, Method
from osrbench.methods.gradient_strategy import GradientStrategy
from osrbench.settings import ConfigOverrides, Settings
from osrbench.tasks import TaskSpec, get_task

METHOD_SCOPE = "method"


@dataclass(frozen=True)
class MethodSpec:
    """A configured method.

    Attributes:
        name: The name under which it was requested.
        method_class: The method, or the base method of a gradient strategy.
        settings: Its settings.
        strategy_class: The gradient strategy.
        strategy_settings: Its settings, whose scope is `name`.
    """

    name: str
    method_class: type[Method]
    settings: Settings
    strategy_class: type[GradientStrategy] = GradientStrategy
    strategy_settings: Settings = GradientStrategy.defaults

    @property
    def base(self) -> str | None:
        """The base method's name, if a gradient strategy was requested."""
        return getattr(self.strategy_settings, "base", None)

    def get_scoped_settings(self) -> dict[str, Any]:
        """Return all settings under keys of the form `scope.name`."""
        return self.strategy_settings.to_scoped_dict(self.name) | self.settings.to_scoped_dict(METHOD_SCOPE)


def get_method_task(method: str | type[Method]) -> TaskSpec:
    """Return the main task of a method, given by name or as a class."""
    return get_task(_look_up_entry(method).task)


def get_method_tasks(method: str | type[Method]) -> list[TaskSpec]:
    """Return every task that a method trains on."""
    return [get_method_task(method), *map(get_task, _look_up_entry(method).other_tasks)]


def configure_method(
    method: str | type[Method], overrides: ConfigOverrides, presets: Sequence[Settings] = ()
) -> MethodSpec:
    """Apply `overrides` to the recipe's preset for a method's settings, or else to its defaults."""
    entry = _look_up_entry(method)
    name = method if isinstance(method, str) else METHODS.get_name(method, method.__name__)
    if issubclass(entry, Method):
        return MethodSpec(name, entry, overrides.apply(_select_preset(entry, presets), METHOD_SCOPE))
    strategy_settings: Any = overrides.apply(entry.defaults, name)
    base_class = _look_up_entry(strategy_settings.base)
    if not issubclass(base_class, Method) or get_task(base_class.task) is not get_task(entry.task):
        raise ConfigError(
            f"The base of {name} must be another method for {entry.task}, got `base={strategy_settings.base}`."
        )
    base_settings = overrides.apply(_select_preset(base_class, presets), METHOD_SCOPE)
    return MethodSpec(name, base_class, base_settings, entry, strategy_settings)


def _look_up_entry(method: str | type[Method]) -> type[Method] | type[GradientStrategy]:
    entry = METHODS[method] if isinstance(method, str) else method
    if not isinstance(entry, type) or not issubclass(entry, Method | GradientStrategy):
        raise ConfigError(f"{method} is not a method; write a subclass of osrbench.methods.Method.")
    return entry


def _select_preset(method_class: type[Method], presets: Sequence[Settings]) -> Settings:
    return next((preset for preset in presets if type(preset) is type(method_class.defaults)), method_class.defaults)
