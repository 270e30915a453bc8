"""The files that a submitter fills in to enter a protocol's table."""

from pathlib import Path

import pandas as pd

from osrbench.splits import Protocol, Split
from osrbench.splits.protocols import get_protocol, resolve_splits
from osrbench.utils.csv_io import write_dataframe
from osrbench.utils.filesystem import PathLike, atomic_directory, write_text

INSTRUCTIONS_FILE = "README.txt"
METADATA_TEMPLATE = """\
# Rows are ranked only against those with the same budget, pretraining and checkpoint rule.
method = ""
budget = "external"   # or a budget's name, if you followed that recipe in full
pretraining = ""      # "none", or the data that the weights had seen, such as "ImageNet-1k"
checkpoint_rule = ""  # "last", "best-on-val" or "best-on-test"
deterministic = false # true if nothing in the method is random, so that one run ranks
paper = ""
code = ""
notes = ""
"""


def template(protocol: str, *, out: PathLike | None = None, data: PathLike | None = None) -> Path:
    """Write each seed's sample ids, the order of the logits and a metadata file, as `osrbench template` does.

    Args:
        protocol: The protocol's name.
        out: A new directory. The default is the protocol's name.
        data: Where the protocol's dataset is.

    Returns:
        The directory.

    Raises:
        InputError: If there is no such protocol, its data is missing, or `out` is not empty.
    """
    definition = get_protocol(protocol)
    _, splits = resolve_splits(protocol, None, list(definition.seeds), data)
    first_split = splits[definition.seeds[0]]
    output_directory = Path(out or definition.name)
    with atomic_directory(output_directory) as temp_path:
        _write_table(temp_path / "classes.csv", _build_class_table(first_split))
        for seed, split in splits.items():
            if split.samples is not None:
                needs_outputs = split.samples["subset"].isin(["test", definition.task_spec.calibration_subset])
                _write_table(temp_path / f"outputs-{seed}.csv", split.samples.loc[needs_outputs, ["id", "subset"]])
                _write_table(temp_path / f"training-{seed}.csv", _build_training_table(split.samples))
        write_text(temp_path / "meta.toml", METADATA_TEMPLATE)
        write_text(temp_path / INSTRUCTIONS_FILE, _format_instructions(definition, first_split))
    return output_directory


def _build_class_table(split: Split) -> pd.DataFrame:
    table = split.classes[split.classes["role"] == "known"].filter(["id", "name"]).rename(columns={"id": "class_id"})
    table.insert(0, "column", [f"logit_{index}" for index in range(len(table))])
    return table


def _build_training_table(samples: pd.DataFrame) -> pd.DataFrame:
    """List the training samples, without the labels of the unlabelled ones."""
    table = samples.loc[samples["subset"] != "test", ["id", "subset", "class_id"]]
    return table.assign(class_id=table["class_id"].astype(object).where(table["subset"] != "unlabelled", ""))


def _write_table(path: Path, table: pd.DataFrame) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_dataframe(file, table)


def _format_instructions(protocol: Protocol, split: Split) -> str:
    task = protocol.task_spec
    if task.evaluates_clusters:
        columns, reason = "a cluster column", "their clusters decide the rank"
    else:
        columns, reason = "the logit columns of classes.csv, a score, or both", "the threshold is fitted on them"
    if split.samples is None:
        file_description = (
            "The image lists are not packaged; --data writes them from the official files. Without them, make\n"
            "outputs-SEED.csv with a row for each official validation image, with its file_name as the id."
        )
    else:
        file_description = (
            "training-SEED.csv lists what you may train on.\n"
            f"outputs-SEED.csv lists the test images, and the {task.calibration_subset} ones because {reason}."
        )
    commands = [
        f"osrbench eval --outputs outputs-{seed}.csv --protocol {protocol.name} --seed {seed} --out run-{seed}"
        for seed in protocol.seeds
    ]
    run_names = " ".join(f"run-{seed}" for seed in protocol.seeds)
    commands.append(f'osrbench submit {run_names} --name "NAME" --meta meta.toml --leaderboards CLONE/leaderboards')
    command_block = "".join(f"    {command}\n" for command in commands)
    return (
        f"{protocol.name}: {protocol.summary}\n\n{file_description}\n\n"
        f"Train once for each seed, and add {columns} to its outputs file.\n"
        f"Parquet and NPZ work as well. Fill in meta.toml, and run:\n\n{command_block}"
    )
