"""`Sharded` on four devices, against one buffer that was given the same steps."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay.sharded import shard_ids
from jaxreplay.storage.ring import Ring
from tests.buffers.support import EXAMPLE, KEY, assert_same, slow_but, steps
from tests.sharded.support import (
    BUFFERS,
    E,
    check_against_one_buffer,
    check_same_items,
    check_step,
    content,
    fed,
    mesh_of,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
STEP = steps(np.arange(E, dtype=np.int32))
ITEMS = jxr.Sharded(jxr.ItemBuffer(16, min_size=6), mesh_of())


@pytest.mark.parametrize(
    ("name", "axis_type"),
    slow_but([("transition", EXPLICIT)], list(zip(BUFFERS, [AUTO, EXPLICIT] * 3, strict=True))),
)
def test_it_offers_and_weighs_what_one_buffer_does(name, axis_type):
    check_against_one_buffer(BUFFERS[name], mesh_of(4, axis_type))


@pytest.mark.slow
@pytest.mark.parametrize(("axis_name", "axis_types"), [(None, (AUTO, EXPLICIT)), ("b", (EXPLICIT, EXPLICIT))])
def test_any_axes_of_a_mesh(axis_name, axis_types):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"), axis_types=axis_types)
    check_against_one_buffer(BUFFERS["item"], mesh, axis_name)


def test_a_device_of_high_priorities_has_a_quarter_of_the_rows_and_most_of_the_weight():
    buffer = jxr.Sharded(jxr.ItemBuffer(400, sampler=jxr.Prioritized(alpha=1.0, beta=0.4)), mesh_of())
    entries = np.arange(400)
    state = buffer.add(buffer.init(0), entries, priorities=np.where(entries < 100, 100, 1))
    batch = jax.device_get(buffer.sample(state, KEY, 64))
    assert (batch.data < 100).mean() == 0.25
    assert batch.weights[batch.data < 100].sum() / batch.weights.sum() == pytest.approx(0.84, abs=0.002)
    state = buffer.add(state, entries + 400, priorities=np.full(400, np.inf))
    assert (jax.device_get(buffer.sample(state, KEY, 64).priorities) == 100).all()
    state = buffer.clear(state)
    assert (int(buffer.size(state)), float(buffer.max_priority(state))) == (0, 1)


def test_min_size_counts_over_all_devices_and_an_empty_one_gives_no_rows():
    entries = np.arange(16)
    few, enough = (ITEMS.add(ITEMS.init(0), entries, mask=entries < n) for n in (5, 6))
    assert (bool(ITEMS.can_sample(few)), bool(ITEMS.can_sample(enough))) == (False, True)
    with pytest.raises(jxr.NotEnoughData, match="offers 5 items and sampling needs 6"):
        ITEMS.sample(few, KEY, 8)
    sample = jax.jit(lambda state: ITEMS.sample(state, KEY, 8))
    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.device_get(sample(few)).replace(ids=None)))
    with jax.debug_nans(), jax.debug_infs():
        batch = jax.device_get(sample(enough))
    assert batch.valid.tolist() == [True] * 4 + [False] * 4
    np.testing.assert_allclose(batch.weights, [1, 1, 0.5, 0.5, 0, 0, 0, 0], rtol=1e-6)
    np.testing.assert_allclose(batch.probabilities, np.repeat([1 / 16, 1 / 8, 0, 0], 2))


@pytest.mark.slow
def test_draws_without_replacement_and_of_recent_items():
    entries = np.arange(16).reshape(4, 4)
    state = ITEMS.add(ITEMS.init(0), entries)
    assert sorted(ITEMS.sample(state, KEY, 16, replace=False).data.tolist()) == list(range(16))
    assert set(ITEMS.sample(state, KEY, 256, recent=6).data.tolist()) == set(range(10, 16))
    uneven = ITEMS.add(ITEMS.init(0), entries, mask=entries > 0)
    with pytest.raises(jxr.NotEnoughData, match="A device has 3 items"):
        ITEMS.sample(uneven, KEY, 16, replace=False)
    assert not jax.jit(lambda state: ITEMS.sample(state, KEY, 16, replace=False))(uneven).valid.any()


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "axis_type"), [(16, EXPLICIT), (7, AUTO)], ids=["split", "whole"])
def test_reads_by_ids_in_any_rows(rows, axis_type):
    buffer = BUFFERS["transition"]
    sharded = jxr.Sharded(buffer, mesh_of(4, axis_type))
    state, single = fed(sharded, sharded.init(EXAMPLE)), fed(buffer, buffer.init(EXAMPLE))
    batch, items, which = check_same_items(sharded, state, single)

    @functools.partial(jax.jit, static_argnums=0)
    def read(buffer, state, ids):
        got, goals = buffer.get(state, ids), buffer.sample_goals(state, KEY, ids, strategy="final")
        changed = buffer.relabel(state, got, lambda step, goal: step.replace(obs=goal), goals.obs, where=got.valid)
        around = buffer.extent(state, ids), buffer.read(state, ids, range(-2, 3), pad="edge")
        return got, (content(got), content(changed), goals, around), buffer.sample_goals(state, KEY, ids).offsets

    at_home = np.arange(rows) * (4096 // rows)
    for order in (at_home, np.random.default_rng(0).permutation(at_home)):
        ours, theirs = batch.ids[0, order], items.ids[which[0, order]]
        ours[1] = theirs[1] = 2**32 - 1
        got, same, offsets = jax.device_get(read(sharded, state, ours))
        assert_same(same, read(buffer, single, theirs)[1])
        assert ((offsets >= 0) & (offsets <= same[3][0].after)).all()
        weights = batch.weights[0, order] * got.valid
        np.testing.assert_allclose(got.weights, weights / weights.max(), rtol=1e-4)
        np.testing.assert_allclose(got.probabilities, batch.probabilities[0, order] * got.valid, rtol=1e-5)
        assert got.ids.tolist() == ours.tolist()


@pytest.mark.slow
def test_each_device_draws_its_own_goals():
    buffer = jxr.Sharded(jxr.TransitionBuffer(4 * 64, num_envs=4), mesh_of())
    state = buffer.extend(buffer.init(EXAMPLE), steps(np.arange(4 * 64).reshape(64, 4)))
    ids = buffer.sample(state, KEY, 64, recent=1).ids
    offsets = np.reshape(buffer.sample_goals(state, KEY, ids, strategy="episode").offsets, (4, 16))
    assert len(np.unique(offsets, axis=0)) == 4


@pytest.mark.parametrize(("rows", "shards"), [(2**28, 4), (3 * 10**8, 3), (10**7 + 1, 7), (2**30, 1)])
def test_a_slot_gets_no_id_again_for_2_to_the_30_steps_of_all_devices(rows, shards):
    ring = Ring.empty(1, rows)
    ids = np.arange(ring.laps, dtype=np.uint32) * np.uint32(rows) + np.uint32(rows - 1)
    folded = np.asarray(shard_ids._folded(ring, ids, shards), np.int64)
    assert (folded % rows == rows - 1).all()
    assert folded.max() * shards + shards - 1 < 2**32 - 1
    for laps in range(1, -(-(2**30) // (rows * shards)) + 1):
        assert (folded != np.roll(folded, laps)).all()


@pytest.mark.parametrize(
    ("name", "axis_type", "seeds"),
    slow_but([("uniform", AUTO, (2,))], [("uniform", AUTO, (2,)), ("transition", AUTO, ()), ("item", EXPLICIT, ())]),
)
def test_a_step_is_in_place_and_exchanges_only_scalars_ids_and_priorities(name, axis_type, seeds):
    check_step(BUFFERS[name], mesh_of(4, axis_type), seeds)


def test_check_in_place_sees_a_copy_of_an_abstract_state():
    state = jax.eval_shape(jxr.Sharded(jxr.ItemBuffer(2**21), mesh_of()).init, 0.0)
    with pytest.raises(ValueError, match="would copy"):
        jxr.check_in_place(lambda state: (state, state), state)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True], indirect=True)
def test_seeds_and_settings_under_vmap_with_x64(x64):
    def run(alpha, key):
        buffer = jxr.Sharded(jxr.ItemBuffer(8, sampler=jxr.Prioritized(alpha)), mesh_of(4, EXPLICIT))
        state = buffer.add(buffer.init(0), np.arange(8), priorities=np.arange(8) + 1.0)
        return buffer.get(state, buffer.sample(state, key, 8).ids[None])

    alphas, keys = jnp.float32([0.2, 1.0]), jax.random.split(jax.random.key(0))
    together = jax.device_get(jax.jit(jax.vmap(run))(alphas, keys))
    assert_same(together[1], jax.jit(run)(alphas[1], keys[1]))
    assert not np.allclose(together[0].probabilities, together[1].probabilities)


def test_it_is_a_value_whose_state_lies_in_equal_parts_and_prints():
    assert len({ITEMS, pickle.loads(pickle.dumps(ITEMS)), jax.tree.map(lambda leaf: leaf, ITEMS)}) == 1
    state = ITEMS.add(ITEMS.init(0), np.arange(16), mask=np.ones(16, bool))
    assert repr(state).startswith("ShardedState(ItemBuffer, shards=4, capacity=16, bytes=")
    for tree in (state, ITEMS.sample(state, KEY, 8)):
        assert all(leaf.sharding.shard_shape(leaf.shape)[0] == len(leaf) // 4 for leaf in jax.tree.leaves(tree))


def refusals():
    mesh, buffer, plain = mesh_of(), jxr.Sharded(BUFFERS["transition"], mesh_of()), BUFFERS["transition"]
    state, items = jax.eval_shape(buffer.init, EXAMPLE), jax.eval_shape(ITEMS.init, 0)

    def other(**settings):
        return jxr.Sharded(dataclasses.replace(plain, **settings), mesh)

    def inside(state):
        return jax.shard_map(buffer.size, mesh=mesh, in_specs=P("devices"), out_specs=P())(state)

    return [
        (TypeError, "got Reservoir", lambda: jxr.Sharded(jxr.Reservoir(8), mesh)),
        (TypeError, "got Sharded", lambda: jxr.Sharded(buffer, mesh)),
        (TypeError, "^mesh: expected a jax", lambda: jxr.Sharded(plain, jax.devices())),
        (ValueError, "^axis_name: expected one of the mesh's", lambda: jxr.Sharded(plain, mesh, "data")),
        (ValueError, "^capacity: expected a multiple of the 4", lambda: other(capacity=66)),
        (ValueError, "^num_envs: expected a multiple of the 4", lambda: other(num_envs=6)),
        (ValueError, "^num_envs: expected a multiple of the 4", lambda: other(num_envs=None)),
        (ValueError, "^batch_size: expected a multiple of the 4", lambda: buffer.sample(state, KEY, (4, 6))),
        (ValueError, "^data: expected a multiple of the 4", lambda: ITEMS.add(items, np.zeros((4, 3), int))),
        (ValueError, "for num_envs=8", lambda: buffer.add(state, steps(np.arange(4)))),
        (TypeError, "^done: only a TrajectoryBuffer", lambda: buffer.add(state, STEP, done=STEP.terminated)),
        (ValueError, "^capacity: the state was made with 64, got 128", lambda: other(capacity=128).size(state)),
        (ValueError, "^n_step: the state was made with 2, got 1", lambda: other(n_step=1).size(state)),
        (ValueError, "^mesh: the state lies on", lambda: jxr.Sharded(plain, mesh_of(2)).size(state)),
        (TypeError, "Sharded.init", lambda: buffer.size(jax.eval_shape(plain.init, EXAMPLE))),
        (TypeError, "that of a Sharded", lambda: plain.size(state)),
        (ValueError, "outside shard_map", lambda: jax.eval_shape(inside, state)),
        (TypeError, "^extent: .* ItemBuffer, which has none", lambda: ITEMS.extent(items, [0])),
        (AttributeError, "has no history. To use it", lambda: buffer.history(state)),
        (AttributeError, "no attribute 'histroy'", lambda: buffer.histroy),
        (TypeError, "^buffer: .*Sharded", lambda: jxr.Stateful(buffer)),
        (ValueError, "^num_shards: the target", lambda: jxr.convert(state, buffer, buffer, num_shards=2)),
    ]


def test_what_it_cannot_serve_is_refused():
    for kind, message, call in refusals():
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.slow
def test_what_a_concrete_state_shows_is_refused():
    buffer = jxr.Sharded(BUFFERS["episode"], mesh_of())
    state = buffer.init(EXAMPLE)
    for _ in range(5):
        state = buffer.add(state, STEP, mask=np.arange(E) == 5)
    buffer.add(state, STEP, mask=np.arange(E) != 5)
    with pytest.raises(ValueError, match=r"^max_length"):
        buffer.add(state, STEP)
    with pytest.raises(ValueError, match=r"^alpha"):
        jxr.Sharded(dataclasses.replace(buffer.buffer, sampler=jxr.Prioritized()), mesh_of()).size(state)
    trajectories = jxr.Sharded(BUFFERS["trajectory"], mesh_of())
    with pytest.raises(TypeError, match=r"^done: it is required"):
        trajectories.add(trajectories.init(EXAMPLE), STEP)
