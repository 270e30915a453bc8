"""Registries of sources, split builders, rules, methods and recipes."""

import pkgutil
import sys
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar

from osrbench.errors import ConfigError, make_unknown_name_error

EntryT = TypeVar("EntryT")
T = TypeVar("T")


class Registry(Generic[EntryT]):
    """Maps names to the entries that the modules of one package register. The first lookup imports those modules.

    Args:
        kind: What an entry is, for error messages.
        package: The package whose modules register entries.
        entry_point_group: The entry-point group of third-party entries. If given, names of the form `module:name` are
            imported too, so never look up a name that was read from a file.
    """

    def __init__(self, kind: str, package: str, entry_point_group: str | None = None) -> None:
        self._kind = kind
        self._package = package
        self._entry_point_group = entry_point_group
        self._registered: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that registers its argument under `name`."""

        def add_entry(entry: T) -> T:
            if self._registered.setdefault(name, entry) is not entry:
                raise ValueError(f"A {self._kind} named {name!r} is registered already.")
            return entry

        return add_entry

    def get_names(self) -> list[str]:
        """Return all names, sorted."""
        return sorted({*self._entries, *self._get_plugins()})

    def get_name(self, entry: EntryT, default: str = "") -> str:
        """Return the name under which `entry` is registered."""
        return next((name for name, registered in self._entries.items() if registered is entry), default)

    def get_summaries(self) -> dict[str, str]:
        """Return the first line of each entry's docstring, by name."""
        return {name: (self[name].__doc__ or "").partition("\n")[0] for name in self.get_names()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries or name in self._get_plugins()

    def __getitem__(self, name: str) -> EntryT:
        if name in self._entries:
            return self._entries[name]
        import_path = self._get_plugins().get(name, name)
        if not self._entry_point_group or ":" not in import_path:
            raise make_unknown_name_error(self._kind, name, self.get_names())
        entry: EntryT = import_object(import_path)
        return entry

    @cached_property
    def _entries(self) -> dict[str, EntryT]:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        return self._registered

    def _get_plugins(self) -> dict[str, str]:
        if not self._entry_point_group:
            return {}
        from importlib.metadata import entry_points

        return {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=self._entry_point_group)}


def import_object(import_path: str) -> Any:
    """Import `module:name` from an installed module or from one in the working directory."""
    working_directory = str(Path.cwd())
    sys.path.append(working_directory)
    try:
        return pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{import_path} cannot be imported ({error}); name a module and an object in it.") from error
    finally:
        sys.path.remove(working_directory)
