"""The learning rates of the `last-block` budget, as `tools/tune_learning_rates.py` measured them."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from osrbench.utils.csv_io import read_csv_records

TRIALS_PATH = Path(__file__).with_suffix(".csv")
TRIAL_COLUMNS = ("task", "images", "method", "learning_rate", "validation_percent")


def get_tuned_learning_rates(task: str, image_kind: str) -> dict[str, float]:
    """Return each method's rate with the best validation result. Equal results go to the first trial."""
    percents_by_method: dict[str, dict[float, float]] = defaultdict(dict)
    for trial in _read_trials():
        if (trial["task"], trial["images"]) == (task, image_kind) and trial["validation_percent"]:
            percents_by_method[trial["method"]][float(trial["learning_rate"])] = float(trial["validation_percent"])
    return {method: max(percents, key=percents.__getitem__) for method, percents in percents_by_method.items()}


@cache
def _read_trials() -> list[dict[str, str]]:
    return read_csv_records(TRIALS_PATH)
