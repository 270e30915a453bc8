"""Showing the library's messages in the terminal, with flags in place of Python parameters."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import click
from typing_extensions import override

from osrbench.errors import OsrbenchError

_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]*))?`")


def replace_parameters(message: str) -> str:
    """Rewrite `name` and `name=value` in backticks as the flag of that name, where a command has one."""
    context = click.get_current_context(silent=True)
    flags = set(_iter_flags(context.find_root().command)) if context else set()

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        flag = f"--{name.replace('_', '-')}"
        if flag not in flags:
            return match[0].strip("`")
        return flag if value is None else f"{flag} {value}"

    return _PARAMETER_PATTERN.sub(format_flag, message)


class FlagFormatter(logging.Formatter):
    """Applies `replace_parameters` to log messages."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        return replace_parameters(super().format(record))


@contextmanager
def handle_errors() -> Iterator[None]:
    """Show an expected error as one message, without a traceback or a usage block."""
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        raise click.UsageError(" ".join(error.format_message().split())) from error
    except OsrbenchError as error:
        raise click.ClickException(replace_parameters(str(error))) from error
    except MemoryError as error:
        raise click.ClickException("There is too little memory for this input; free some, or give less.") from error
    except OSError as error:
        location = f": {error.filename}" if error.filename else ""
        raise click.ClickException(f"{error.strerror or error}{location}.") from error


def _iter_flags(command: click.Command) -> Iterator[str]:
    for parameter in command.params:
        yield from parameter.opts
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            yield from _iter_flags(subcommand)
