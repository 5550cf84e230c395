"""examples/imitation.py runs as typed, briefly."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.manual import ROOT

pytestmark = pytest.mark.slow


def run_example(*arguments, directory):
    """The last line that it prints."""
    command = [sys.executable, ROOT / "examples/imitation.py", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert not list(directory.glob("imitation-*"))
    return done.stdout.splitlines()[-1]


def test_the_clone_comes_near_the_controller(tmp_path):
    line = run_example("--episodes", 150, "--iterations", 400, directory=tmp_path)
    clone, controller = map(float, re.fullmatch(r"mean return: clone (\S+), controller (\S+)", line).groups())
    assert clone > 0.6 * controller > 15  # after one iteration the clone earns under 1


def test_it_takes_a_lerobot_dataset(tmp_path):
    pytest.importorskip("av")
    shutil.unpack_archive(ROOT / "tests/data/robots.zip", tmp_path)
    line = run_example("--dataset", "v3-h264", "--iterations", 2, directory=tmp_path)
    assert re.fullmatch(r"held-out action error: clone \d+\.\d+, mean action \d+\.\d+", line)
