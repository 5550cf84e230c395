"""A signal handler can save at any moment, an interrupted save is safe, and a save that comes too late says so."""

import fcntl
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.base.settings import enable_x64
from jaxreplay.checkpoint import locks, orbax_io, own_thread, saving
from tests.checkpoint.test_checkpoint import python
from tests.checkpoint.test_faults import NEW, NEXT, OLD, assert_the_next_save_works, load, save

BUFFER = jxr.ItemBuffer(4)


@pytest.fixture
def on_signal():
    """`on_signal(action)` installs a handler, and returns a function by which any thread sends it one signal."""

    def install(action):
        began = threading.Event()
        signal.signal(signal.SIGUSR1, lambda *_: (began.set(), action()))

        def send():
            if not began.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                assert began.wait(60)

        return send

    previous = signal.getsignal(signal.SIGUSR1)
    yield install
    signal.signal(signal.SIGUSR1, previous)


def before(monkeypatch, owner, name, action):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(), function(*arguments))[1])


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_handler_saves_during_a_trace(transform, on_signal, tmp_path):
    run = BUFFER.extend(BUFFER.init(0), np.array(NEW)), jax.random.key(3)
    send = on_signal(lambda: jxr.save(tmp_path, run))
    transform(lambda x: (send(), x)[1])(np.ones(2))
    state, key = jxr.load(tmp_path, run)
    assert (BUFFER.newest(state, 3).data.tolist(), jax.random.key_data(key).tolist()) == (NEW, [0, 3])


def test_a_save_does_not_wait_for_the_trace_that_it_interrupted():
    """A save and the interrupted code may both be calling, say, `jnp.where` for the first time."""

    @jax.jit
    def shared(x):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=own_thread.run, args=[lambda: shared(np.ones(2))])
            thread.start()
            thread.join(60)
            assert not thread.is_alive()
        return x

    shared(np.ones(2))


@pytest.mark.parametrize(("owner", "name"), [(saving, "_flattened"), (orbax_io, "_restore"), (os, "replace")])
def test_a_handler_saves_during_a_save_and_has_the_last_word(owner, name, on_signal, tmp_path, monkeypatch):
    seen = []
    before(monkeypatch, owner, name, on_signal(lambda: (save(tmp_path, NEXT), seen.append(load(tmp_path)))))
    save(tmp_path, NEW)
    assert seen == [load(tmp_path)] == [NEXT]


def test_during_a_load_a_handler_saves_elsewhere_but_not_over_what_is_loaded(on_signal, tmp_path, monkeypatch):
    def handler():
        save(tmp_path / "other", NEW)
        with pytest.raises(RuntimeError, match="is being loaded"):
            save(tmp_path / "run", NEW)

    save(tmp_path / "run", OLD)
    before(monkeypatch, orbax_io, "_restore", on_signal(handler))
    assert (load(tmp_path / "run"), load(tmp_path / "other")) == (OLD, NEW)


@pytest.mark.parametrize(("owner", "name", "survivor"), [(orbax_io, "_save", OLD), (os, "replace", NEW)])
def test_an_interrupted_save_has_ended_when_it_raises(owner, name, survivor, on_signal, tmp_path, monkeypatch):
    def interrupt_the_caller():
        send()
        while not threading.current_thread().cancelled:
            time.sleep(0.001)

    save(tmp_path, OLD)
    send = on_signal(interrupt)
    with monkeypatch.context() as patch:
        before(patch, owner, name, interrupt_the_caller)
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path, NEW)
    assert (len(list(tmp_path.iterdir())), load(tmp_path)) == (3, survivor)
    assert_the_next_save_works(tmp_path)


def test_ctrl_c_ends_the_wait_for_another_process(on_signal, tmp_path, monkeypatch):
    save(tmp_path, OLD)
    with (tmp_path / locks.LOCK).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        before(monkeypatch, fcntl, "flock", on_signal(interrupt))
        with pytest.raises(KeyboardInterrupt):
            save(tmp_path, NEW)
    assert load(tmp_path) == OLD


def test_the_thread_of_a_save_has_the_x64_and_the_default_device_of_its_caller():
    with enable_x64(True), jax.default_device(jax.devices()[1]):
        array = own_thread.run(lambda: jnp.asarray(np.ones(2)))
    assert (array.dtype, array.devices()) == (np.float64, {jax.devices()[1]})


AT_EXIT = """
import atexit, sys, numpy as np, jaxreplay as jxr
atexit.register(jxr.save, sys.argv[1], np.array([10, 11, 12]))
if sys.argv[2] == "True":
    jxr.save(sys.argv[1], np.array([0, 1, 2]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_imported_orbax", [True, False])
def test_a_save_at_exit_says_what_to_do_and_loses_nothing(has_imported_orbax, tmp_path):
    save(tmp_path, OLD)
    assert "call in a `finally` block" in python(AT_EXIT, tmp_path, has_imported_orbax).stderr.splitlines()[-1]
    assert (load(tmp_path), len(list(tmp_path.iterdir()))) == (OLD, 3)
