"""Each example runs as typed, briefly."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("gymnax")
ROOT = Path(__file__).parent.parent


def run_example(name, *arguments, directory):
    """The final returns that the example prints, once it has drawn its curve."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert (directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return [float(value) for value in re.findall(r"seed \d+: mean return (\S+)", done.stdout)]


@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("dqn", ["--iterations", 1500, "--seeds", 2], 50),  # a random policy gets 22
        ("dqn", ["--iterations", 10, "--env", "Breakout-MinAtar"], 0),
        ("ppo", ["--iterations", 6], 50),
        ("ppo", ["--iterations", 2, "--env", "Pendulum-v1"], -2000),
        ("recurrent_dqn", ["--iterations", 600], 0.9),
    ],
)
def test_example_runs_and_learns(name, arguments, least, tmp_path):
    returns = run_example(name, *arguments, directory=tmp_path)
    assert len(returns) == (2 if "--seeds" in arguments else 1)
    assert all(math.isfinite(value) and value >= least for value in returns)
