"""Looking up protocols by name or by split."""

from collections.abc import Mapping

from osrbench.errors import ConfigError, DataFormatError, make_unknown_name_error
from osrbench.splits.protocol import Protocol
from osrbench.splits.protocol_definitions import iter_protocols
from osrbench.splits.split import Split, as_split
from osrbench.tasks import TaskSpec
from osrbench.utils.filesystem import PathLike

PROTOCOLS = {protocol.name: protocol for protocol in iter_protocols()}


def get_protocol(name: str) -> Protocol:
    """Look up a protocol.

    Args:
        name: A name from `osrbench list protocols`.

    Returns:
        The protocol.

    Raises:
        ConfigError: If there is no such protocol.
    """
    if name not in PROTOCOLS:
        raise make_unknown_name_error("protocol", name, PROTOCOLS)
    return PROTOCOLS[name]


def get_demo_protocol(task: TaskSpec) -> Protocol:
    """Return the task's toy protocol, which needs no download."""
    return next(protocol for protocol in PROTOCOLS.values() if protocol.task_spec is task and protocol.demonstrates)


def match_protocol(splits: Mapping[int, Split]) -> Protocol | None:
    """Return the protocol that gives each of these seeds its split, if there is one."""
    for protocol in PROTOCOLS.values():
        if all(protocol.matches_split(split, seed) for seed, split in splits.items()):
            return protocol
    return None


def find_protocol(split: Split) -> Protocol | None:
    """Return the protocol that gives `split` for any of its seeds, if there is one."""
    seed = _find_protocol_seed(split)
    return None if seed is None else match_protocol({seed: split})


def resolve_splits(
    protocol: str | None, split: Split | PathLike | None, seeds: list[int] | None, data: PathLike | None
) -> tuple[Protocol | None, dict[int, Split]]:
    """Return a run's protocol, if any, and the split for each of its seeds.

    Exactly one of `protocol` and `split` is required. Without `seeds` there is one seed: the one for which a protocol
    gives `split`, or else 0.
    """
    if protocol is not None and split is None:
        named_protocol = get_protocol(protocol)
        splits = {seed: named_protocol.split(seed, data) for seed in seeds or [0]}
        for seed, seed_split in splits.items():
            if seed in named_protocol.seeds and not named_protocol.matches_split(seed_split, seed):
                raise DataFormatError(
                    f"This data does not give the split of {protocol}; use make-splits, and then `split`."
                )
        return named_protocol, splits
    if split is None or protocol is not None:
        raise ConfigError("Give either `protocol` or `split`, and not both.")
    split = as_split(split)
    splits = dict.fromkeys(seeds or [_find_protocol_seed(split) or 0], split)
    return match_protocol(splits), splits


def get_default_split_name(split: Split) -> str:
    """Return a directory name that distinguishes `split` from others: its protocol or hash, and its seed."""
    protocol = find_protocol(split)
    name = protocol.name if protocol else f"{split.task}-{split.source}"
    if split.samples is None:
        name += "-classes" if protocol else f"-{split.hash[:8]}-classes"
    elif protocol is None or not protocol.pins_samples:
        name += f"-{split.hash[:8]}"
    return f"{name}-seed{split.parameters['seed']}"


def _find_protocol_seed(split: Split) -> int | None:
    for protocol in PROTOCOLS.values():
        for seed in protocol.seeds:
            if protocol.matches_split(split, seed):
                return seed
    return None
