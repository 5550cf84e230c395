"""A new state is laid out for the device on which it will live, and is never built on another."""

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.datasets import fill, steps_of
from jaxreplay.storage import layout

DEFAULT, HOST = jax.devices()[:2]
BUFFER, WIDTH = jxr.TransitionBuffer(4), 70
OBS, COUNT = np.arange(3 * WIDTH, dtype=np.float32).reshape(3, WIDTH), np.arange(3)
STEPS = jxr.Transition(OBS, COUNT, COUNT, OBS, terminated=COUNT == 2, truncated=None)


@pytest.fixture(autouse=True)
def tpu_machine(monkeypatch):
    """Every device but `HOST` gets a TPU's layout, which pads a row to 128 elements."""
    real = layout.Layout
    monkeypatch.setattr(layout, "Layout", lambda **_: real(1 if jax.config.jax_default_device == HOST else 128))


def check_on_the_host(state, *, committed):
    assert {(leaf.device, leaf.committed) for leaf in jax.tree.leaves(state)} == {(HOST, committed)}
    assert max(leaf.shape[-1] for leaf in jax.tree.leaves(state) if leaf.ndim) == WIDTH
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        np.testing.assert_array_equal(steps_of(BUFFER, state).obs, OBS)


@pytest.mark.parametrize("committed", [False, True])
def test_fill_follows_the_default_device_and_convert_follows_its_source(committed):
    with jax.default_device(HOST):
        state = fill(BUFFER, STEPS)
    check_on_the_host(state, committed=False)
    state = jax.device_put(state, HOST) if committed else state
    with jax.transfer_guard_device_to_device("disallow"):
        converted = jxr.convert(state, BUFFER, BUFFER)
    check_on_the_host(converted, committed=committed)


def test_convert_builds_on_a_default_device_that_the_caller_has_set():
    state = jax.device_put(fill(BUFFER, STEPS), DEFAULT)
    with jax.default_device(HOST):
        converted = jxr.convert(state, BUFFER, BUFFER)
    check_on_the_host(converted, committed=False)


def test_stateful_allocates_and_loads_for_its_device(tmp_path):
    padded = jax.eval_shape(BUFFER.init, jax.tree.map(lambda leaf: leaf[0], STEPS))
    assert max(leaf.shape[-1] for leaf in jax.tree.leaves(padded) if leaf.ndim) == 128
    replay, loaded = (jxr.Stateful(BUFFER, device=HOST) for _ in range(2))
    replay.extend(STEPS)
    replay.save(tmp_path)
    loaded.load(tmp_path)
    check_on_the_host(replay.state, committed=True)
    check_on_the_host(loaded.state, committed=True)
    with jax.default_device(HOST):
        unplaced = jxr.Stateful(BUFFER)
        unplaced.extend(STEPS)
        check_on_the_host(unplaced.state, committed=False)
