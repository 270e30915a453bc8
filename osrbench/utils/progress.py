"""Progress bars and log messages on standard error."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from typing_extensions import override

TERMINAL_REFRESH_SECONDS = 0.1
LOG_FILE_REFRESH_SECONDS = 30


def get_progress_options(description: str, unit: str, **overrides: Any) -> dict[str, Any]:
    """Return tqdm arguments for a bar that appears after one second and does not flood a log file."""
    options = {"desc": description, "unit": unit, "mininterval": LOG_FILE_REFRESH_SECONDS, "miniters": 1, "delay": 1}
    if sys.stderr.isatty():
        columns, lines = shutil.get_terminal_size()  # tqdm would hide every bar on a terminal that reports no size.
        options |= {"mininterval": TERMINAL_REFRESH_SECONDS, "ncols": columns - 1, "nrows": lines}
    return options | overrides


class TqdmHandler(logging.Handler):
    """Writes log records to standard error without breaking an active progress bar."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def log_to_stderr(formatter: logging.Formatter | None = None) -> Iterator[None]:
    """Show osrbench's INFO messages on standard error, unless the application already handles them."""
    logger = logging.getLogger("osrbench")
    if logger.hasHandlers() and logger.isEnabledFor(logging.INFO):
        yield
        return
    handler = TqdmHandler()
    handler.setFormatter(formatter)
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it spans at least two."""
    for unit, unit_seconds in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"
