"""The evaluation options that every entry point shares."""

from dataclasses import dataclass

from osrbench.errors import make_unknown_name_error
from osrbench.evaluation.rule_selection import RuleSpecs
from osrbench.evaluation.thresholds import check_threshold_option, get_score_sign
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT, check_resample_count

EVALUATION_SUBSETS = ("test", "val")


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """How outputs are evaluated, wherever they come from. `evaluate` documents the fields."""

    rules: RuleSpecs = ()
    on: str = "test"
    higher_is: str = "known"
    threshold: str | float | None = None
    rank: str | None = None
    balance: bool | None = None
    bootstrap: int = DEFAULT_RESAMPLE_COUNT

    def __post_init__(self) -> None:
        if self.on not in EVALUATION_SUBSETS:
            raise make_unknown_name_error("subset to evaluate", self.on, EVALUATION_SUBSETS)
        get_score_sign(self.higher_is)
        check_resample_count(self.bootstrap)
        check_threshold_option(self.threshold)
