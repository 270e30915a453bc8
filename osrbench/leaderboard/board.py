"""Adding submissions to the leaderboards, rebuilding their tables, and comparing their rows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from osrbench.errors import ConfigError, make_unknown_name_error
from osrbench.evaluation.comparison import ComparedRun, Comparison, compare_predictions, parse_rule_pair
from osrbench.leaderboard.directory import DEFAULT_DIRECTORY, LeaderboardDirectory
from osrbench.leaderboard.ground_truth_store import write_ground_truth
from osrbench.leaderboard.pending_submission import PendingSubmission, prepare_submission
from osrbench.leaderboard.site import render_site
from osrbench.leaderboard.submission import Submission, slugify_name
from osrbench.leaderboard.table import format_table_csv
from osrbench.leaderboard.views import format_overview, load_all_views
from osrbench.metrics.resampling import DEFAULT_RESAMPLE_COUNT
from osrbench.splits import PROTOCOLS, get_protocol
from osrbench.utils.filesystem import PathLike, write_text


def submit(
    runs: PathLike | Sequence[PathLike],
    name: str,
    *,
    meta: PathLike | None = None,
    leaderboards: PathLike = DEFAULT_DIRECTORY,
) -> Path:
    """Recompute the metrics of runs, store them as a submission and rebuild its table, as `osrbench submit` does.

    Args:
        runs: One run's directory, or several that hold different seeds.
        name: The row's name.
        meta: A TOML file with links, notes and, for a model that was trained elsewhere, how it was trained.
        leaderboards: The leaderboards directory.

    Returns:
        The submission's directory.

    Raises:
        InputError: If the runs do not follow one protocol, or another submission has this name.
    """
    name = name.strip()
    slugify_name(name)  # Raises for an invalid name.
    directory = LeaderboardDirectory(Path(leaderboards))
    run_paths = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    with directory.lock():
        return _store_submission(prepare_submission(run_paths, name, meta, directory), directory)


def build(leaderboards: PathLike = DEFAULT_DIRECTORY) -> list[Path]:
    """Write every table, the Markdown overview and the site from the submissions.

    Args:
        leaderboards: The leaderboards directory.

    Returns:
        The tables' paths, followed by the overview's and the site's.

    Raises:
        InputError: If the directory does not exist, or a submission is corrupt.
    """
    directory = LeaderboardDirectory.open(leaderboards)
    protocols = dict.fromkeys([*PROTOCOLS, *directory.list_submitted_protocols()])
    with directory.lock():
        table_paths = [_write_table(directory, protocol) for protocol in protocols]
        write_text(directory.overview_path, format_overview(directory))
        site_directory = directory.site_path.parent
        pages = render_site(load_all_views(directory), has_manual=(site_directory / "manual").is_dir())
        for file_name, page in pages.items():
            write_text(site_directory / file_name, page)
    return [*table_paths, directory.overview_path, directory.site_path]


def compare(
    protocol: str,
    first: str,
    second: str,
    *,
    rules: str | Sequence[str] = (),
    metrics: Sequence[str] = (),
    leaderboards: PathLike = DEFAULT_DIRECTORY,
) -> Comparison:
    """Test whether two submissions differ, as `osrbench.evaluation.compare` does for runs.

    Args:
        protocol: The protocol's name.
        first: A submission's name.
        second: Another submission's name.
        rules: One rule for both, or one for each. The default is each one's primary rule.
        metrics: The metrics to compare. The default is AUROC by hop, and the accuracies.
        leaderboards: The leaderboards directory.

    Returns:
        The comparison.

    Raises:
        InputError: If a submission, a rule or a metric does not exist.
    """
    runs = load_submitted_run(protocol, first, leaderboards), load_submitted_run(protocol, second, leaderboards)
    return compare_predictions(runs, parse_rule_pair(rules), metrics, DEFAULT_RESAMPLE_COUNT)


def load_submitted_run(protocol: str, name: str, leaderboards: PathLike = DEFAULT_DIRECTORY) -> ComparedRun:
    """Read the predictions of the submission called `name`, for each seed with a result of its own."""
    directory = LeaderboardDirectory.open(leaderboards)
    path = directory.get_submission_path(get_protocol(protocol).name, name)
    if not path.exists():
        names = [submission.name for submission in directory.load_submissions(protocol).values()]
        raise make_unknown_name_error("submission", name, names)
    submission = Submission.load(path)
    predictions = submission.load_predictions(path, directory.load_ground_truths(submission))
    return ComparedRun(
        name, submission.primary_rule, {seed: predictions[seed] for seed in submission.get_distinct_seeds()}
    )


def _store_submission(pending: PendingSubmission, directory: LeaderboardDirectory) -> Path:
    protocol = pending.submission.protocol
    submission_path = directory.get_submission_path(protocol, pending.submission.name)
    is_stored = submission_path.exists()
    if is_stored:
        stored = Submission.load(submission_path)
        if not _is_same_submission(pending, stored, submission_path):
            raise ConfigError(f"{protocol} has a different submission named {stored.name!r}; choose another `name`.")
    for ground_truth in pending.ground_truths.values():
        write_ground_truth(directory.test_sets_path, ground_truth)
    if not is_stored:
        pending.submission.save(submission_path, pending.predictions)
    _write_table(directory, protocol)
    if directory.overview_path.exists():
        write_text(directory.overview_path, format_overview(directory))
    return submission_path


def _write_table(directory: LeaderboardDirectory, protocol: str) -> Path:
    path = directory.get_table_path(protocol)
    write_text(path, format_table_csv(get_protocol(protocol), directory.load_submissions(protocol).values()))
    return path


def _is_same_submission(pending: PendingSubmission, stored: Submission, path: Path) -> bool:
    """Compare everything but the hardware and the software versions."""
    if stored != replace(pending.submission, results=stored.results, versions=stored.versions, device=stored.device):
        return False
    return all(
        subset.predictions.has_same_values(pending.predictions[seed][name].predictions)
        for seed, subsets in stored.load_predictions(path, pending.ground_truths).items()
        for name, subset in subsets.items()
    )
