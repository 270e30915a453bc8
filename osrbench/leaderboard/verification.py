"""Verifying a leaderboards directory from its own files and the packaged hashes, without images or a network."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from tqdm import tqdm

from osrbench.errors import DataFormatError
from osrbench.evaluation import Result
from osrbench.evaluation.results import group_values_by_key
from osrbench.leaderboard.directory import DEFAULT_DIRECTORY, LeaderboardDirectory
from osrbench.leaderboard.ground_truth_store import matches_protocol, read_ground_truth
from osrbench.leaderboard.submission import Submission, compute_table_results, matches_digest, slugify_name
from osrbench.leaderboard.table import format_table_csv, get_metric_column, is_metric_column, read_table_rows
from osrbench.leaderboard.views import format_overview
from osrbench.report.tables import format_mean_and_std
from osrbench.splits import Protocol, get_protocol
from osrbench.utils.filesystem import PathLike
from osrbench.utils.progress import get_progress_options

RESULT_TOLERANCE = 1e-9  # Another machine may sum in another order.


def verify(leaderboards: PathLike = DEFAULT_DIRECTORY) -> int:
    """Recompute every submission and table.

    Args:
        leaderboards: The leaderboards directory.

    Returns:
        The number of submissions.

    Raises:
        InputError: If a submission was edited or does not follow its protocol, or a table is out of date.
    """
    directory = LeaderboardDirectory.open(leaderboards)
    load_ground_truth = cache(partial(read_ground_truth, directory.test_sets_path))
    protocol_names = sorted(
        {*directory.list_submitted_protocols(), *(path.stem for path in directory.path.glob("*.csv"))}
    )
    submission_count = 0
    has_earlier_tables = False
    for protocol_name in tqdm(protocol_names, **get_progress_options("verifying", "table", leave=False)):
        protocol = get_protocol(protocol_name)
        submissions = directory.load_submissions(protocol_name)
        verified_keys: dict[str, str] = {}  # All submissions share one ground truth for each subset.
        for path, submission in submissions.items():
            _check_manifest(path, submission, protocol)
            for subset, key in submission.test_sets.items():
                if subset not in verified_keys and matches_protocol(load_ground_truth(key), protocol, subset):
                    verified_keys[subset] = key
                if verified_keys.get(subset) != key:
                    raise DataFormatError(
                        f"{path} is not measured on the test set of {protocol_name}; submit it again."
                    )
            ground_truths = {subset: load_ground_truth(key) for subset, key in submission.test_sets.items()}
            recomputed = compute_table_results(submission.load_predictions(path, ground_truths))
            if not _are_results_close(submission.results, recomputed):
                raise DataFormatError(f"The results in {path} do not follow from its scores; submit it again.")
        table_path = directory.get_table_path(protocol_name)
        expected_table = format_table_csv(protocol, submissions.values())
        if _is_current_format(table_path):
            _check_generated_file(table_path, expected_table)
        else:
            has_earlier_tables = True
            _check_earlier_table(table_path, submissions.values())
        submission_count += len(submissions)
    if directory.overview_path.exists() and not has_earlier_tables:
        _check_generated_file(directory.overview_path, format_overview(directory))
    return submission_count


def _check_manifest(path: Path, submission: Submission, protocol: Protocol) -> None:
    if not matches_digest(path):
        raise DataFormatError(f"{path} was edited after it was submitted; restore it, or remove it and submit again.")
    if (submission.protocol, submission.protocol_version) != (protocol.name, protocol.version):
        raise DataFormatError(f"{path} is not for version {protocol.version} of {protocol.name}; remove it.")
    if slugify_name(submission.name) != unicodedata.normalize("NFKC", path.name):
        raise DataFormatError(f"{path} holds a submission named {submission.name!r}; move it back.")
    for seed in submission.seeds:
        has_wrong_hash = protocol.pins_samples and submission.split_hashes[str(seed)] != protocol.get_pinned_hash(seed)
        if seed not in protocol.seeds or has_wrong_hash:
            raise DataFormatError(f"Seed {seed} of {path} did not use the split of {protocol.name}; submit it again.")


def _is_current_format(table_path: Path) -> bool:
    return (
        not table_path.is_file()
        or "primary_rule" in table_path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    )


def _check_earlier_table(path: Path, submissions: Iterable[Submission]) -> None:
    """Check the metrics in a table of an earlier format version, whose other columns followed other rules."""
    expected_cells: dict[tuple[str, str, str], str] = {}
    for submission in submissions:
        for (rule, subset, metric), values in group_values_by_key(submission.results).items():
            column = get_metric_column(metric, subset)
            mean, std = format_mean_and_std(values)
            expected_cells |= {(submission.name, rule, column): mean, (submission.name, rule, f"{column}_sd"): std}
    rows = read_table_rows(path)
    has_same_rows = {(row["name"], row["rule"]) for row in rows} == {key[:2] for key in expected_cells}
    cells = {(row["name"], row["rule"], column): cell for row in rows for column, cell in row.items() if cell}
    if not has_same_rows or any(
        is_metric_column(key[2]) and expected_cells.get(key) != cell for key, cell in cells.items()
    ):
        raise _make_stale_file_error(path)


def _make_stale_file_error(path: Path) -> DataFormatError:
    return DataFormatError(f"{path} does not follow from its submissions; run osrbench leaderboard build.")


def _check_generated_file(path: Path, expected: str) -> None:
    if not path.is_file() or path.read_text(encoding="utf-8", errors="replace") != expected:
        raise _make_stale_file_error(path)


def _are_results_close(stored: Sequence[Result], recomputed: Sequence[Result]) -> bool:
    return len(stored) == len(recomputed) and all(
        first._replace(value=0) == second._replace(value=0)
        and math.isclose(first.value, second.value, abs_tol=RESULT_TOLERANCE)
        for first, second in zip(stored, recomputed, strict=True)
    )
