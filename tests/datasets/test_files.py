"""Files in the layouts of D4RL and OGBench."""

import errno
import io
import re
import sys
import zipfile

import h5py
import jax
import numpy as np
import pytest

from jaxreplay.datasets import from_arrays, load_d4rl, load_ogbench

# An episode that terminates, one that times out, and one that the file's end cuts short.
D4RL = {
    "observations": np.float32([1, 2, 11, 12, 13, 21, 22])[:, None],
    "next_observations": np.float32([2, 3, 12, 13, 14, 22, 23])[:, None],
    "actions": np.arange(7, dtype=np.float32)[:, None],
    "rewards": np.arange(7, dtype=np.float32),
    "terminals": np.arange(7) == 1,
    "timeouts": np.arange(7) == 4,
    "infos/qpos": np.zeros((7, 3)),
    "metadata/algorithm": np.bytes_("SAC"),
    "metadata/policy/fc0/weight": np.zeros((4, 1)),
}
WHOLE = [(1, 2, ""), (2, 3, "terminated"), (11, 12, ""), (12, 13, ""), (13, 14, "truncated")]
WHOLE += [(21, 22, ""), (22, 23, "truncated")]
OGBENCH = {
    "observations": np.uint8([1, 2, 3, 11, 12, 13]).reshape(6, 1, 1, 1),
    "actions": np.arange(6, dtype=np.int32),
    "terminals": np.array([0, 0, 1, 0, 0, 1], bool),
    "qpos": np.zeros((6, 2)),
}


@pytest.fixture
def hdf5(tmp_path):
    def write(**changes):
        with h5py.File(tmp_path / "data.hdf5", "w") as file:
            file.update({key: value for key, value in (D4RL | changes).items() if value is not None})
        return tmp_path / "data.hdf5"

    return write


@pytest.fixture
def npz(tmp_path):
    def write(**changes):
        arrays = {key: value for key, value in (OGBENCH | changes).items() if value is not None}
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write


def test_d4rl_keeps_its_final_observations(hdf5, rows):
    steps = load_d4rl(hdf5())
    assert rows(steps) == WHOLE
    assert steps.action.ravel().tolist() == steps.reward.tolist() == list(range(7))
    assert (steps.obs.dtype, steps.extras) == (np.float32, None)


def test_d4rl_with_float_flags_and_columns(hdf5, assert_same):
    expected = load_d4rl(hdf5())
    columns = {key: D4RL[key].astype(np.float32)[:, None] for key in ("rewards", "terminals", "timeouts")}
    assert_same(load_d4rl(str(hdf5(**columns))), expected)


def test_big_endian_arrays_give_what_native_ones_do(hdf5, npz, assert_same):
    def swapped(columns):
        return {key: x.astype(x.dtype.newbyteorder(">")) for key, x in columns.items()}

    assert_same(load_d4rl(hdf5(**swapped(D4RL))), load_d4rl(hdf5()))
    assert_same(load_ogbench(npz(**swapped(OGBENCH))), load_ogbench(npz()))
    big = np.arange(2, dtype=">f4")
    assert all(
        leaf.dtype.isnative for leaf in jax.tree.leaves(from_arrays(big, big, big, terminated=big, truncated=None))
    )


@pytest.mark.parametrize(("key", "marked"), [("truncations", [4]), ("episode_terminals", [1, 4])])
@pytest.mark.parametrize("successors", [{}, {"next_observations": None}])
def test_ends_under_another_name(hdf5, assert_same, key, marked, successors):
    renamed = load_d4rl(hdf5(timeouts=None, **{key: np.float32(np.isin(np.arange(7), marked))}, **successors))
    assert_same(renamed, load_d4rl(hdf5(**successors)))


def test_ends_under_another_name_in_an_npz_file(npz, assert_same):
    renamed = load_ogbench(npz(terminals=np.zeros(6), truncations=OGBENCH["terminals"]))
    assert_same(renamed, load_ogbench(npz()))


def test_d4rl_without_next_observations_never_pairs_two_episodes(hdf5, rows):
    steps = load_d4rl(hdf5(next_observations=None))
    assert rows(steps) == [(1, 2, ""), (2, 2, "terminated"), (11, 12, ""), (12, 13, "truncated"), (21, 22, "truncated")]
    assert steps.action.ravel().tolist() == steps.reward.tolist() == [0, 1, 2, 3, 5]


def test_d4rl_without_timeouts_truncates_at_gaps_and_warns(hdf5, rows):
    with pytest.warns(UserWarning, match="data.hdf5 has 1 gap, the first at row 4") as caught:
        assert rows(load_d4rl(hdf5(timeouts=None))) == WHOLE
    assert caught[0].filename == __file__


def test_each_of_a_run_of_terminal_flags_ends_an_episode(hdf5, rows):
    flags = np.float32([0, 1, 1, 1])
    columns = {"observations": np.float32([1, 2, 3, 4]), "actions": flags, "rewards": flags, "terminals": flags}
    steps = load_d4rl(hdf5(**columns, timeouts=np.arange(4) == 3, next_observations=None))
    assert rows(steps) == [(1, 2, ""), (2, 2, "terminated"), (3, 3, "terminated"), (4, 4, "terminated")]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timeouts": None, "next_observations": None}, "got neither.*from_arrays, with truncated set"),
        ({"rewards": None}, "none named rewards among"),
        ({"actions": np.zeros((6, 1))}, r"data.hdf5: actions: expected 7 rows.*\(6, 1\)"),
        ({"next_observations": np.zeros((7, 2))}, r"next_observations: expected shape \(7, 1\)"),
        ({"timeouts": np.arange(7)}, "timeouts: expected only 0 or 1, got 2 at row 2"),
        ({"terminals": np.zeros((7, 2))}, r"terminals: expected flags of shape \[N\]"),
        ({"terminals": 0}, r"terminals: expected flags of shape \[N\], got shape \(\)"),
        ({"rewards": h5py.Empty("f")}, "rewards: expected one numeric array"),
        ({"actions": [b"left"] * 7}, "actions: expected one numeric array, got dtype object"),
        ({"timeouts": h5py.SoftLink("/gone")}, "data.hdf5: timeouts: it is a link to /gone, which is missing"),
        ({"actions": h5py.ExternalLink("gone.hdf5", "a")}, "actions: it is a link to a in gone.hdf5, which is missing"),
        ({"observations": None, "observations/x": np.zeros(7)}, "observations: expected one numeric array"),
    ],
)
def test_a_bad_d4rl_file_is_refused_by_key(hdf5, changes, message):
    with pytest.raises(ValueError, match=message):
        load_d4rl(hdf5(**changes))


def test_h5py_names_its_extra(hdf5, monkeypatch):
    path = hdf5()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"needs h5py.*\[h5py\]"):
        load_d4rl(path)


REGULAR = {
    "observations": OGBENCH["observations"][[0, 1, 3, 4]],
    "next_observations": OGBENCH["observations"][[1, 2, 4, 5]],
    "actions": np.int32([0, 1, 3, 4]),
    "terminals": np.float32([0, 1, 0, 1]),
}
COMPACT = {"terminals": np.float32([0, 1, 1, 0, 1, 1]), "valids": np.float32([1, 1, 0, 1, 1, 0])}


@pytest.mark.parametrize("form", [{}, REGULAR, COMPACT], ids=["published", "regular", "compact"])
def test_ogbench_terminals_only_mark_a_boundary(npz, rows, form):
    steps = load_ogbench(npz(**form))
    assert rows(steps) == [(1, 2, ""), (2, 3, "truncated"), (11, 12, ""), (12, 13, "truncated")]
    assert (steps.action.tolist(), steps.reward.tolist()) == ([0, 1, 3, 4], [0] * 4)
    assert (steps.obs.dtype, steps.next_obs.dtype, steps.extras) == (np.uint8, np.uint8, None)


@pytest.mark.parametrize(("form", "masks"), [(REGULAR, [1, 1, 0, 1]), (COMPACT, [1, 1, 0, 0, 1, 0])])
def test_a_single_task_keeps_its_rewards_and_ends_at_successes(npz, rows, form, masks):
    steps = load_ogbench(npz(**form, masks=np.float32(masks), rewards=-np.float32(masks)))
    assert rows(steps) == [(1, 2, ""), (2, 3, "truncated"), (11, 12, "terminated"), (12, 13, "truncated")]
    assert steps.reward.tolist() == [-1, -1, 0, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, "none named terminals"),
        ({"observations": np.zeros(7)}, "observations: expected 6 rows"),
        ({"rewards": np.zeros(6)}, "terminals may be terminations"),
        ({"timeouts": np.zeros(6)}, "terminals may be terminations"),
        ({"actions": np.array([None] * 6)}, "actions: expected one numeric array, got dtype object"),
    ],
)
def test_a_bad_ogbench_file_is_refused_by_key(npz, changes, message):
    with pytest.raises(ValueError, match=message):
        load_ogbench(npz(**changes))


def test_a_file_of_another_format_is_sent_to_its_loader(hdf5, npz):
    with pytest.raises(ValueError, match=r"expected an HDF5 file.*load_ogbench"):
        load_d4rl(npz())
    with pytest.raises(ValueError, match=r"expected an npz file.*load_d4rl"):
        load_ogbench(hdf5())


@pytest.mark.parametrize("load", [load_d4rl, load_ogbench])
def test_only_a_local_file_is_read(load, tmp_path):
    with pytest.raises(ValueError, match=r"got the URL .*Download the file"):
        load(tmp_path.as_uri())
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"link, a link to .*absent, which is missing"):
        load(tmp_path / "link")


@pytest.mark.parametrize(
    ("huge", "message"),
    [
        ({"observations": (25_000_000, 17)}, "observations: expected 7 rows"),
        ({"terminals": (10**12,)}, "observations: expected 1000000000000 rows"),
        ({"actions": (7, 10**12)}, "actions: it declares shape .* never written"),
        (dict.fromkeys(D4RL, (10**7,)), "observations: it declares shape .* never written, nor were 40,000,000"),
        (dict.fromkeys(D4RL, (10**12,)), "terminals: it declares shape .* never written"),
    ],
)
@pytest.mark.parametrize("chunks", [None, True])
def test_a_small_hdf5_file_is_refused_from_the_shapes_that_it_declares(hdf5, peak_bytes, huge, message, chunks):
    path = hdf5(**dict.fromkeys(huge))
    with h5py.File(path, "a") as file:
        for key, shape in huge.items():
            file.create_dataset(key, shape, "f4", chunks=chunks)
    assert peak_bytes(lambda: assert_refused(load_d4rl, path, message))[1] < 10**6


def assert_refused(load, path, message):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: {message}"):
        load(path)


def test_flags_that_were_never_written_are_false(hdf5, rows):
    path = hdf5(terminals=None, timeouts=np.isin(np.arange(7), [1, 4]))
    with h5py.File(path, "a") as file:
        file.create_dataset("terminals", (7,), bool)
    assert [row[2] for row in rows(load_d4rl(path))].count("truncated") == 3


def test_a_large_array_that_was_written_is_read_however_well_it_compresses(hdf5):
    path = hdf5(actions=None)
    with h5py.File(path, "a") as file:
        file.create_dataset("actions", data=np.zeros((7, 10**7), np.uint8), compression="lzf")
    assert path.stat().st_size < 10**7
    assert load_d4rl(path).action.shape == (7, 10**7)


@pytest.mark.parametrize("name", ["source.h5", "/moved/source.h5", "100%%.h5", "prefixed.h5", "."])
def test_a_virtual_array_needs_its_source(hdf5, monkeypatch, name):
    path, layout = hdf5(rewards=None), h5py.VirtualLayout((7,), "f4")
    layout[:] = h5py.VirtualSource(name, "x", (7,))
    layout[7:] = h5py.VirtualSource("empty.h5", "x", (0,))
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("rewards", layout)
    places = {".": path.name, "100%%.h5": "100%.h5", "prefixed.h5": "prefix/prefixed.h5"}
    source = path.parent / places.get(name, "source.h5")
    source.parent.mkdir(exist_ok=True)
    monkeypatch.setenv("HDF5_VDS_PREFIX", str(path.parent / "prefix"))
    for _ in range(2):  # first without the source's file, then without the array in it
        assert_refused(load_d4rl, path, "rewards: .*is virtual, and needs x in .*, which is missing")
        h5py.File(source, "a").close()
    with h5py.File(source, "a") as file:
        file["x"] = D4RL["rewards"]
    assert load_d4rl(path).reward.tolist() == list(range(7))


def test_an_intact_file_is_not_called_damaged(hdf5, monkeypatch):
    def locked(*_):
        raise BlockingIOError(errno.EAGAIN, "unable to lock file")

    path = hdf5(rewards=None)
    with h5py.File(path, "a") as file:
        array = file.create_dataset("rewards", (7,), "f4", chunks=(7,), compression=32015, allow_unknown_filter=True)
        array.id.write_direct_chunk((0,), b"x")
    assert_refused(load_d4rl, path, "rewards: it cannot be read.*compression plugin")
    monkeypatch.setattr(h5py, "File", locked)
    with pytest.raises(BlockingIOError, match=r"data\.hdf5: unable to lock file.*open for writing"):
        load_d4rl(path)


def test_a_small_npz_file_is_refused_from_the_shapes_that_it_declares(npz, peak_bytes):
    path = npz(observations=np.zeros(5_000_000, np.uint8))
    assert peak_bytes(lambda: assert_refused(load_ogbench, path, "observations: expected 6 rows"))[1] < 10**6
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (6, 10**12)})
    with zipfile.ZipFile(npz(actions=None), "a") as archive:
        archive.writestr("actions.npy", header.getvalue())
    assert_refused(load_ogbench, path, "actions: .*its header declares 24,000,000,000,000 bytes.* it holds 0")


def test_a_file_that_is_cut_short_is_refused_with_its_path(hdf5, npz):
    for load, path, cause in [(load_d4rl, hdf5(), "truncated file"), (load_ogbench, npz(), "cut short")]:
        path.write_bytes(path.read_bytes()[:-100])
        assert_refused(load, path, f".*{cause}")


def test_no_flipped_bit_in_an_npz_file_changes_the_steps(npz, assert_same):
    path = npz(**REGULAR, qpos=None, masks=np.float32([1, 1, 0, 1]))
    whole, expected, errors = path.read_bytes(), load_ogbench(path), []
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            steps = load_ogbench(path)
        except ValueError as error:
            errors.append(str(error))
        else:
            assert_same(steps, expected)
    assert all(error.startswith(f"{path}: ") for error in errors)
    assert any("Bad CRC" in error for error in errors)
