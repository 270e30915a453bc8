"""The outcome of a grid search."""

from dataclasses import asdict, dataclass
from typing import Any

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trial:
    """One combination of settings.

    Attributes:
        settings: The grid's values.
        rule: The rule's name, with its settings.
        method_settings: Those of `settings` that are the method's or the recipe's.
        value: The metric on the validation set, in [0, 1], or None if the trial failed.
        failure: The reason that it has no value.
    """

    settings: dict[str, object]
    rule: str | None
    method_settings: dict[str, object]
    value: float | None
    failure: str | None = None


@dataclass(frozen=True)
class TuningResult:
    """The result of `tune`.

    Attributes:
        metric: The metric that was optimized.
        trials: Every trial, with the best first. Equal values keep the grid's order.
        command: The command that evaluates the best trial on the test set, if every input has a name or a path.
    """

    metric: str
    trials: list[Trial]
    command: str | None

    @property
    def best(self) -> Trial:
        """The best trial."""
        return self.trials[0]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `tuning.json`."""
        return {"format_version": FORMAT_VERSION, "evaluated_on": "val", "best": asdict(self.best), **asdict(self)}
