"""The repository's paths, and requirements on the machine."""

import os
from pathlib import Path

import pytest

TESTS_DIRECTORY = Path(__file__).parents[1]
REPOSITORY = TESTS_DIRECTORY.parent


def skip_outside_ci(reason):
    """Skip a test whose requirement is missing. In CI, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
