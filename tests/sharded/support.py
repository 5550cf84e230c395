"""Buffers, steps and meshes for the tests of `Sharded`, and the checks that hold on one process or several."""

import collections
import contextlib
import dataclasses
import math
import re
from unittest import mock

import jax
import numpy as np
from jax._src import compiler
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxreplay as jxr
from tests.buffers.stream_run import done_of
from tests.buffers.support import EXAMPLE, KEY, assert_same, steps

E, T = 8, 12
PRIORITIZED = jxr.Prioritized(alpha=0.7, beta=0.4)
BUFFERS = {
    "item": jxr.ItemBuffer(8 * E, sampler=PRIORITIZED),
    "transition": jxr.TransitionBuffer(8 * E, n_step=2, num_envs=E, frame_stack=2, compact=True, sampler=PRIORITIZED),
    "uniform": jxr.TransitionBuffer(8 * E, num_envs=E),
    "sequence": jxr.SequenceBuffer(8 * E, 3, stride=2, num_envs=E, sampler=jxr.Prioritized(max_over="buffer")),
    "trajectory": jxr.TrajectoryBuffer(8 * E, 3, boundary="pad", num_envs=E),
    "episode": jxr.EpisodeBuffer(8 * E, 5, num_envs=E, sampler=PRIORITIZED),
}


def mesh_of(devices=4, axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:devices]), ("devices",), axis_types=(axis_type,))


def on_host(tree):
    if jax.process_count() > 1:
        whole = lambda x: x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)  # noqa: E731
        tree = jax.tree.map(whole, tree)
    return jax.device_get(tree)


def fed(buffer, state, start=0, most=T):
    """After at `most` more steps, which their actions tell apart. Later devices take fewer, with lower priorities."""
    kind, rng = getattr(buffer, "buffer", buffer), np.random.default_rng(start)
    time = np.arange(start * E, (start + T) * E, dtype=np.int32).reshape(T, E)
    mask = rng.random((T, E)) < np.linspace(1.3, 0.5, E)
    if isinstance(kind, jxr.ItemBuffer):  # each device evicts its own oldest, which are one buffer's if all take alike
        mask[:] = True
    mask[most:] = False
    ends = (np.cumsum(mask, 0) + np.arange(E)) % 3 == 0
    data = steps(time, next_obs=time + E, terminated=ends & (time % 2 == 0), truncated=ends & (time % 2 == 1))
    priorities = np.where(rng.random((T, E)) < 0.8, rng.uniform(1, 2, (T, E)) * np.arange(E, 0, -1), np.inf)
    if isinstance(kind, jxr.ItemBuffer):  # one buffer takes a row's entries in turn, and the devices take them at once
        priorities = np.minimum(priorities, 3)
    return buffer.extend(state, data, mask=mask, priorities=priorities, **done_of(kind, data))


def names(batch):
    """The action of each row's first step."""
    return batch.data.action.reshape(*batch.valid.shape, -1)[..., 0]


def items_of(buffer, state):
    """What a buffer on one device offers, in the order of `names`."""
    batch = jax.device_get(buffer.get_all(state))
    batch = batch[batch.valid]
    return batch[np.argsort(names(batch))]


def content(batch):
    return batch.replace(ids=None, probabilities=None, weights=None)


def check_same_items(sharded, state, single):
    """Draws so often that every item comes. Returns the batch, the single buffer's items, and each row's among them."""
    items, batch = items_of(sharded.buffer, single), on_host(sharded.sample(state, KEY, (2, 4096)))
    assert batch.valid.all()
    assert np.unique(names(batch)).tolist() == names(items).tolist()
    which = np.searchsorted(names(items), names(batch))
    assert_same(content(batch), content(items[which]))
    assert int(sharded.size(state)) == len(items.ids)
    assert float(sharded.max_priority(state)) == float(sharded.buffer.max_priority(single))
    return batch, items, which


def check_holds(buffer, state, single):
    """`buffer` may be sharded or not."""
    if isinstance(buffer, jxr.Sharded):
        check_same_items(buffer, state, single)
    else:
        assert_same(*(items_of(buffer, each).replace(ids=None) for each in (state, single)))


def check_against_one_buffer(buffer, mesh, axis_name=None):
    sharded = jxr.Sharded(buffer, mesh, axis_name)
    state, single = fed(sharded, sharded.init(EXAMPLE)), fed(buffer, buffer.init(EXAMPLE))
    batch, items, which = check_same_items(sharded, state, single)

    shards, chance, beta = state.shards, items.probabilities, getattr(buffer.sampler, "beta", 0.0)
    shard = names(items) % E // (E // shards)
    assert (shard[which] == np.arange(4096) // (4096 // shards)).all()
    drawn = chance / np.bincount(shard, chance)[shard] / shards
    weights = (chance / drawn * chance**-beta)[which]
    np.testing.assert_allclose(batch.probabilities, drawn[which], rtol=1e-4)
    np.testing.assert_allclose(batch.weights, weights / weights.max(1, keepdims=True), rtol=1e-4)
    expected = which.size * drawn
    assert (abs(np.bincount(which.ravel()) - expected) < 5 * np.sqrt(expected)).all()
    # The mean of an item's environment, which is far from this without the weights unless all devices are alike.
    theirs = jax.device_get(buffer.sample(single, KEY, (2, 4096)))
    ours, theirs = (np.average(names(each) % E, weights=each.weights) for each in (batch, theirs))
    assert abs(ours - theirs) < 0.15

    rng = np.random.default_rng(0)
    rows, errors = rng.permutation(4096)[:16], rng.uniform(-20, 20, 16).astype(np.float32)
    stale = batch.ids[0, rows], items.ids[which[0, rows]]
    for start in (T, 2 * T):  # by the second update, most of these items have gone
        state = sharded.update_priorities(state, stale[0], errors)
        single = buffer.update_priorities(single, stale[1], errors)
        check_same_items(sharded, state, single)
        if isinstance(buffer, jxr.EpisodeBuffer):
            state, single = sharded.end_episodes(state), buffer.end_episodes(single)
        state, single = fed(sharded, state, start), fed(buffer, single, start)
    check_same_items(sharded, state, single)


def collectives(program):
    """Each operation between devices in a compiled program, and how many elements it yields on one."""
    pattern = r"= (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter|ragged-all-to-all|send|recv)\("
    return [
        (
            name.removesuffix("-done"),
            sum(math.prod(map(int, re.findall(r"\d+", dims))) for dims in re.findall(r"\[(.*?)\]", types)),
        )
        for types, name in re.findall(pattern, program.as_text())
        if not name.endswith("-start")
    ]


def check_step(buffer, mesh, seeds=(), capacity=2**23, rows=32):
    """A training step is in place, and exchanges only a few scalars and its batch's ids and priorities."""
    sharded, obs = jxr.Sharded(dataclasses.replace(buffer, capacity=capacity), mesh), np.zeros(100, np.float32)
    example = jax.eval_shape(lambda: EXAMPLE.replace(obs=obs, next_obs=obs))

    def run(state, step, key):
        def learn(state, key):
            state = sharded.add(state, step, **done_of(buffer, step))
            batch = sharded.sample(state, key, rows)
            errors = batch.weights * batch.data.reward.reshape(rows, -1).sum(1)
            return sharded.update_priorities(state, batch.ids, errors), batch

        return jax.lax.scan(learn, state, jax.random.split(key, 2))

    def placed(tree, leading, spec):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * len(seeds), *spec))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(seeds + leading + x.shape, x.dtype, sharding=sharding), tree)

    state, run = jax.eval_shape(sharded.init, example), jax.vmap(run) if seeds else run
    arguments = placed(state, (), ["devices"]), placed(example, (E,), ["devices"]), placed(KEY, (), [])
    program, exchanged = jax.jit(run, donate_argnums=0).lower(*arguments).compile(), collections.Counter()
    memory, share = (
        program.memory_analysis(),
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / mesh.size,
    )
    assert memory.alias_size_in_bytes >= share * math.prod(seeds)
    assert memory.temp_size_in_bytes < capacity / mesh.size * 2  # half a table of scalars
    for kind, elements in collectives(program):
        exchanged[kind] += elements / math.prod(seeds)
    assert 2 <= exchanged.pop("all-reduce") <= 4
    assert exchanged == ({} if buffer.sampler == jxr.Uniform() else {"all-gather": 2 * rows})
    return program


@contextlib.contextmanager
def largest_programs():
    """Yields a list that gets, for each program that is compiled meanwhile, the bytes that it needs on a device."""
    real, sizes = compiler.compile_or_get_cached, []

    def recorded(*arguments, **options):
        memory = (executable := real(*arguments, **options)).get_compiled_memory_stats()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        sizes.append(memory.argument_size_in_bytes + memory.temp_size_in_bytes + results)
        return executable

    with mock.patch.object(compiler, "compile_or_get_cached", recorded):
        yield sizes
