"""A dataset goes to disk an episode at a time."""

import sys

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.datasets import Demonstrations, capacity_for, load_lerobot, load_robomimic

h5py = pytest.importorskip("h5py")


@pytest.mark.parametrize(
    ("name", "load"),
    [("robomimic.hdf5", load_robomimic), pytest.param("v3-video", load_lerobot, marks=pytest.mark.slow)],
)
def test_every_step_reaches_the_disk(name, load, written, tmp_path):
    demos = Demonstrations(written / name)
    buffer = jxr.TransitionBuffer(demos.capacity, compact=True)
    with jxr.OnDisk(buffer, tmp_path) as replay:
        for episode in demos:
            replay.extend(episode)
        held = jax.device_get(replay.history())
    steps = load(written / name)
    assert len(demos) == (steps.terminated | steps.truncated).sum()
    for ours, expected in zip(jax.tree.leaves(held[held.valid].data), jax.tree.leaves(steps), strict=True):
        np.testing.assert_array_equal(ours, expected.astype(ours.dtype), strict=True)


def test_the_capacity_has_room_for_each_successor_that_is_not_the_next_obs(copy_of):
    assert Demonstrations(copy_of("robomimic-no-next.hdf5")).capacity == 47 + 11
    with h5py.File(path := copy_of("robomimic.hdf5"), "a") as file:
        file["data/demo_2/next_obs/position"][1:4] = -1
    assert Demonstrations(path).capacity == capacity_for(load_robomimic(path), compact=True) == 47 + 11 + 3


def test_memory_holds_an_episode_and_the_one_before(tmp_path, peak_bytes):
    frames = np.zeros((64, 128, 128), np.uint8)
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for number in range(12):
            file[f"data/demo_{number}/obs/image"], file[f"data/demo_{number}/actions"] = frames, np.zeros(64)
    steps, peak = peak_bytes(lambda: sum(len(episode.action) for episode in Demonstrations(path)))
    assert steps == 12 * 64
    assert peak < 2.3 * frames.nbytes
    assert peak_bytes(lambda: load_robomimic(path))[1] < (2 * 12 + 2.3) * frames.nbytes


def test_a_write_to_obs_cannot_change_next_obs(written):
    episode = next(iter(Demonstrations(path := written / "robomimic-no-next.hdf5")))
    with pytest.raises(ValueError, match="read-only"):
        episode.obs["position"] *= 2
    steps = load_robomimic(path)
    steps.obs["position"][:] = 0
    assert steps.next_obs["position"].any()


def test_progress_shows_on_request(written, capsys, monkeypatch):
    pytest.importorskip("tqdm")
    path = written / "robomimic.hdf5"
    assert (len(list(Demonstrations(path))), capsys.readouterr().err) == (11, "")
    assert len(list(Demonstrations(path, split="valid", progress=True))) == 3
    assert "3/3" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="progress extra"):
        Demonstrations(path, progress=True)


def test_a_lerobot_dataset_has_no_split_and_names_its_extra(written, monkeypatch):
    with pytest.raises(ValueError, match="only robomimic's files have splits"):
        Demonstrations(written / "v3-video", split="train")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="lerobot extra"):
        Demonstrations(written / "v3-video")
