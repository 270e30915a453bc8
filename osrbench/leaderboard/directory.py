"""The layout of a leaderboards directory: `PROTOCOL.csv`, `submissions/PROTOCOL/NAME/` and `test-sets/HASH.parquet`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from osrbench.errors import ConfigError
from osrbench.evaluation.ground_truth import GroundTruth
from osrbench.leaderboard.ground_truth_store import read_ground_truth
from osrbench.leaderboard.submission import Submission, slugify_name
from osrbench.utils.filesystem import PathLike, remove_temp_files
from osrbench.utils.hashing import hash_parts

DEFAULT_DIRECTORY = Path("leaderboards")


@dataclass(frozen=True)
class LeaderboardDirectory:
    """Locates and reads the files of one leaderboards directory."""

    path: Path

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Return the directory at `path`, which must exist."""
        if not Path(path).is_dir():
            raise ConfigError(f"There is no directory {path}; name the right one with `leaderboards`.")
        return cls(Path(path))

    @property
    def overview_path(self) -> Path:
        """The Markdown file that shows every table."""
        return self.path / "TABLES.md"

    @property
    def site_path(self) -> Path:
        """The site's front page."""
        return self.path / "site" / "index.html"

    @property
    def test_sets_path(self) -> Path:
        """The directory of ground-truth files."""
        return self.path / "test-sets"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait for other writers, and remove what killed ones left. The lock's file is outside the directory."""
        key = hash_parts([os.fsencode(self.path.resolve())])
        with FileLock(Path(tempfile.gettempdir(), f"osrbench-{key}.lock"), mode=0o666):
            remove_temp_files(self.path)
            yield

    def get_table_path(self, protocol: str) -> Path:
        """Return a protocol's CSV table."""
        return self.path / f"{protocol}.csv"

    def get_submission_path(self, protocol: str, name: str) -> Path:
        """Return the directory of the submission called `name`."""
        return self.path / "submissions" / protocol / slugify_name(name)

    def list_submission_paths(self, protocol: str = "*") -> list[Path]:
        """List the submissions' directories, of one protocol or of all."""
        return sorted(path for path in self.path.glob(f"submissions/{protocol}/[!.]*") if path.is_dir())

    def list_submitted_protocols(self) -> list[str]:
        """List the protocols that have a submission."""
        return sorted({path.parent.name for path in self.list_submission_paths()})

    def load_submissions(self, protocol: str) -> dict[Path, Submission]:
        """Read a protocol's submissions, by directory."""
        return {path: Submission.load(path) for path in self.list_submission_paths(protocol)}

    def load_ground_truths(self, submission: Submission) -> dict[str, GroundTruth]:
        """Read the ground truth of each subset that `submission` was measured on."""
        return {subset: read_ground_truth(self.test_sets_path, key) for subset, key in submission.test_sets.items()}

    def load_pinned_ground_truths(self, protocol: str) -> dict[str, GroundTruth]:
        """Read the ground truth that a protocol's existing submissions share. It is empty if there are none."""
        paths = self.list_submission_paths(protocol)
        return self.load_ground_truths(Submission.load(paths[0])) if paths else {}
