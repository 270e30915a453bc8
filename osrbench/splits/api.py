"""Building a split from a source's name and options."""

from osrbench.data import SOURCES
from osrbench.errors import ConfigError
from osrbench.settings import ConfigOverrides
from osrbench.splits.builders.base import get_builder_class
from osrbench.splits.split import Split
from osrbench.tasks import get_task


def make_split(source: str, task: str | None = None, **options: object) -> Split:
    """Build a split, as `osrbench make-splits` does.

    Args:
        source: A name from `osrbench list sources`.
        task: The task's name. The default depends on the source.
        **options: The fields of the source and of the task's builder, such as `data`, `seed`, `known` and
            `labels_per_class`. They are the command's options. None selects the default.

    Returns:
        The split, which is not saved.

    Raises:
        ConfigError: If an option is invalid or has no effect.
        DataFormatError: If the data is missing or malformed.
    """
    overrides = ConfigOverrides({key: value for key, value in options.items() if value is not None})
    dataset = overrides.apply(SOURCES[source]())
    task_spec = get_task(task) if task else dataset.default_task
    builder = overrides.apply(get_builder_class(task_spec, source)())
    if unused_keys := overrides.get_unused_keys():
        raise ConfigError(f"`{unused_keys[0]}` has no effect on {task_spec.name} splits of {source}; remove it.")
    return builder.build(dataset.resolve_canonical_source())
