"""A sharded state goes on with other devices, or without `Sharded`: by `convert`, and by `save` and `load`."""

import collections
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as jxr
from jaxreplay.checkpoint import orbax_io
from jaxreplay.datasets import steps_of
from tests.buffers.support import EXAMPLE, KEY, assert_same, bits, slow_but
from tests.devices import assert_identical
from tests.sharded.support import BUFFERS, T, check_holds, fed, largest_programs, mesh_of

AUTO, EXPLICIT, DATA = AxisType.Auto, AxisType.Explicit, Path(__file__).parent.parent / "data"


@pytest.fixture
def in_pieces(monkeypatch):
    """Cuts the columns of even a tiny state."""
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", 1)
    monkeypatch.setattr(orbax_io, "PARTS", 4)


def on(buffer, devices, axis_type=AUTO):
    return jxr.Sharded(buffer, mesh_of(devices, axis_type)) if devices else buffer


def moved(how, state, source, target, folder, example=EXAMPLE):
    if how == "convert":
        with jax.set_mesh(mesh_of(4, EXPLICIT)):
            return jxr.convert(state, source, target)
    jxr.save(folder, state)
    return jxr.load(folder, jax.eval_shape(target.init, example))


@pytest.mark.parametrize(
    ("name", "how", "before", "after"),
    slow_but(
        [("transition", "load", None, 4)],
        [
            ("transition", "load", 4, 2),
            ("transition", "convert", 4, 2),
            ("transition", "load", None, 4),
            ("transition", "convert", None, 4),
            ("transition", "convert", 4, None),
            ("sequence", "load", 4, None),
        ],
    ),
)
def test_each_environment_goes_on_where_it_was(name, how, before, after, tmp_path):
    buffer = BUFFERS[name]
    source, target = (on(buffer, n, EXPLICIT if name == "transition" else AUTO) for n in (before, after))
    state = moved(how, fed(source, source.init(EXAMPLE)), source, target, tmp_path)
    single = fed(buffer, buffer.init(EXAMPLE))
    check_holds(target, state, single)
    check_holds(target, fed(target, state, T, most=2), fed(buffer, single, T, most=2))


@pytest.mark.slow
@pytest.mark.usefixtures("in_pieces")
@pytest.mark.parametrize(
    ("how", "before", "after"), [("load", 4, 3), ("load", None, 4), ("load", 4, None), ("convert", 4, 3)]
)
def test_entries_are_shared_evenly_and_the_oldest_go_first(how, before, after, tmp_path):
    buffer, example = jxr.ItemBuffer(48, sampler=jxr.Prioritized()), np.zeros(50, np.int32)
    source, target, entries = on(buffer, before), on(buffer, after), np.arange(36).reshape(9, 4)
    held = (entries >= 20) | (entries % 4 == 1)
    state = source.add(source.init(example), np.repeat(entries[..., None], 50, -1), mask=held, priorities=entries + 1)
    state = moved(how, state, source, target, tmp_path, example)

    def priorities(state):
        batch = jax.device_get(target.sample(state, KEY, 2400))
        assert (batch.data == batch.data[:, :1]).all()
        return dict(zip(batch.data[:, 0].tolist(), batch.priorities.tolist(), strict=True))

    assert priorities(state) == {entry: entry + 1 for entry in entries[held]}
    state = target.add(state, np.full((36, 50), 99))
    assert priorities(state) == {entry: entry + 1 for entry in range(24, 36)} | {99: 36}


@pytest.mark.slow
def test_a_smaller_buffer_keeps_all_entries_that_fit_however_unevenly_they_lay():
    source, target, entries = on(jxr.ItemBuffer(40), 4), on(jxr.ItemBuffer(16), 4), np.arange(40)
    state = jxr.convert(source.add(source.init(0), entries, mask=entries < 12), source, target)
    assert sorted(target.sample(state, KEY, 12, replace=False).data.tolist()) == list(range(12))


@pytest.mark.slow
def test_the_splits_of_all_devices_are_still_counted(tmp_path):
    buffer = BUFFERS["episode"]
    source = on(buffer, 4, EXPLICIT)
    state = source.init(EXAMPLE)
    state = state.replace(store=state.store.replace(splits=state.store.splits + np.int32([1, 0, 2, 4])))
    assert buffer.summary(moved("load", state, source, buffer, tmp_path))["splits"] == 7


@pytest.mark.slow
def test_other_environments_take_whole_episodes():
    buffer = BUFFERS["uniform"]
    source, target = on(buffer, 4), on(dataclasses.replace(buffer, capacity=128, num_envs=2), 2, EXPLICIT)
    state, expected = fed(source, source.init(EXAMPLE)), steps_of(buffer, fed(buffer, buffer.init(EXAMPLE)))
    assert bits(steps_of(source, state)) == bits(expected)
    found = steps_of(target, jxr.convert(state, source, target))
    assert_same(*(jax.tree.map(lambda leaf, x=x: leaf[np.argsort(x.obs)], x) for x in (found, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["convert", "load"])
def test_keys_and_narrow_floats_move_too(how, tmp_path):
    buffer = jxr.TransitionBuffer(16, num_envs=4, compact=True)
    obs = jax.random.split(jax.random.key(0), 4), jax.numpy.arange(4, dtype="bfloat16")
    step = jxr.Transition(obs, np.arange(4), np.ones(4), obs, terminated=np.zeros(4, bool), truncated=None)
    source, target, example = on(buffer, 4, EXPLICIT), on(buffer, 2), jax.tree.map(lambda leaf: leaf[0], step)
    state = moved(how, source.add(source.init(example), step), source, target, tmp_path, example)
    batch = target.sample(target.add(state, step), KEY, 8, replace=False)
    assert bits(batch.data.obs) == bits(jax.tree.map(lambda leaf: leaf[np.asarray(batch.data.action)], obs))


@pytest.mark.slow
def test_the_newest_frame_moves_whatever_its_fields_are(tmp_path):
    """Were a field of it lost, the next episode's first `obs` would be taken for that frame, and not stored."""
    buffer, Obs = jxr.TransitionBuffer(16, num_envs=4, compact=True), collections.namedtuple("Obs", "lap head goal")
    start, finish = (Obs(np.full(4, n), np.full(4, n), np.zeros((4, 0), np.float32)) for n in (0, 3))
    step = jxr.Transition(start, np.arange(4), np.ones(4), finish, terminated=np.ones(4, bool), truncated=None)
    source, target, example = on(buffer, 4), on(buffer, 2, EXPLICIT), jax.tree.map(lambda leaf: leaf[0], step)
    state = moved("load", source.add(source.init(example), step), source, target, tmp_path, example)
    obs = target.sample(target.add(state, step), KEY, 8, replace=False).data.obs
    assert obs.lap.tolist() == obs.head.tolist() == [0] * 8


@pytest.mark.slow
def test_no_device_holds_much_more_than_its_share(tmp_path, monkeypatch):
    """On Auto axes, where the compiler is free to gather."""
    monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", 2**20)
    buffer, obs = jxr.TransitionBuffer(2**10, num_envs=4), np.ones((2**8, 4, 1000), np.float32)
    data = jxr.Transition(obs, obs[..., 0], obs[..., 0], obs, terminated=obs[..., 0] < 0, truncated=None)
    source, target, example = on(buffer, 4), on(buffer, 2), jax.tree.map(lambda x: x[0, 0], data)
    state = source.extend(source.init(example), data)

    def check(call, devices):
        with largest_programs() as sizes:
            result = call()
        assert 0.4 < max(sizes) / (2 * obs.nbytes / devices) < 1.25
        if result is not None:
            assert all(leaf.sharding.shard_shape(leaf.shape)[0] == 1 for leaf in jax.tree.leaves(result))
        return result

    check(lambda: jxr.save(tmp_path, state), 4)
    assert_identical(check(lambda: jxr.load(tmp_path, jax.eval_shape(source.init, example)), 4), state)
    check(lambda: jxr.load(tmp_path, jax.eval_shape(target.init, example)), 2)
    assert target.size(check(lambda: jxr.convert(state, source, target), 2)) == 2**10


def test_a_released_checkpoint_loads_and_other_settings_are_refused():
    """`tests/data/format-2-sharded` is `fed` on four devices, saved."""
    buffer, path = BUFFERS["transition"], DATA / "format-2-sharded"
    sharded = on(buffer, 4, EXPLICIT)
    like = jax.eval_shape(sharded.init, EXAMPLE)
    check_holds(sharded, jxr.load(path, like), fed(buffer, buffer.init(EXAMPLE)))
    with pytest.raises(ValueError, match="capacity: the checkpoint has 64, but like has 32"):
        jxr.load(path, jax.eval_shape(on(dataclasses.replace(buffer, capacity=32), 2).init, EXAMPLE))
    with pytest.raises(ValueError, match=r"4 shards and like has none, and a batch of \[4\]"):
        jxr.load(path, jax.eval_shape(jax.vmap(lambda _: buffer.init(EXAMPLE)), np.arange(4)))
    with pytest.raises(ValueError, match="format 1 does not load into a Sharded"):
        jxr.load(DATA / "format-1", like)


@pytest.mark.slow
def test_a_batch_of_seeds_loads_and_is_merged(tmp_path):
    buffer = on(jxr.ItemBuffer(8), 4, EXPLICIT)
    fill = jax.vmap(lambda entries: buffer.add(buffer.init(0), entries))
    states = fill(entries := np.arange(8).reshape(2, 4))
    jxr.save(tmp_path, states)
    assert_identical(jxr.load(tmp_path, jax.eval_shape(fill, entries)), states)
    merged = buffer.buffer.get_all(jxr.convert(states, buffer, buffer.buffer))
    assert sorted(merged.data.tolist()) == list(range(8))
