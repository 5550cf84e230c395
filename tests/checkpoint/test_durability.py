"""A save that returns can be loaded, and the good checkpoint goes only after that is known."""

import concurrent.futures
import errno
import fcntl
import os
import shutil
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxreplay as jxr
from jaxreplay.base import paths
from jaxreplay.checkpoint import directory, locks, orbax_io
from tests.checkpoint.test_checkpoint import ROOT, python

NAMES = ["lr=[3,4]", "a*b?**", "50%20#1?x=y&z", "ü 漢\n\t'\"\\", "a|b:c{d}", "..x.__lock", "\udcff"]
NAMES += ["gs:", "x.orbax-checkpoint-tmp", "漢 a:b=c,d+e@(f)~.."]


@pytest.mark.parametrize("name", [*NAMES, "n" * 255], ids=range(len(NAMES) + 1))
def test_any_name_works(name, tmp_path):
    path = tmp_path / name / name
    for start in (1, 4):
        jxr.save(path, [np.arange(start, start + 3), jnp.arange(start, start + 3)])
    assert [x.tolist() for x in jxr.load(path, [np.zeros(3, int), jnp.zeros(3, int)])] == [[4, 5, 6]] * 2
    assert jxr.save_object(path.parent, name[:250], 1).is_file()


def test_a_released_checkpoint_loads_under_any_name_and_is_not_written_to(tmp_path):
    path = shutil.copytree(ROOT / "tests/data/format-2-additions", tmp_path / "".join(NAMES[:7]))
    queue, scale = jxr.Queue(4), jxr.PercentileScale(0, 100, rate=0.5)
    assert queue.size(jxr.load(path, (queue.init(0), scale.init()))[0]) == 3
    assert not (path / locks.LOCK).exists()


@pytest.mark.parametrize("url", ["nosuch://bucket/x", Path("nosuch://bucket/x"), "cache::no_such://b"], ids=str)
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replay = jxr.Stateful(jxr.ItemBuffer(2))
    replay.add(1)
    for call in (replay.save, replay.load, lambda url: jxr.load(url, 0), lambda url: jxr.save_object(url, "x", 1)):
        with pytest.raises(ValueError, match=r"got the URL .*Mount the bucket"):
            call(url)
    assert not list(tmp_path.iterdir())


def test_arrays_that_do_not_read_back_replace_nothing(tmp_path, monkeypatch):
    def save_and_lose(self, folder, *arguments):
        save(self, folder, *arguments)
        (folder / "manifest.ocdbt").unlink()

    jxr.save(tmp_path, np.ones(2))
    save = ocp.Checkpointer.save
    monkeypatch.setattr(ocp.Checkpointer, "save", save_and_lose)
    with pytest.raises(OSError, match="does not read back"):
        jxr.save(tmp_path, np.zeros(2))
    assert jxr.load(tmp_path, np.zeros(2)).tolist() == [1, 1]


def test_everything_is_on_disk_before_the_old_arrays_go(tmp_path, monkeypatch):
    def spy(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **options: [events.append(event(*given)), function(*given)][1])

    events, root = [], tmp_path / "new" / "run"
    spy(os, "fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    jxr.save(root, jnp.ones(2))
    assert {tmp_path.stat().st_ino, root.parent.stat().st_ino} <= set(events)

    events.clear()
    spy(Path, "replace", lambda _, target: Path(target).name)
    spy(shutil, "rmtree", lambda path: Path(path).name)
    jxr.save(root, jnp.zeros(2))
    replaced, removed = events.index("jaxreplay.json"), events.index("jaxreplay-arrays-1")
    assert {path.stat().st_ino for path in [root, *root.rglob("*")] if path.name != locks.LOCK} <= {*events[:replaced]}
    assert root.stat().st_ino in events[replaced:removed]


def test_a_failure_after_the_manifest_is_replaced_keeps_its_arrays(tmp_path, monkeypatch):
    def flush(path):
        if directory.read_manifest(tmp_path)["arrays"].endswith("2"):
            raise OSError("Input/output error")

    jxr.save(tmp_path, np.ones(2))
    monkeypatch.setattr(directory, "flush", flush)
    with pytest.raises(OSError, match="Input/output"):
        jxr.save(tmp_path, np.zeros(2))
    assert jxr.load(tmp_path, np.ones(2)).tolist() == [0, 0]


def test_writers_and_readers_take_turns(tmp_path):
    def work(worker):
        for _ in range(6):
            if worker % 2:
                jxr.save(tmp_path, (np.full(2, worker), worker))
            array, number = jxr.load(tmp_path, (np.zeros(2, int), 0))
            assert array.tolist() == [number] * 2

    jxr.save(tmp_path, (np.full(2, 0), 0))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


TRY_LOCK = "import fcntl, sys; fcntl.flock(open(sys.argv[1]), getattr(fcntl, sys.argv[2]) | fcntl.LOCK_NB)"


def test_other_processes_wait_for_a_writer_and_writers_for_a_reader(tmp_path, monkeypatch):
    def probe(*_):
        free.append([python(TRY_LOCK, tmp_path / locks.LOCK, kind).returncode == 0 for kind in ("LOCK_SH", "LOCK_EX")])
        return {}

    free = []
    monkeypatch.setattr(orbax_io, "write", probe)
    monkeypatch.setattr(orbax_io, "read", probe)
    jxr.save(tmp_path, 1)
    jxr.load(tmp_path, 0)
    probe()
    assert free == [[False, False], [True, False], [True, True]]


def test_a_reader_waits_for_the_writer_and_gets_its_checkpoint(tmp_path, monkeypatch):
    def write(*_):
        reader.start()
        reader.join(0.2)

    jxr.save(tmp_path, 1)
    loaded = []
    reader = threading.Thread(target=lambda: loaded.append(jxr.load(tmp_path, 0)))
    monkeypatch.setattr(orbax_io, "write", write)
    jxr.save(tmp_path, 2)
    reader.join()
    assert loaded == [2]


def test_threads_take_turns_where_there_is_no_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_HAS_FLOCK", False)  # as on Windows
    test_a_reader_waits_for_the_writer_and_gets_its_checkpoint(tmp_path, monkeypatch)
    assert not (tmp_path / locks.LOCK).exists()


@pytest.mark.parametrize(("full_sync_error", "expected"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"])])
def test_macos_is_asked_to_empty_the_cache_of_the_drive(full_sync_error, expected, tmp_path, monkeypatch):
    def control(_, command):
        calls.append({51: "full"}[command])
        if full_sync_error:
            raise OSError(full_sync_error, "not on this mount")

    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", lambda _: calls.append("plain"))
        paths.flush(tmp_path)
    assert calls == expected


def test_a_name_that_needs_a_link_is_explained_where_links_are_forbidden(tmp_path, monkeypatch):
    def forbid(*_, **__):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", forbid)
    with pytest.raises(OSError, match=r"lr=\[3,4\] has characters .* Choose a path of letters"):
        jxr.save(tmp_path / "lr=[3,4]", np.ones(2))
