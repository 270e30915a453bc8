"""The trainer's callback interface, and the progress bar."""

import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NoReturn

from tqdm import tqdm
from typing_extensions import override

from osrbench.methods import Losses
from osrbench.utils.progress import format_duration, get_progress_options

if TYPE_CHECKING:
    from osrbench.training.trainer import Trainer

logger = logging.getLogger(__name__)

SHOWN_METRICS = ("loss", "learning_rate", "mask_rate", "val_accuracy", "val_auroc")
ESTIMATE_AFTER_SECONDS = 3
UNTIMED_STEPS = 2  # The first steps include warm-up and compilation.


class Callback:
    """Base class of the objects that `Trainer.fit` notifies. Under torchrun, every process calls each hook."""

    def on_fit_start(self, trainer: "Trainer") -> None:
        """Run before the first step.

        Args:
            trainer: The trainer. Its `global_step` is positive if it was resumed.
        """

    def on_step_end(self, trainer: "Trainer", losses: Losses) -> None:
        """Run after each optimizer step.

        Args:
            trainer: The trainer. Its `global_step` includes this step.
            losses: The step's detached losses. Reading their values synchronizes a GPU.
        """

    def on_metrics(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Run for each new row of `metrics.csv`, up to 32 steps after it was measured. No device is synchronized.

        Args:
            trainer: The trainer.
            metrics: `step`, and either the means over the preceding steps or the results on the val subset.
        """

    def on_fit_end(self, trainer: "Trainer") -> None:
        """Run after the last step, unless an error was raised.

        Args:
            trainer: The trainer.
        """

    def teardown(self) -> None:
        """Release resources, whether or not an error was raised."""


class ProgressCallback(Callback):
    """Shows a bar for each of `network_count` networks, and logs an early estimate of the time for all of them."""

    def __init__(self, network_count: int, *, enabled: bool) -> None:
        self._remaining_networks = network_count
        self._enabled = enabled
        self._has_estimated = False

    def create_bar(self, description: str, total: int, unit: str) -> "tqdm[NoReturn]":
        """Create a progress bar, which is hidden unless progress is enabled."""
        return tqdm(total=total, **get_progress_options(description, unit, delay=0, disable=not self._enabled))

    def skip_networks(self, count: int) -> None:
        """Exclude networks that are already trained from the estimate."""
        self._remaining_networks -= count

    @override
    def on_fit_start(self, trainer: "Trainer") -> None:
        if trainer.global_step and self._enabled:
            logger.info("Seed %d resumes after step %s.", trainer.seed, f"{trainer.global_step:,}")
        self._shown_metrics: dict[str, str] = {}
        self._first_timed_step = trainer.global_step + UNTIMED_STEPS
        self._start_time = time.perf_counter()
        self._progress_bar = self.create_bar(f"seed {trainer.seed}", trainer.recipe.total_steps, "step")
        self._progress_bar.update(trainer.global_step)

    @override
    def on_step_end(self, trainer: "Trainer", losses: Losses) -> None:
        self._progress_bar.update()
        if self._has_estimated or not self._enabled:
            return
        timed_steps = trainer.global_step - self._first_timed_step
        elapsed_seconds = time.perf_counter() - self._start_time
        if timed_steps <= 0:
            self._start_time = time.perf_counter()
        elif elapsed_seconds > ESTIMATE_AFTER_SECONDS:
            self._has_estimated = True
            remaining_steps = trainer.recipe.total_steps * self._remaining_networks - trainer.global_step
            logger.info(
                "Training will take about %s.", format_duration(elapsed_seconds / timed_steps * remaining_steps)
            )

    @override
    def on_metrics(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        self._shown_metrics |= {name: f"{metrics[name]:.3g}" for name in SHOWN_METRICS if name in metrics}
        self._progress_bar.set_postfix(self._shown_metrics, refresh=False)

    @override
    def teardown(self) -> None:
        self._progress_bar.close()
        self.skip_networks(1)
