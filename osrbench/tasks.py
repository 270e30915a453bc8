"""The learning tasks. Other modules read a task's properties and never compare its name."""

from dataclasses import dataclass

from osrbench.errors import make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """What distinguishes one task from the others.

    Attributes:
        name: The identifier used by `--task`, protocols and stored splits.
        title: The name shown to readers.
        primary_metric: The metric that ranks a leaderboard.
        primary_subset: The subset on which `primary_metric` is read.
        calibration_subset: The training subset whose outputs are needed in addition to the test subset's.
        reference_method: The method that an empty leaderboard suggests.
        unlabelled_has_known: Whether the unlabelled subset may hold samples of known classes.
        unlabelled_has_unknown: Whether it may hold samples of unknown classes.
        evaluates_clusters: Whether cluster assignments are evaluated, including those of the unlabelled subset.
        uses_hierarchy: Whether built-in taxonomies, coarse labels and per-hop balancing apply.
        supports_outlier_sets: Whether images of other datasets may be added to the test subset.
    """

    name: str
    title: str
    primary_metric: str
    primary_subset: str
    calibration_subset: str
    reference_method: str
    unlabelled_has_known: bool = False
    unlabelled_has_unknown: bool = False
    evaluates_clusters: bool = False
    uses_hierarchy: bool = False
    supports_outlier_sets: bool = False

    @property
    def has_unlabelled_subset(self) -> bool:
        """Whether the task trains on unlabelled samples."""
        return self.unlabelled_has_known or self.unlabelled_has_unknown

    @property
    def has_mixed_unlabelled(self) -> bool:
        """Whether the unlabelled subset holds known and unknown classes, so that a threshold can be fitted on it."""
        return self.unlabelled_has_known and self.unlabelled_has_unknown

    @property
    def supports_ensembles(self) -> bool:
        """Whether several models' outputs can be averaged. Cluster assignments cannot."""
        return not self.evaluates_clusters


OSR = TaskSpec(
    name="osr",
    title="open-set recognition",
    primary_metric="auroc",
    primary_subset="hop-1",
    calibration_subset="val",
    reference_method="hierarchy-adversarial",
    uses_hierarchy=True,
)
OSSL = TaskSpec(
    name="ossl",
    title="open-set semi-supervised learning",
    primary_metric="balanced_accuracy",
    primary_subset="all",
    calibration_subset="unlabelled",
    reference_method="ggr",
    unlabelled_has_known=True,
    unlabelled_has_unknown=True,
    supports_outlier_sets=True,
)
NCD = TaskSpec(
    name="ncd",
    title="novel class discovery",
    primary_metric="accuracy_new",
    primary_subset="unlabelled",
    calibration_subset="unlabelled",
    reference_method="nscl",
    unlabelled_has_unknown=True,
    evaluates_clusters=True,
)
GCD = TaskSpec(
    name="gcd",
    title="generalized category discovery",
    primary_metric="accuracy_all",
    primary_subset="unlabelled",
    calibration_subset="unlabelled",
    reference_method="simgcd",
    unlabelled_has_known=True,
    unlabelled_has_unknown=True,
    evaluates_clusters=True,
)
TASKS = {task.name: task for task in (OSR, OSSL, NCD, GCD)}


def get_task(name: str) -> TaskSpec:
    """Return the task called `name`.

    Raises:
        ConfigError: If there is no such task.
    """
    if name not in TASKS:
        raise make_unknown_name_error("task", name, TASKS)
    return TASKS[name]
