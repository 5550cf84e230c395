"""A signal handler may save a `Stateful` between any two lines of the main thread."""

import contextlib
import itertools
import os
import signal
import sys

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxreplay as jxr
from jaxreplay.checkpoint import saving
from jaxreplay.host import programs

BUFFER = jxr.ItemBuffer(600)


@contextlib.contextmanager
def interrupted(handler, folder, line):
    """Calls `handler` just before the `line`-th line that this thread runs in a folder of the package."""
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            handler()
        return trace if f"jaxreplay{os.sep}{folder}{os.sep}" in frame.f_code.co_filename else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def entries(buffer, state):
    batch = jax.device_get(buffer.get_all(state))
    return batch.data[batch.valid].tolist()


@pytest.fixture
def saved(monkeypatch):
    """The states that were saved, in NumPy. Writing them to disk is `jaxreplay.save`'s part, and is slow."""
    states = []

    def keep(path, state, notes, local):
        states.append(jax.tree.map(np.array, state))

    monkeypatch.setattr(saving, "save_with_notes", keep)
    return states


def unchanged(carry, batch):
    return carry, None, None


CALLS = {
    "add": (lambda replay: replay.add(2), 1),
    "long extend": (lambda replay: replay.extend(np.arange(2, 515)), 513),
    "on the device": (lambda replay: replay.add(jax.device_put(np.int32(2))), 1),
    "sample": (lambda replay: replay.sample(2), 0),
    "learn": (lambda replay: replay.learn(unchanged, 0.0, 2), 0),
}


@pytest.mark.parametrize("is_warm", [False, True], ids=["shielded", "in one stroke"])
@pytest.mark.parametrize("name", CALLS)
def test_a_save_at_each_line_of_a_call_holds_it_wholly_or_not_at_all(name, is_warm, saved, monkeypatch):
    monkeypatch.setattr(programs, "_jitted", programs._shared)  # or XLA would compile `learn` anew for each line
    (call, added), replay, outcomes = CALLS[name], jxr.Stateful(BUFFER), set()
    for line in itertools.count():
        replay.clear()
        replay.add(0), replay.add(1)  # these wait on the host
        if not is_warm:  # so that the lines which compile are among those tried
            replay._in_place._programs.clear()
        with interrupted(lambda: replay.save("unused"), "host", line):
            call(replay)
        assert entries(BUFFER, replay.state) == list(range(2 + added))
        if not saved:
            break
        outcomes.add(tuple(entries(BUFFER, saved.pop())))
    assert outcomes == {(0, 1), tuple(range(2 + added))}


def test_once_a_load_has_begun_no_handler_saves_the_old_state_over_its_checkpoint(tmp_path, monkeypatch):
    first, replay = jxr.Stateful(BUFFER), jxr.Stateful(BUFFER)
    first.add(7), first.save(tmp_path), replay.init(0)
    go_on_with = replay._go_on_with

    def after_a_signal(*loaded):
        with pytest.raises(RuntimeError, match="is being loaded"):
            replay.save(tmp_path)
        go_on_with(*loaded)

    monkeypatch.setattr(replay, "_go_on_with", after_a_signal)
    replay.load(tmp_path)
    first.load(tmp_path)
    assert entries(BUFFER, replay.state) == entries(BUFFER, first.state) == [7]


def test_a_save_while_the_very_write_that_it_needs_is_being_traced(saved):
    replay = jxr.Stateful(BUFFER)
    replay.add(np.uint16(7))  # no other test has traced a write of this dtype
    with interrupted(lambda: replay.save("unused"), "writing", 5):
        state = replay.state
    assert entries(BUFFER, saved.pop()) == entries(BUFFER, state) == [7]


def test_a_handler_saves_during_an_unrelated_trace(tmp_path):
    replay, loaded = jxr.Stateful(BUFFER), jxr.Stateful(BUFFER)

    def unrelated(x):
        signal.raise_signal(signal.SIGINT)
        return x

    mesh, split = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,)), PartitionSpec("x")
    sharded = jax.shard_map(unrelated, mesh=mesh, in_specs=split, out_specs=split)
    previous = signal.signal(signal.SIGINT, lambda *_: replay.save(tmp_path))
    try:
        for count, traced in enumerate([sharded, jax.vmap(unrelated)], 1):
            replay.add(count)
            jax.eval_shape(traced, np.zeros(2))
            loaded.load(tmp_path)
            assert entries(BUFFER, loaded.state) == entries(BUFFER, replay.state) == [1, 2][:count]
    finally:
        signal.signal(signal.SIGINT, previous)
