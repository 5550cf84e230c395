"""An `OnDisk` opens as it was at a completed save, whatever has happened, or says what is wrong."""

import copy
import errno
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.disk import files, folder
from tests.disk import film

ROOT = Path(__file__).parents[2]
FRAMES = "observations-0.bin"


@pytest.fixture
def saved(tmp_path):
    """A copy of a folder that format 1 pins. It has taken `film.steps(0, 100)`, so its rings have turned."""
    return shutil.copytree(ROOT / "tests/data/disk-1", tmp_path / "replay")


def run_python(*arguments, before=()):
    done = subprocess.run([*before, sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_format_1_opens_with_its_priorities_and_key_and_goes_on(saved):
    with jxr.OnDisk(film.buffer(), saved) as replay:
        assert film.check_all(replay) == 100
        items = replay.get_all()
        assert np.array_equal(np.asarray(items.priorities)[np.asarray(items.valid)], film.check(items) + 1)
        assert jax.random.key_data(replay.key).tolist() == [0, 7]
        replay.extend(film.steps(100, 103))
        assert film.check_all(replay) == 103
    assert (saved / FRAMES).stat().st_size < 1.35 * 96 * 12


def test_a_folder_is_open_once_at_a_time(saved):
    replay = jxr.OnDisk(film.buffer(), saved)
    with pytest.raises(BlockingIOError, match="open already"):
        jxr.OnDisk(film.buffer(), saved)
    for duplicate in copy.copy, copy.deepcopy, pickle.dumps:
        with pytest.raises(TypeError, match="one owner"):
            duplicate(replay)
    assert not hasattr(replay, "state")
    del replay, duplicate
    gc.collect()
    with jxr.OnDisk(film.buffer(), saved) as replay:
        assert str(saved) in repr(replay)
    replay.close()
    for call in (
        replay.size,
        replay.save,
        replay.clear,
        lambda: replay.sample(2),
        lambda: replay.extend(film.steps(0, 1)),
    ):
        with pytest.raises(RuntimeError, match="closed"):
            call()


@pytest.mark.slow
def test_another_process_is_refused(saved):
    program = "import sys, pytest, jaxreplay as jxr; from tests.disk import film\n"
    program += "print(pytest.raises(BlockingIOError, jxr.OnDisk, film.buffer(), sys.argv[1]).value)"
    with jxr.OnDisk(film.buffer(), saved):
        assert "open already" in run_python("-c", program, saved)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / FRAMES).unlink(), f"{FRAMES} is missing"),
        (lambda path: os.truncate(path / FRAMES, 100), f"{FRAMES} has 100 bytes"),
        (lambda path: shutil.rmtree(path / "jaxreplay-disk-state"), "has observations but no state"),
        (lambda path: os.truncate(next(path.glob("*/jaxreplay.json")), 100), "jaxreplay.json cannot be read"),
        (lambda path: shutil.rmtree(next(path.glob("*/jaxreplay-arrays-*"))), "arrays-.* is missing"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_as_it_is(saved, damage, message):
    damage(saved)
    before = {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    for _ in range(2):  # so the first has released the lock
        with pytest.raises(ValueError, match=message):
            jxr.OnDisk(film.buffer(), saved)
    assert before == {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}


def test_a_file_that_is_cut_while_open_raises(saved):
    replay = jxr.OnDisk(film.buffer(), saved)
    os.truncate(saved / FRAMES, 0)
    for call in replay.get_all, lambda: replay.extend(film.steps(100, 103)), replay.close:
        with pytest.raises(ValueError, match="has 0 bytes"):
            call()


def test_a_replay_whose_folder_was_replaced_does_not_save_into_the_new_one(saved, tmp_path):
    """As when a job is started afresh while the old one is still running."""
    replay = jxr.OnDisk(film.buffer(), saved)
    replay.extend(film.steps(100, 103))
    shutil.copytree(ROOT / "tests/data/disk-1", saved.rename(tmp_path / "old").with_name(saved.name))
    with pytest.raises(OSError, match="has been replaced"):
        replay.close()
    assert film.check_all(jxr.OnDisk(film.buffer(), saved)) == 100


def test_observations_that_jax_could_not_return_are_refused(tmp_path):
    obs = np.ones(3, np.dtype(np.int32).newbyteorder())
    with jxr.OnDisk(jxr.TransitionBuffer(8), tmp_path) as replay, pytest.raises(TypeError, match="byte order"):
        replay.add(jxr.Transition(obs, 0, 0.0, obs, terminated=False, truncated=None))
    assert os.listdir(tmp_path) == ["jaxreplay-disk.lock"]


def test_what_does_not_fit_the_folder_is_refused(saved, tmp_path, monkeypatch):
    for changes in {"capacity": 98}, {"n_step": 1}, {"sampler": jxr.Prioritized(alpha=0.3)}:
        with pytest.raises(ValueError, match=next(iter(changes)).replace("sampler", "alpha")):
            jxr.OnDisk(film.buffer(**changes), saved)
    with pytest.raises(FileExistsError, match="something other than a replay, such as replay"):
        jxr.OnDisk(film.buffer(), tmp_path)
    assert os.listdir(tmp_path) == ["replay"]
    with pytest.raises(TypeError, match="got ItemBuffer"):
        jxr.OnDisk(jxr.ItemBuffer(4), saved)
    with jxr.OnDisk(film.buffer(gamma=0.5), saved) as replay:
        with pytest.raises(ValueError, match=r"data.obs: expected shape \(3, 2, 12\)"):
            replay.extend(film.steps(100, 103, width=13))
        with pytest.raises(ValueError, match="priorities: expected shape"):
            replay.extend(film.steps(100, 200), priorities=np.ones(3))
        with pytest.raises(ValueError, match="holds steps like"):
            replay.init(jxr.Transition(0, 0, 0, 0, terminated=False, truncated=None))
        assert film.check_all(replay) == 100
    monkeypatch.setattr(folder, "VERSION", 0)
    with pytest.raises(ValueError, match="has format 1"):
        jxr.OnDisk(film.buffer(), saved)


@pytest.mark.slow
def test_a_refused_first_call_leaves_the_folder_free_and_a_killed_one_leaves_it_empty(tmp_path):
    with jxr.OnDisk(film.buffer(), tmp_path) as replay:
        steps = film.steps(0, 3)
        with pytest.raises(ValueError, match="next_obs"):
            replay.extend(steps.replace(next_obs=steps.next_obs[..., :3]))
        keys = jax.random.split(jax.random.key(0), (3, 2))
        with pytest.raises(TypeError, match="key"):
            replay.extend(steps.replace(obs=keys, next_obs=keys))
        assert os.listdir(tmp_path) == ["jaxreplay-disk.lock"]
        replay.extend(film.steps(0, 0))
    (tmp_path / FRAMES).unlink()
    with jxr.OnDisk(film.buffer(), tmp_path) as replay:
        replay.extend(steps)
        assert film.check_all(replay) == 3


@pytest.mark.slow
def test_after_a_power_cut_only_flushed_observations_are_needed(saved, tmp_path, monkeypatch):
    """A save that has just been committed is opened with the observations as they were at the last flush."""
    flushed, cuts, save = tmp_path / "flushed", [], folder.Folder.save

    def save_and_cut(*arguments):
        save(*arguments)
        cuts.append(shutil.copytree(saved, tmp_path / f"cut {len(cuts)}"))
        shutil.copy(flushed, cuts[-1] / FRAMES)

    with monkeypatch.context() as patch:
        patch.setattr(files, "flush", lambda path: shutil.copy(path, flushed))
        patch.setattr(folder.Folder, "save", save_and_cut)
        with jxr.OnDisk(film.buffer(), saved) as replay:
            replay.extend(film.steps(100, 130))
    times = [film.check_all(jxr.OnDisk(film.buffer(), cut)) for cut in cuts]
    assert times == [111, 121, 130]  # each part takes 12 rows at most


@pytest.mark.slow
def test_a_failed_flush_is_never_followed_by_a_save(saved, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, "Input/output error")

    with jxr.OnDisk(film.buffer(), saved) as replay:
        replay.extend(film.steps(100, 103))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            patch.setattr(files, "flush", fail)
            replay.save()
        with pytest.raises(ValueError, match="open it again"):
            replay.save()
    assert film.check_all(jxr.OnDisk(film.buffer(), saved)) == 100


@pytest.mark.slow
def test_an_interrupt_or_a_handlers_save_between_any_two_lines_of_a_write_loses_nothing(saved, monkeypatch):
    saves, source = [], str(Path(folder.__file__).parent)
    monkeypatch.setattr(folder.Folder, "save", lambda *_: saves.append(True))
    replay, now, line, was_interrupted = jxr.OnDisk(film.buffer(), saved), 100, 0, True
    while was_interrupted:
        line, was_interrupted, remaining = line + 1, False, iter(range(line))

        def trace(frame, event, _, remaining=remaining):
            if event == "line" and frame.f_code.co_name == "_append" and next(remaining, None) is None:
                sys.settrace(None)
                replay.save()
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename.startswith(source) else None

        sys.settrace(trace)
        try:
            replay.extend(film.steps(now, now + 3))
        except KeyboardInterrupt:
            was_interrupted = True
        finally:
            sys.settrace(None)
        after = film.check_all(replay)
        assert after in (now, now + 3)
        replay.extend(film.steps(after, now := after + 3))
        assert film.check_all(replay) == now
    assert len(saves) >= line > 10


@pytest.mark.slow
def test_a_full_disk_raises_and_loses_nothing_saved(tmp_path):
    small_disk = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=2m none "{tmp_path}" && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("This system cannot mount a small disk.")
    assert run_python("-m", "tests.disk.full_disk", tmp_path, before=small_disk).split() == ["10", "20", "20"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="It needs fork and SIGKILL.")
def test_every_frame_is_true_after_each_of_50_kills(tmp_path):
    report = json.loads(run_python("-m", "tests.disk.killed_writers", tmp_path, 50))
    assert len(report) == 50
    assert [each for each in report if not each["least"] <= each["resumed"] <= each["most"]] == []
    assert sum(each["was_saving"] for each in report) >= 5
    assert report[-1]["resumed"] > 500  # so the rings have turned
