"""Estimating the residual of a finished class-discovery run."""

from pathlib import Path

import pandas as pd

from osrbench.analysis.residual import compute_leading_basis, estimate_from_basis
from osrbench.errors import ConfigError
from osrbench.evaluation.alignment import align_training_outputs
from osrbench.evaluation.ground_truth import get_ground_truth
from osrbench.evaluation.outputs_io import read_outputs
from osrbench.evaluation.run_directory import RunDirectory
from osrbench.splits.split import TRAINING_SUBSETS
from osrbench.utils.filesystem import PathLike


def estimate_from_run(run: PathLike, k: int | None = None) -> pd.DataFrame:
    """Estimate the residual from the features of a run's first seed, as `osrbench residual` does.

    Args:
        run: The directory of a class-discovery method's run.
        k: The embedding's dimension. The default is the number of classes.

    Returns:
        One row for each novel class and one for `all`, with the columns `images`, `residual` (per image), `ignorance`
        and `covered`.

    Raises:
        InputError: If `run` is not such a run, or `k` exceeds the features' rank.
    """
    run_directory = RunDirectory(Path(run))
    record = run_directory.load_record()
    seed = record.seeds[0]
    outputs_path = run_directory.get_outputs_path(seed)
    if not outputs_path.exists() or not (split := run_directory.load_split(seed)).task_spec.evaluates_clusters:
        raise ConfigError(
            f"{run} is not the run of a class-discovery method; for your own features, see osrbench.analysis."
        )
    outputs = read_outputs(outputs_path)
    training_rows = outputs.rows[outputs.rows["subset"].isin(TRAINING_SUBSETS)]
    subsets = align_training_outputs(outputs, training_rows, split, record.evaluated_on).subsets
    basis, known_count = compute_leading_basis(
        subsets["labelled"].get_matrix("features"),
        subsets["unlabelled"].get_matrix("features"),
        len(split.classes) if k is None else k,
    )
    one_hot = pd.get_dummies(get_ground_truth(split, "unlabelled").samples["name"].astype(str), dtype=float)
    named_targets = [*((str(name), one_hot[[name]]) for name in one_hot.columns), ("all", one_hot)]
    rows = []
    for _, targets in named_targets:
        image_count = int(targets.to_numpy().sum())
        residual, ignorance, covered = estimate_from_basis(basis, known_count, targets)
        rows.append((image_count, residual / image_count, ignorance, covered))
    return pd.DataFrame(rows, [name for name, _ in named_targets], ["images", "residual", "ignorance", "covered"])
