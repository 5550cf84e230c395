"""`load_lerobot` gives the rows that LeRobot gives, and names what is wrong with a damaged dataset."""

import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxreplay.datasets import Demonstrations, load_lerobot, parquet_rows

av, pa, pq = map(pytest.importorskip, ["av", "pyarrow", "pyarrow.parquet"])

ALL = ["v2-video", "v2-image", "v3-video", "v3-h264", "v3-image", "converted-video", "converted-image"]
TOP, DEPTH, STATE = "observation.images.top", "observation.images.depth", "observation.state"
# Each FFmpeg rounds in its own way when it turns YUV into RGB. A fresh set was read by the one that is installed.
ROUNDING = 0 if "ROBOT_FILES" in os.environ else 3


def edit_info(root, change):
    info = json.loads((file := root / "meta/info.json").read_text())
    change(info)
    file.write_text(json.dumps(info))


def edit_table(file, **columns):
    """Replaces each of these columns by what its function makes of its values."""
    table = pq.read_table(file)
    for name, change in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(change(table[name].to_pylist())))
    pq.write_table(table, file)


def write_video(file, frames, **options):
    with av.open(str(file), "w") as container:
        stream = container.add_stream("libx264", 30, options)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            container.mux(stream.encode(frame))


@pytest.mark.parametrize("name", ALL)
def test_each_row_is_what_lerobot_gives(name, written, theirs):
    steps, rows = load_lerobot(written / name), theirs(name)
    is_last = np.diff(rows["episode_index"], append=-1) != 0
    assert sorted(steps.obs) == sorted(key for key in rows if key.startswith("observation."))
    for key, ours in steps.obs.items():
        assert (ours.shape, ours.dtype) == (rows[key].shape, rows[key].dtype)
        # LeRobot finds a video's depths in float32, and so rounds a few to the other millimetre.
        tolerance = 0 if "image" in name or "images" not in key else 1 if key == DEPTH else ROUNDING
        assert abs(ours.astype(float) - rows[key]).max() <= tolerance, key
        np.testing.assert_array_equal(steps.next_obs[key], ours[np.arange(len(ours)) + ~is_last])
    np.testing.assert_array_equal(steps.action, rows["action"], strict=True)
    np.testing.assert_array_equal(steps.reward, rows.get("next.reward", np.zeros(len(is_last), "f4")), strict=True)
    np.testing.assert_array_equal(steps.terminated, is_last & rows.get("next.done", False), strict=True)
    np.testing.assert_array_equal(steps.truncated, is_last & ~steps.terminated, strict=True)
    assert steps.terminated.sum() == (0 if "image" in name else 2)


@pytest.mark.parametrize("name", ALL)
def test_keys_and_episodes_pick_in_the_order_given(name, written, assert_same):
    keys, order = [TOP, "task_index", "episode_index"], [3, 0, 2, 2, 1]
    whole = load_lerobot(written / name, keys=keys)
    rows = np.concatenate([np.flatnonzero(whole.obs["episode_index"] == number) for number in order])
    expected = jax.tree.map(lambda leaf: leaf[rows], whole)
    assert sorted(expected.obs) == sorted(keys)
    assert_same(load_lerobot(written / name, keys=keys, episodes=np.array(order)), expected)
    parts = Demonstrations(written / name, keys=keys, episodes=iter(order))
    assert_same(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), expected)


@pytest.fixture
def many_in_one(copy_of):
    """60 episodes of 5 steps in one row group, and in one video with B-frames and few key frames."""
    root, index = copy_of("v3-video"), np.arange(300)
    edit_info(root, lambda info: info.update(total_episodes=60))
    rows = {"episode_index": index // 5, "timestamp": np.float32(index % 5 / 30), "action": index}
    pq.write_table(pa.table(rows | {"next.reward": index, "next.done": index < 0}), next(root.glob("data/*/*")))
    listed = {f"{part}/{name}_index": [0] * 60 for part in ("data", f"videos/{TOP}") for name in ("chunk", "file")}
    listed |= {f"videos/{TOP}/from_timestamp": index[::5] / 30, f"videos/{TOP}/to_timestamp": (index[::5] + 5) / 30}
    pq.write_table(
        pa.table(listed | {"episode_index": index[:60], "length": [5] * 60}), next(root.glob("meta/ep*/*/*"))
    )
    bits = np.uint8(255 * (index[:, None] >> np.arange(10) & 1))  # each frame shows its number in stripes
    frames = np.broadcast_to(bits.repeat(8, 1)[:, None, :, None], (300, 16, 80, 3))
    write_video(next(root.glob(f"videos/{TOP}/*/*")), np.ascontiguousarray(frames), g="47", bf="3", sc_threshold="0")
    return root


def test_a_seek_finds_the_very_frame(many_in_one):
    order = np.random.default_rng(0).permutation(60)
    for number, episode in zip(order, Demonstrations(many_in_one, keys=[TOP], episodes=order), strict=True):
        shown = (episode.obs[TOP][:, 8, 4::8, 0] > 128) @ 2 ** np.arange(10)
        assert shown.tolist() == episode.action.tolist() == list(range(5 * number, 5 * number + 5))


@pytest.mark.parametrize("fps", [10, 7])
def test_a_video_with_more_frames_than_rows_gives_the_nearest(fps, many_in_one):
    edit_info(many_in_one, lambda info: info.update(fps=fps))
    edit_table(next(many_in_one.glob("data/*/*")), timestamp=lambda _: np.float32(np.arange(300) % 5 / fps))
    seconds = {f"videos/{TOP}/from_timestamp": np.arange(60.0), f"videos/{TOP}/to_timestamp": np.arange(60) + 5 / fps}
    edit_table(next(many_in_one.glob("meta/ep*/*/*")), **{name: lambda _, x=x: x for name, x in seconds.items()})
    for number, episode in zip([3, 4, 0], Demonstrations(many_in_one, keys=[TOP], episodes=[3, 4, 0]), strict=True):
        shown = (episode.obs[TOP][:, 8, 4::8, 0] > 128) @ 2 ** np.arange(10)
        assert shown.tolist() == [30 * number + round(30 * row / fps) for row in range(5)]


def test_each_frame_and_row_is_decoded_once_however_many_episodes_share_a_file(many_in_one, monkeypatch):
    opened, frames, batches = [], [], []
    real_open, real_batches = av.open, parquet_rows.EpisodeRows._batches_from

    class Counted:
        def __init__(self, *arguments, **options):
            opened.append(real_open(*arguments, **options))

        def __getattr__(self, name):
            return getattr(opened[-1], name)

        def decode(self, stream):
            return (frames.append(frame.pts) or frame for frame in opened[-1].decode(stream))

    monkeypatch.setattr(av, "open", Counted)
    monkeypatch.setattr(
        parquet_rows.EpisodeRows, "_batches_from", lambda *args: (batches.append(b) or b for b in real_batches(*args))
    )
    assert len(load_lerobot(many_in_one, keys=[TOP], episodes=range(59, -1, -1)).action) == 300
    assert (len(opened), len(frames), sum(map(len, batches))) == (1, 300, 300)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("v2-video", "meta/info.json"),
        ("v2-video", "meta/episodes.jsonl"),
        ("v2-video", "data/chunk-000/episode_000002.parquet"),
        ("v2-video", f"videos/chunk-000/{TOP}/episode_000003.mp4"),
        ("v3-video", "meta/episodes/chunk-000/file-000.parquet"),
        ("v3-image", "data/chunk-000/file-000.parquet"),
        ("v3-h264", f"videos/{TOP}/chunk-000/file-001.mp4"),
    ],
)
def test_a_file_that_is_cut_short_or_missing_is_named(name, file, copy_of):
    root = copy_of(name)
    os.truncate(root / file, (root / file).stat().st_size // 2 + 7)
    with pytest.raises(ValueError, match=re.escape(str(root / file))):
        load_lerobot(root)
    (root / file).unlink()
    with pytest.raises(FileNotFoundError, match=re.escape(f"{root / file} is missing")):
        Demonstrations(root)


def test_what_is_not_chosen_need_not_be_there(copy_of):
    root = copy_of("v2-video")
    (root / "data/chunk-000/episode_000002.parquet").unlink()
    (root / f"videos/chunk-000/{TOP}/episode_000000.mp4").unlink()
    assert load_lerobot(root, keys=[STATE], episodes=[0, 1]).obs[STATE].shape == (6, 3)


def test_a_video_with_too_few_frames_is_named(copy_of, theirs):
    root = copy_of("v2-video")
    write_video(file := root / f"videos/chunk-000/{TOP}/episode_000002.mp4", theirs("v2-video")[TOP][:6])
    with pytest.raises(ValueError, match=rf"{re.escape(str(file))}, episode 2: .*too few frames.* row 6 of 7"):
        load_lerobot(root)


def test_a_short_episode_does_not_get_the_next_ones_frames(many_in_one):
    ends = {f"videos/{TOP}/to_timestamp": lambda times: [times[0] - 1 / 30, *times[1:]]}
    edit_table(next(many_in_one.glob("meta/episodes/*/*")), **ends)
    with pytest.raises(ValueError, match=r"file-000.mp4, episode 0: .*too few frames.* row 4 of 5"):
        load_lerobot(many_in_one, keys=[TOP])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"episode_index": lambda rows: [0, *rows[:-1]]}, "has 6 rows of this episode, and the metadata declares 5"),
        ({"action": lambda rows: [None, *rows[1:]]}, "action has missing values"),
        ({"action": lambda rows: [[0.0], [0.0] * 3, *rows[2:]]}, r"action has rows of several lengths, \[1, 2, 3\]"),
        ({"next.done": lambda rows: [0.5] * len(rows)}, "done: expected only 0 or 1"),
    ],
)
def test_bad_rows_are_named(columns, message, copy_of):
    edit_table((root := copy_of("v3-video")) / "data/chunk-000/file-000.parquet", **columns)
    with pytest.raises(ValueError, match=f"file-000.parquet, episode 0: .*{message}"):
        load_lerobot(root, keys=[STATE])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: info.update(codebase_version="v1.6"), "expected a dataset of v2.x or v3, got v1.6"),
        (lambda info: info.update(total_episodes=5), "declares 5 episodes, and .* lists 4"),
        (lambda info: info["features"].pop("action"), "expected a feature named action"),
        (lambda info: info["features"].update({"observation.new": {"dtype": "int8"}}), "no column observation.new"),
    ],
)
def test_bad_metadata_is_named(change, message, copy_of):
    edit_info(root := copy_of("v3-video"), change)
    with pytest.raises(ValueError, match=message):
        load_lerobot(root)


def test_an_action_in_parts_is_a_dict_and_text_is_left_out(copy_of, theirs):
    def rename(info):
        info["features"] |= {new: info["features"].pop(old) for old, new in names.items()}
        info["features"]["observation.words"] = {"dtype": "string"}

    names = {"action": "action.arm", "observation.grip": "action.grip"}
    edit_info(root := copy_of("v3-image"), rename)
    table = pq.read_table(file := root / "data/chunk-000/file-000.parquet")
    pq.write_table(table.rename_columns([names.get(name, name) for name in table.column_names]), file)
    np.testing.assert_equal(load_lerobot(root).action, {new: theirs("v3-image")[old] for old, new in names.items()})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keys": ["top"]}, ValueError, f"{TOP}.*'top' is none of them"),
        ({"keys": []}, ValueError, "at least one must be named"),
        ({"keys": STATE}, TypeError, "got one string"),
        ({"episodes": [4]}, ValueError, "has no episode 4 among its 4"),
        ({"episodes": [-1]}, ValueError, "has no episode -1"),
        ({"episodes": []}, ValueError, "at least one episode"),
        ({"episodes": 2}, TypeError, "expected a list of indices"),
        ({"episodes": [True, False]}, TypeError, "got a mask"),
    ],
)
def test_a_bad_choice_is_refused(options, error, message, written):
    with pytest.raises(error, match=message):
        load_lerobot(written / "v3-video", **options)


@pytest.mark.slow
def test_reading_imports_none_of_the_makers(written):
    program = """
import os, sys
from jaxreplay import datasets
assert not {"av", "pyarrow", "PIL", "h5py", "tensorstore"} & set(sys.modules)
os.chdir(sys.argv[1])
datasets.load_lerobot("v3-video"), datasets.load_robomimic("robomimic.hdf5"), datasets.load_vault("vault/run")
assert not {"lerobot", "torch", "datasets", "robomimic", "flashbax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, written], check=True)
