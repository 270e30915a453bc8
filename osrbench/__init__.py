"""Splits, metrics, reference methods and leaderboards for learning when unknown classes turn up.

A subpackage is imported when it is first used, as in `osrbench.metrics.detection(...)`, so that the command line starts
quickly and the evaluator needs no PyTorch.
"""

import importlib
from types import ModuleType

__version__ = "0.2.0"

_SUBPACKAGES = (
    "analysis",
    "data",
    "errors",
    "evaluation",
    "inference",
    "leaderboard",
    "methods",
    "metrics",
    "models",
    "report",
    "scores",
    "settings",
    "splits",
    "sweep",
    "training",
    "tuning",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted(["__version__", *_SUBPACKAGES])
