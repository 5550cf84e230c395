"""Datasets that the real libraries wrote, each with an npz file of what its maker's own loader gave.

tests/packages/write_robot_files.py writes them. `make test-robots` names a fresh set in ROBOT_FILES.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    if "ROBOT_FILES" in os.environ:
        return Path(os.environ["ROBOT_FILES"]).resolve()
    shutil.unpack_archive(Path(__file__).parents[2] / "data/robots.zip", folder := tmp_path_factory.mktemp("robots"))
    return folder


@pytest.fixture
def theirs(written):
    """What the maker's loader gave, as an array for each name."""

    def load(name):
        with np.load(written / f"{name}.npz") as file:
            return dict(file)

    return load


@pytest.fixture
def copy_of(written, tmp_path):
    """A dataset that the test may damage."""
    return lambda name: (shutil.copytree if (written / name).is_dir() else shutil.copy)(written / name, tmp_path / name)
