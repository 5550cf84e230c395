"""The SAC example on Gymnasium, from its command line."""

import importlib
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr


@pytest.mark.slow
def test_the_sac_example_resumes_from_its_last_checkpoint(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    example, save, saved = importlib.import_module("sac_gymnasium"), jxr.save, []

    def save_and_stop_once(path, run):
        save(path, run)
        saved.append(run)
        if len(saved) == 1:
            raise KeyboardInterrupt

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sac", "--resume", "--iterations=260", "--save-every=240", *arguments])
        with jax.numpy_dtype_promotion("standard"):  # optax needs it
            example.main()

    monkeypatch.setattr(jxr, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        run()
    run()
    printed = capsys.readouterr().out
    assert re.findall(r"from iteration (\d+)", printed) == ["0", "240"]
    assert -2000 < float(re.findall(r"mean return (\S+)", printed)[0]) < 0
    assert (tmp_path / "sac_gymnasium.png").read_bytes().startswith(b"\x89PNG")

    # Of 260 calls one only reset. The time limit ended an episode, and the interruption another.
    history = jxr.TransitionBuffer(200_000, num_envs=4).history(saved[-1]["replay"])
    assert np.sum(history.valid, 0).tolist() == [259] * 4
    assert np.flatnonzero(np.asarray(history.data.truncated)[:, 0]).tolist() == [199, 238]
    assert saved[-1]["agent"].optimizer[0].count == 4 * 10  # learning starts at 250 steps of each environment
