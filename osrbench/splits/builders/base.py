"""The interface and registry of split builders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from osrbench.data import Source
from osrbench.registry import Registry
from osrbench.settings import MAX_SEED, Settings, bounded
from osrbench.splits.split import Split
from osrbench.tasks import TaskSpec


@dataclass(frozen=True)
class SplitBuilder(Settings, ABC):
    """One way to split a source. Its fields are options of `make-splits`.

    A builder is registered as `TASK`, for any source, or as `TASK/SOURCE`, which takes precedence.

    Attributes:
        seed: The seed of every random choice.
        validation: Whether to hold out a validation subset with unknown classes of its own.
    """

    seed: int = bounded(0, 0, MAX_SEED)
    validation: bool = False

    @abstractmethod
    def build(self, source: Source) -> Split:
        """Build the split.

        Args:
            source: The configured dataset.

        Returns:
            A split that depends only on the data and on this builder's fields.

        Raises:
            InputError: If the data cannot be split with these options.
        """


BUILDERS: Registry[type[SplitBuilder]] = Registry("builder", "osrbench.splits.builders")
register = BUILDERS.register


def get_builder_class(task: TaskSpec, source: str) -> type[SplitBuilder]:
    """Return the source's own builder for `task`, or else the general one."""
    specific_name = f"{task.name}/{source}"
    return BUILDERS[specific_name if specific_name in BUILDERS else task.name]
