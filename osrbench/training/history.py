"""The training curves. Values are summed on the device, and read only when the trainer synchronizes anyway."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

TARGET_ROW_COUNT = 100

Row = dict[str, float]


class MetricsHistory:
    """Averages each step's metrics over intervals of a hundredth of the run.

    Attributes:
        rows: One row for each interval that has been read, with `step`, its last step, and each metric's mean.
    """

    def __init__(self, total_steps: int) -> None:
        self.rows: list[Row] = []
        self._total_steps = total_steps
        self._interval = max(1, total_steps // TARGET_ROW_COUNT)
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._unread: list[tuple[Row, dict[str, Tensor], Counter[str]]] = []

    def add_step(self, step_count: int, learning_rate: float, metrics: Mapping[str, Tensor]) -> None:
        """Add the scalar `metrics` of the step that brought the run to `step_count` steps."""
        for name in metrics.keys() - self._sums.keys():
            self._sums[name] = torch.zeros_like(metrics[name])
        torch._foreach_add_([self._sums[name] for name in metrics], list(metrics.values()))
        self._counts.update(metrics.keys())
        if step_count % self._interval == 0 or step_count == self._total_steps:
            self._unread.append(({"step": step_count, "learning_rate": learning_rate}, self._sums, self._counts))
            self._sums, self._counts = {}, Counter()

    def read_finished_rows(self) -> None:
        """Copy the finished intervals from the device to `rows`."""
        for row, sums, counts in self._unread:
            totals = torch.stack([sums[name] for name in counts]).tolist()
            self.rows.append(row | {name: total / counts[name] for name, total in zip(counts, totals, strict=True)})
        self._unread = []

    def state_dict(self) -> dict[str, Any]:
        """Return the state to checkpoint."""
        self.read_finished_rows()
        return {"rows": self.rows, "sums": self._sums, "counts": dict(self._counts)}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        """Restore the result of `state_dict`."""
        self.rows = state["rows"]
        self._sums = {name: total.to(device) for name, total in state["sums"].items()}
        self._counts = Counter(state["counts"])

    def to_frame(self) -> pd.DataFrame:
        """Return `rows` as a table, with the rows of one step joined."""
        if not self.rows:
            return pd.DataFrame({"step": [], "learning_rate": []})
        return pd.DataFrame(self.rows).groupby("step", as_index=False).first()
