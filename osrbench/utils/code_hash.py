"""Hashing a user's own code, so that a stored result is never returned for code that has changed since."""

import inspect
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from osrbench.utils.hashing import hash_parts


def hash_code(objects: Iterable[Any]) -> str | None:
    """Hash the code behind classes, functions or instances, or return None if all of it belongs to osrbench.

    It covers each one's source file, and those of the user's other modules that these import, directly or not. Without
    a file, as in a notebook, it covers the object's own functions.
    """
    parts = []
    pending_modules = []
    for item in objects:
        definitions = (
            [item] if inspect.isroutine(item) else inspect.getmro(item if inspect.isclass(item) else type(item))
        )
        for index, definition in enumerate(definitions):
            module = inspect.getmodule(definition)
            if module is not None and module.__name__.partition(".")[0] == "osrbench":
                continue
            if _is_user_module(module) or (index == 0 and _get_source_path(module)):
                pending_modules.append(module)
            elif getattr(definition, "__module__", None) == "__main__":
                members = vars(definition).values() if inspect.isclass(definition) else [definition]
                parts += [_describe_code(member.__code__) for member in members if inspect.isfunction(member)]

    visited_paths = set()
    while pending_modules:
        module = pending_modules.pop()
        path = _get_source_path(module)
        if path is None or path in visited_paths:
            continue
        visited_paths.add(path)
        parts.append(path.read_bytes())
        for value in list(vars(module).values()):
            is_definition = isinstance(value, ModuleType | FunctionType | type)
            if is_definition and _is_user_module(imported_module := inspect.getmodule(value)):
                pending_modules.append(imported_module)
    return hash_parts(sorted(parts)) if parts else None


def _get_source_path(module: ModuleType | None) -> Path | None:
    file = getattr(module, "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def _is_user_module(module: ModuleType | None) -> bool:
    path = _get_source_path(module)
    if module is None or path is None or module.__name__.partition(".")[0] == "osrbench":
        return False
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not path.is_relative_to(sysconfig.get_path("stdlib"))


def _describe_code(code: CodeType) -> bytes:
    constants = []
    for value in code.co_consts:
        if isinstance(value, CodeType):
            constants.append(repr(_describe_code(value)))
        elif isinstance(value, frozenset):  # Its order differs between processes.
            constants += sorted(map(repr, value))
        else:
            constants.append(repr(value))
    return code.co_code + repr((constants, code.co_names)).encode()
