"""A save may fail or die at any point, and on any kind of mount. A checkpoint still loads, and the next save works."""

import builtins
import contextlib
import errno
import fcntl
import io
import itertools
import os
import resource
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from orbax.checkpoint._src.serialization import tensorstore_utils

import jaxreplay as jxr
from jaxreplay.checkpoint import orbax_io
from tests.checkpoint.test_checkpoint import python

OLD, NEW, NEXT = [0, 1, 2], [10, 11, 12], [20, 21, 22]
# TensorStore's own writes happen in C++, between two of these. The test of a full disk makes one of them fail.
FILE_OPERATIONS = [(builtins, "open"), (io, "open"), (fcntl, "flock")]
FILE_OPERATIONS += [(os, name) for name in ("open", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir")]


def save(path, values):
    jxr.save(path, np.array(values))


def load(path):
    return jxr.load(path, np.array(OLD)).tolist()


def assert_the_next_save_works(path):
    save(path, NEXT)
    assert load(path) == NEXT
    assert len(list(path.iterdir())) == 3  # the manifest, the lock and one folder of arrays


@contextlib.contextmanager
def around_file_operations(hook):
    """Calls `hook()` before each file operation of any thread, and also after one that renames."""

    def hooked(function):
        def call(*arguments, **options):
            hook()
            result = function(*arguments, **options)
            if function.__name__ in ("replace", "rename"):
                hook()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in FILE_OPERATIONS:
            patch.setattr(owner, name, hooked(getattr(owner, name)))
        yield


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "run", OLD)
    return tmp_path / "run"


def save_with_a_fault(path, at, error):
    """Saves `NEW`, while file operation number `at` raises. Returns what became of it, or None if there are fewer."""
    count = itertools.count()

    def fail():
        if next(count) == at:
            raise error

    with around_file_operations(fail), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("ignore", ResourceWarning)  # `rmtree` and Orbax do not close all that they had open
        try:
            save(path, NEW)
        except (OSError, type(error)):
            return "raised"
    return "returned" if next(count) > at else None


@pytest.mark.parametrize(
    "error",
    [TimeoutError("from a mount that hangs"), pytest.param(KeyboardInterrupt(), marks=pytest.mark.slow)],
    ids=["an OSError", "any other"],
)
def test_an_error_at_any_file_operation_leaves_the_old_or_the_new_checkpoint(error, path, tmp_path):
    seen = set()
    for at in itertools.count():
        copy = shutil.copytree(path, tmp_path / str(at))
        if not (outcome := save_with_a_fault(copy, at, error)):
            break
        values = load(copy)
        seen.add((outcome, values[0]))
        assert values == NEW or (values, outcome, len(list(copy.iterdir()))) == (OLD, "raised", 3), at
        assert_the_next_save_works(copy)
    assert seen >= {("raised", OLD[0]), ("raised", NEW[0])}


def files_in(path):
    return {Path(folder, name) for folder, folders, files in os.walk(path) for name in folders + files}


def as_each_death_would_leave_it(path, values):
    """Saves, and returns a copy of the folder for each form that it had at a file operation."""
    copies, copying = {}, []

    def copy():
        if not copying and (files := frozenset(files_in(path))) not in copies:
            copying.append(True)
            copies[files] = path.with_name(f"{path.name}-{len(copies)}")
            with contextlib.suppress(shutil.Error):  # one of Orbax's threads has renamed a file meanwhile
                shutil.copytree(path, copies[files])
            copying.clear()

    with around_file_operations(copy):
        save(path, values)
    return list(copies.values())


def test_a_death_at_any_file_operation_leaves_the_old_or_the_new_checkpoint(path):
    survivors = []
    for copy in as_each_death_would_leave_it(path, NEW):
        survivors.append(load(copy))
        assert_the_next_save_works(copy)
    assert [values for values, _ in itertools.groupby(survivors)] == [OLD, NEW]


def test_killed_saves_never_leave_more_than_two_folders_of_arrays(path):
    def arrays_in(folder):
        return len(list(folder.glob("jaxreplay-arrays-*")))

    for _ in range(2):
        copies = as_each_death_would_leave_it(path, NEW)
        assert max(map(arrays_in, copies)) == 2
        path = next(copy for copy in copies if any(copy.glob(".jaxreplay.json.*")))  # killed just before its commit
    assert (arrays_in(path), load(path)) == (2, OLD)


KILLED = """
import os, sys, numpy as np, jaxreplay as jxr
os.replace = lambda *_: os.kill(os.getpid(), 9)
jxr.save(sys.argv[1], np.array([10, 11, 12]))
"""


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock(path):
    assert python(KILLED, path).returncode == -9
    assert load(path) == OLD
    assert_the_next_save_works(path)


def test_arrays_stay_while_the_manifest_that_may_name_them_cannot_be_read(path, monkeypatch):
    manifest = (path / "jaxreplay.json").read_bytes()
    (path / "jaxreplay.json").write_bytes(manifest[:-1])
    monkeypatch.setattr(orbax_io, "write", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        save(path, NEW)
    (path / "jaxreplay.json").write_bytes(manifest)
    assert load(path) == OLD


def test_a_write_that_does_not_fit_is_an_os_error_with_its_code(path):
    """A limit on the size of files fails in TensorStore just as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="any earlier checkpoint stays") as caught:
            jxr.save(path, np.random.default_rng(0).random(2**18))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, load(path), len(list(path.iterdir()))) == (errno.EFBIG, OLD, 3)


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [524, errno.ENOLCK], ids=["Cray's DVS", "NFS"])
def test_a_mount_needs_no_locks(code, path, monkeypatch):
    """TensorStore's own calls for locks are out of a mock's reach, so this checks that it is told to make none."""
    monkeypatch.setattr(tensorstore_utils, "_DEFAULT_OCDBT_TS_CONTEXT", {**tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT})
    monkeypatch.setattr(fcntl, "flock", failing(code))
    assert_the_next_save_works(path)
    assert tensorstore_utils.get_ts_context()["file_io_locking"].to_json() == {"mode": "lockfile"}


def test_a_mount_need_not_rename_folders(path, monkeypatch):
    monkeypatch.setattr(os, "rename", failing(errno.EMFILE))  # as on gcsfuse
    assert_the_next_save_works(path)


def test_a_busy_file_is_a_warning_and_keeps_no_other_from_being_removed(path, monkeypatch):
    def unlink(name, **options):
        (failing(errno.EBUSY) if name == busy.name else os.remove)(name, **options)

    (busy := path / "jaxreplay-arrays-1" / "0" / ".nfs0001").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink)
        with pytest.warns(UserWarning, match=r"is saved, but .*arrays-1 .*busy.* could not be removed") as caught:
            save(path, NEW)
    assert (load(path), caught[0].filename) == (NEW, __file__)
    assert files_in(path / "jaxreplay-arrays-1") == {busy, busy.parent}
    assert_the_next_save_works(path)


def test_housekeeping_entries_do_not_make_a_folder_foreign_and_are_left_alone(tmp_path):
    entries = [tmp_path / name for name in (".ipynb_checkpoints", "lost+found", ".DS_Store", ".nfs00a1", "Thumbs.db")]
    for entry in entries:
        entry.mkdir()
    save(tmp_path, NEW)
    assert load(tmp_path) == NEW
    assert all(entry.exists() for entry in entries)


def test_a_housekeeping_entry_among_the_arrays_may_vanish(path, monkeypatch):
    def write_and_litter(*arguments):
        write(*arguments)
        litter.touch()

    write, litter = orbax_io.write, path / "jaxreplay-arrays-2" / "._0"
    monkeypatch.setattr(orbax_io, "write", write_and_litter)
    save(path, NEW)
    litter.unlink()
    assert load(path) == NEW


def test_arrays_that_another_job_has_removed_are_not_committed(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    write = orbax_io.write
    monkeypatch.setattr(orbax_io, "write", lambda *given: (write(*given), shutil.rmtree(given[-1])))
    with pytest.raises(OSError, match="only one job at a time"):
        save(tmp_path, NEW)
    assert load(tmp_path) == OLD
