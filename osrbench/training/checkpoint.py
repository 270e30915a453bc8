"""Checkpoint files, and the callback that writes them periodically and before any stop."""

import io
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from osrbench.errors import ConfigError, DataFormatError, TrainingError
from osrbench.methods import Losses
from osrbench.runtime import distributed
from osrbench.training.callbacks import Callback
from osrbench.training.trainer import Trainer
from osrbench.utils.filesystem import atomic_file, check_format_version, write_text

FORMAT_VERSION = 2
DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class CheckpointCallback(Callback):
    """Saves the trainer every `checkpoint_seconds`, at the end, and before Ctrl-C or SIGTERM takes effect.

    A second Ctrl-C interrupts immediately.

    Args:
        path: The checkpoint file.
        on_saved: Called after each save, with whether a signal is about to end the run.
    """

    def __init__(self, path: Path, on_saved: Callable[[bool], object] = lambda _: None) -> None:
        self._path = path
        self._on_saved = on_saved
        self._received_signals: list[int] = []
        self._previous_handlers: dict[int, Any] = {}

    @override
    def on_fit_start(self, trainer: Trainer) -> None:
        self._last_save_time = time.monotonic()
        if threading.current_thread() is not threading.main_thread():
            return
        for signal_number in DEFERRED_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._defer_signal)

    @override
    def on_step_end(self, trainer: Trainer, losses: Losses) -> None:
        is_overdue = time.monotonic() - self._last_save_time >= trainer.runtime.checkpoint_seconds
        stop_signal, is_due = distributed.all_reduce_max(
            max(self._received_signals, default=0), is_overdue or trainer.is_finished
        )
        if stop_signal or is_due:
            trainer.check_finite(losses, include_weights=True)
            distributed.run_on_rank_zero(partial(save_checkpoint, self._path, trainer.state_dict()))
            if distributed.get_rank() == 0:  # The curves so far, for anyone who is watching the run.
                write_text(self._path.with_suffix(".csv"), trainer.history.to_frame().to_csv(index=False))
            self._on_saved(bool(stop_signal))
            self._last_save_time = time.monotonic()
        if stop_signal:
            self._received_signals = [stop_signal]
            trainer.should_stop = True

    @override
    def on_fit_end(self, trainer: Trainer) -> None:
        self.teardown()
        if self._received_signals:
            signal.raise_signal(self._received_signals[0])
            if not trainer.is_finished:  # The application's own handler let the signal pass.
                raise KeyboardInterrupt

    @override
    def teardown(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def _defer_signal(self, signal_number: int, _: object) -> None:
        if signal_number == signal.SIGINT and signal_number in self._received_signals:
            raise KeyboardInterrupt
        self._received_signals.append(signal_number)


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write a trainer's state atomically."""
    content = io.BytesIO()  # Python writes the file, because its errors name their cause and PyTorch's do not.
    torch.save({"format_version": FORMAT_VERSION, **state}, content)
    try:
        with atomic_file(path) as temp_path, temp_path.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise TrainingError(
            f"{path} cannot be written ({error.strerror}); any earlier checkpoint is intact, so free some space and "
            "resume."
        ) from error


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Read a trainer's state, in the current format, or return None if there is none. No code in the file is run."""
    if not path.exists():
        return None
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        format_version = state.pop("format_version")
        check_format_version(path, format_version, FORMAT_VERSION)
        return _migrate_v1_state(state) if format_version == 1 else state
    except (RuntimeError, pickle.UnpicklingError, EOFError, KeyError, OSError) as error:
        raise DataFormatError(
            f"{path} is corrupt; restore it, or delete it to train that seed from the start."
        ) from error


def resume_trainer(trainer: Trainer, path: Path) -> None:
    """Load the checkpoint at `path` into `trainer`, if there is one."""
    state = distributed.run_on_rank_zero(partial(load_checkpoint, path))
    if state is None:
        return
    try:
        trainer.load_state_dict(state)
    except (RuntimeError, KeyError, ValueError) as error:
        raise ConfigError(f"{path} does not fit the method as it is now; choose another `out`.") from error


def _migrate_v1_state(state: dict[str, Any]) -> dict[str, Any]:
    """Split GGR's state from the method's. In version 1, GGR was a module that held its base method as `base`."""
    state = {**state, "history": {"rows": [], "sums": {}, "counts": {}}}
    method_state = state["method"]
    is_ggr = "totals" in method_state and "_extra_state" in method_state
    if not is_ggr:
        return {**state, "strategy": {}}
    return {
        **state,
        "method": {key.removeprefix("base."): value for key, value in method_state.items() if key.startswith("base.")},
        "strategy": {"totals": method_state["totals"], **method_state["_extra_state"]},
        "evaluated": {key.removeprefix("base."): value for key, value in state["evaluated"].items()},
    }
