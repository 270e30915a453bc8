"""Remarks on an evaluation. Code branches on a note's code, and never on its message."""

from enum import StrEnum, auto
from typing import NamedTuple


class NoteCode(StrEnum):
    """The subject of a note."""

    IGNORED_INPUT = auto()
    BALANCED_HOPS = auto()
    RULE_LEFT_OUT = auto()
    RULE_ASSUMPTION = auto()
    THRESHOLD = auto()
    METRIC_LEFT_OUT = auto()
    REVERSED_SCORE = auto()
    INTERVAL = auto()
    CLUSTER_COUNT = auto()
    COLLAPSE = auto()


class Note(NamedTuple):
    """A remark that is shown with the results. Records store its message."""

    code: NoteCode
    message: str
