"""Each example runs as typed, briefly."""

import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("gymnax")
ROOT = Path(__file__).parent.parent


def run_example(name, *arguments, directory):
    """The final returns that the example prints, once it has drawn its curve."""
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return [float(value) for value in re.findall(r"seed \d+: mean return (\S+)", done.stdout)]


# Each least return is well above that of the same agent after 1 to 10 iterations, which is beside it.
@pytest.mark.parametrize(
    ("name", "arguments", "least"),
    [
        ("dqn", ["--iterations", 1500, "--seeds", 2], 120),  # 68
        ("dqn", ["--iterations", 2000, "--env", "Breakout-MinAtar"], 3.5),  # 1.1
        ("dqn", ["--iterations", 1500, "--distributional"], 120),  # 9.5
        ("distributed_dqn", ["--iterations", 1500], 120),  # 68
        ("ppo", ["--iterations", 6], 250),  # 135
        ("ppo", ["--iterations", 60, "--env", "Pendulum-v1"], -700),  # -1231
        ("her", ["--iterations", 10000], 0.9),  # 0, as with --no-hindsight
        ("recurrent_dqn", ["--iterations", 600], 0.9),  # chance is 0
        ("alphazero", ["--iterations", 500], 0.8),  # 0.61
    ],
)
def test_example_runs_and_learns(name, arguments, least, tmp_path):
    returns = run_example(name, *arguments, directory=tmp_path)
    assert len(returns) == (2 if "--seeds" in arguments else 1)
    assert all(math.isfinite(value) and value >= least for value in returns)


def test_offline_to_online_records_a_dataset_and_learns(tmp_path, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    [value] = run_example("offline_to_online", "--iterations", 600, directory=tmp_path)
    assert value >= -1100  # untrained, -1400
    assert (tmp_path / "jaxreplay/pendulum/mediocre-v0/data").is_dir()


@pytest.mark.parametrize(("flags", "frames_a_step"), [([], 1), (["--disk"], 1.25)])
def test_atari_saves_at_sigterm_and_goes_on(flags, frames_a_step, tmp_path):
    (tmp_path / "atari.checkpoint/jaxreplay-arrays-1").mkdir(parents=True)  # as a killed first save leaves it
    command = [sys.executable, ROOT / "examples/atari.py", "--capacity", "2000", "--warm-up", "200", *flags]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as first:
        # In text mode, each refresh of the progress bar reads as a line.
        assert any(re.search(r" [1-9]\d*/2500000", line) for line in first.stderr)
        first.send_signal(signal.SIGTERM)
        output, errors = first.communicate(timeout=300)
    assert first.returncode == 0, errors
    updates, steps = map(int, re.search(r"saved update (\d+), with (\d+) steps", output).groups())
    second = subprocess.run([*command, "--updates", str(updates + 20)], capture_output=True, timeout=300, **options)
    assert second.returncode == 0, second.stderr
    resumed = int(re.search(rf"going on from update {updates}, with (\d+) steps", second.stdout)[1])
    assert 200 <= steps <= resumed <= steps + 8  # the end of each open game completes its last two transitions
    assert f"saved update {updates + 20}," in second.stdout
    assert 1 < int(re.search(r"(\d+) bytes a step", second.stdout)[1]) / (7056 * frames_a_step) < 1.03
