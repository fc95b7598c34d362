"""The repository's root directory, and the external programs that some tests require."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def skip_if_missing(dependency):
    """Skip the test because `dependency` is not installed. Fail it in CI, where .ci/run installs every dependency."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{dependency} is not installed")


def require_program(name):
    """Return the path of the executable `name`, or skip the test."""
    return shutil.which(name) or skip_if_missing(name)
