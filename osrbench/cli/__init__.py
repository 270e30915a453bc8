"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from typing_extensions import override

from osrbench import __version__
from osrbench.cli.evaluate import eval_command
from osrbench.cli.flag import flag_command
from osrbench.cli.leaderboard import leaderboard_group, submit_command, template_command
from osrbench.cli.listing import list_command
from osrbench.cli.messages import FlagFormatter, handle_errors
from osrbench.cli.results import compare_command, report_command, residual_command, table_command
from osrbench.cli.splits import audit_command, download_command, make_splits_command
from osrbench.cli.sweep import sweep_command
from osrbench.cli.tuning import rescore_command, tune_command


class _Terminated(BaseException):
    """Raised by SIGTERM, so that temporary files are removed and subprocesses are stopped."""


@contextmanager
def _clean_up_on_sigterm() -> Iterator[None]:
    def raise_terminated(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class _MainGroup(click.Group):
    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with handle_errors():
            return super().parse_args(ctx, args)

    @override
    def invoke(self, ctx: click.Context) -> Any:
        from osrbench.utils.progress import log_to_stderr

        with _clean_up_on_sigterm(), handle_errors(), log_to_stderr(FlagFormatter()):
            return super().invoke(ctx)


@click.group(
    "osrbench",
    cls=_MainGroup,
    commands=[
        make_splits_command,
        audit_command,
        download_command,
        eval_command,
        tune_command,
        rescore_command,
        flag_command,
        compare_command,
        report_command,
        table_command,
        residual_command,
        template_command,
        submit_command,
        leaderboard_group,
        sweep_command,
        list_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Splits, metrics, reference methods and leaderboards for learning when unknown classes turn up.

    To see it work, with no download: osrbench eval --method ggr
    """
