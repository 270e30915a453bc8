"""Writing the training curves for TensorBoard."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from typing_extensions import override

from osrbench.errors import ConfigError
from osrbench.runtime.distributed import get_rank
from osrbench.training.callbacks import Callback
from osrbench.training.trainer import Trainer
from osrbench.utils.filesystem import PathLike


class TensorBoardCallback(Callback):
    """Writes each network's metrics to `directory/seed-N`.

    Args:
        directory: The log directory to give to TensorBoard.

    Raises:
        ConfigError: If TensorBoard is not installed.
    """

    def __init__(self, directory: PathLike) -> None:
        if find_spec("tensorboard") is None:
            raise ConfigError("TensorBoard is not installed; run pip install 'osrbench[tensorboard]'.")
        self._directory = Path(directory)
        self._writer: Any = None

    @override
    def on_fit_start(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        if get_rank() == 0:
            # A resumed run hides what was logged after its checkpoint.
            self._writer = SummaryWriter(self._directory / f"seed-{trainer.seed}", purge_step=trainer.global_step + 1)

    @override
    def on_metrics(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if self._writer is not None and name != "step":
                self._writer.add_scalar(name, value, metrics["step"])

    @override
    def teardown(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
