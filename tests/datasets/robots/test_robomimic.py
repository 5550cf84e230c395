"""`load_robomimic` gives the rows that robomimic gives, and reads its relatives' files."""

import os

import jax
import numpy as np
import pytest

from jaxreplay.datasets import load_robomimic

h5py = pytest.importorskip("h5py")


@pytest.mark.parametrize("split", [None, "valid"])
@pytest.mark.parametrize("name", ["robomimic", "robomimic-no-next"])
def test_each_row_is_what_robomimic_gives(name, split, written, theirs):
    steps, rows = load_robomimic(written / f"{name}.hdf5", split=split), theirs(f"{name}-{split or 'all'}")
    is_last = np.diff(rows["demo"], append=-1) != 0
    assert sorted(steps.obs) == ["front_image", "position"]
    for key, ours in steps.obs.items():
        np.testing.assert_array_equal(ours, rows[f"obs/{key}"], strict=True)
        successors = rows.get(f"next_obs/{key}", ours[np.arange(len(ours)) + ~is_last])
        np.testing.assert_array_equal(steps.next_obs[key], successors, strict=True)
    np.testing.assert_array_equal(steps.action, rows["actions"], strict=True)
    np.testing.assert_array_equal(steps.reward, rows["rewards"], strict=True)
    assert (rows["dones"][~is_last] == 1).any()
    assert set(rows["dones"][is_last]) == {0, 1}
    np.testing.assert_array_equal(steps.terminated, is_last & (rows["dones"] == 1), strict=True)
    np.testing.assert_array_equal(steps.truncated, is_last & (rows["dones"] == 0), strict=True)


@pytest.mark.parametrize(("split", "episodes", "demos"), [(None, [10, 2, 3], [10, 2, 3]), ("valid", [2, 0], [10, 2])])
def test_episodes_count_through_the_split(split, episodes, demos, written, theirs):
    steps = load_robomimic(written / "robomimic.hdf5", keys=["position"], split=split, episodes=episodes)
    rows = theirs("robomimic-all")
    expected = np.concatenate([rows["obs/position"][rows["demo"] == demo] for demo in demos])
    np.testing.assert_equal(steps.obs, {"position": expected})


def test_liberos_layout(tmp_path):
    """As its create_dataset.py writes it: no `next_obs`, and a uint8 reward and done on the last row."""
    with h5py.File(path := tmp_path / "libero.hdf5", "w") as file:
        for number, length in enumerate([3, 2]):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/agentview_rgb"] = np.uint8(10 * number + np.arange(length)).repeat(12).reshape(-1, 2, 2, 3)
            demo["actions"], demo["states"] = np.ones((length, 7)), np.ones((length, 9))
            demo["rewards"] = demo["dones"] = np.uint8(np.arange(length) == length - 1)
    steps = load_robomimic(path)
    assert steps.obs["agentview_rgb"][:, 0, 0, 0].tolist() == [0, 1, 2, 10, 11]
    assert steps.next_obs["agentview_rgb"][:, 0, 0, 0].tolist() == [1, 2, 2, 11, 11]
    assert steps.reward.tolist() == steps.terminated.tolist() == [0, 0, 1, 0, 1]
    assert not steps.truncated.any()


def test_isaac_labs_layout(tmp_path, assert_same):
    """It has no rewards or dones, may nest its observations, and may hold an episode without a step."""
    with h5py.File(path := tmp_path / "isaac.hdf5", "w") as file:
        file.create_group("data/demo_0").attrs["num_samples"] = 0
        for number, dtype in [(1, "f4"), (2, ">f8")]:
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=2, success=True)
            demo["obs/arm/joints"], demo["obs/words"] = np.array([number, 0.1], dtype), ["lift", "it"]
            demo["actions"], demo["initial_state/articulation/robot"] = np.ones((2, 7), "f4"), np.ones((1, 9))
    steps = load_robomimic(path)
    assert_same(steps.obs, {"arm": {"joints": np.array([1, np.float32(0.1), 2, 0.1])}})
    assert_same((steps.reward, steps.terminated), (np.zeros(4, "f4"), np.zeros(4, bool)))
    assert steps.truncated.tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data/demo_2/actions", None, "data/demo_2/actions is missing"),
        ("data/demo_2/actions", 1.0, "data/demo_2/actions: expected a row for each step"),
        ("data/demo_2/obs/position", None, "data/demo_2/obs/position is missing"),
        ("data/demo_2/obs/position", np.ones((8, 2)), "demo_2/obs/position: expected 7 rows"),
        ("data/demo_2/obs/position", np.ones((7, 3)), r"demo_2: .*next_obs\['position'\]: expected shape \(7, 3\)"),
        ("data/demo_2/obs/position", h5py.ExternalLink("gone.hdf5", "/x"), "link to /x in gone.hdf5, which is missing"),
        ("data/demo_2/actions", np.ones((7, 3)), r"action have the shape \(2,\) in episode 0, and \(3,\) in episode 2"),
        ("data/demo_2/dones", np.full(7, 2), "data/demo_2: done: expected only 0 or 1"),
        ("data/demo_0/obs", None, "expected a group of observations.*dataset_states_to_obs"),
        ("data", None, "expected the groups data/demo_0.*load_d4rl"),
    ],
)
def test_a_bad_array_is_named(key, value, message, copy_of):
    with h5py.File(path := copy_of("robomimic.hdf5"), "a") as file:
        del file[key]
        if value is not None:
            file[key] = value
    with pytest.raises(ValueError, match=f"robomimic.hdf5: .*{message}"):
        load_robomimic(path)


def test_rows_that_were_declared_and_never_written_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "empty.hdf5", "w") as file:
        for number in range(3):
            file.create_dataset(f"data/demo_{number}/actions", (10**6, 7), "f4", chunks=True)
    with pytest.raises(ValueError, match=r"demo_2/actions: .*never written, nor were 56,000,000"):
        load_robomimic(path)


def test_a_bad_split_or_file_is_named(copy_of):
    with pytest.raises(ValueError, match=r"has the splits \['valid'\], and 'train' is none of them"):
        load_robomimic(path := copy_of("robomimic.hdf5"), split="train")
    with h5py.File(path, "a") as file:
        del file["data/demo_5"]
    with pytest.raises(ValueError, match=r"robomimic\.hdf5: data/demo_5"):
        load_robomimic(path, split="valid")
    assert len(jax.tree.leaves(load_robomimic(path))[0]) == 46
    os.truncate(path, 5000)
    with pytest.raises(ValueError, match=r"robomimic\.hdf5: it cannot be read"):
        load_robomimic(path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"robomimic\.hdf5, which is missing"):
        load_robomimic(path)
