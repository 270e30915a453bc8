"""Exception classes, and helpers that format their messages.

A message names an argument of a public function in backticks, as `fit_outputs` or `members=0`. The command line shows
the matching flag instead.
"""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED_CHOICES = 20


class OsrbenchError(Exception):
    """Base class of the errors that osrbench raises deliberately."""


class InputError(OsrbenchError, ValueError):
    """Invalid input. The message names the cause and the remedy."""


class ConfigError(InputError):
    """An argument or a setting is invalid, or conflicts with another."""


class DataFormatError(InputError):
    """A file, table or array is missing, corrupt or inconsistent."""


class RuleNotApplicableError(InputError):
    """A scoring rule cannot be fitted on, or applied to, the given outputs."""


class NotFittedError(InputError):
    """A rule or a detector was used before `fit` was called."""


class TrainingError(OsrbenchError, RuntimeError):
    """Training failed: a non-finite loss, too little memory, or a checkpoint that cannot be written."""


class DownloadError(OsrbenchError, OSError):
    """A file could not be downloaded or failed its checksum."""


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> ConfigError:
    """Build the error for a `name` that is not among `choices`, suggesting the closest match."""
    names = sorted(choices)
    close_matches = get_close_matches(name.casefold(), names, n=1)
    if close_matches:
        hint = f"did you mean {close_matches[0]!r}?"
    elif names:
        hint = f"choose from {format_list(names, MAX_LISTED_CHOICES)}."
    else:
        hint = "none is available."
    return ConfigError(f"There is no {kind} {name!r}; {hint}")


def format_list(items: Iterable[object], limit: int = 8) -> str:
    """Join `items` with commas, truncated after `limit` items."""
    strings = [str(item) for item in items]
    text = ", ".join(strings[:limit])
    if len(strings) > limit:
        text += f" and {len(strings) - limit:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Format a count with its pluralized noun, as in "1 row" or "2,000 rows"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def format_cause(error: BaseException) -> str:
    """Return the first line of another library's error, for embedding in a message."""
    return str(error).partition("\n")[0].rstrip(".")
