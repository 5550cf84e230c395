"""Checks that hold on one process or several. Run as a module, this is one of two processes."""

import functools
import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay.checkpoint import orbax_io
from jaxreplay.datasets import steps_of
from tests.buffers.support import EXAMPLE, bits
from tests.disk import film
from tests.sharded.support import BUFFERS, check_against_one_buffer, check_holds, fed

AXIS, D = "devices", 4
KEYS = np.arange(2 * D, dtype=np.uint32).reshape(D, 2)


def make_mesh(axis_type):
    return Mesh(np.array(jax.devices()), (AXIS,), axis_types=(axis_type,))


def shard(tree, mesh):
    """Gives each device one row of every leaf."""
    return jax.device_put(tree, NamedSharding(mesh, P(AXIS)))


def abstract(tree, mesh):
    """The shapes and dtypes of what `shard` would give."""
    sharding = NamedSharding(mesh, P(AXIS))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def per_device(function, mesh):
    """Runs `function` on each device's row of the arguments, and stacks the results."""

    def local(*arguments):
        results = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: leaf[None], results)

    return jax.shard_map(local, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=True)


def assert_identical(a, b):
    """The same bits on the same devices, as far as this process holds them."""
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if not x.size:  # XLA replicates an empty array, whatever it is asked
            continue
        assert x.sharding.is_equivalent_to(y.sharding, x.ndim)
        for ours, theirs in zip(x.addressable_shards, y.addressable_shards, strict=True):
            np.testing.assert_array_equal(ours.data, theirs.data, strict=True)


def check_weights(sampler, mesh):
    """Two batches from shards of 3, 0, 8 and 5 items, against the formulas."""
    buffer, items = jxr.ItemBuffer(8, sampler=sampler), np.arange(D * 8, dtype=np.int32).reshape(D, 8)
    held, priorities = items % 8 < np.array([[3], [0], [8], [5]]), 1 + items * 5 % 7

    def draw(items, held, priorities, key):
        state = buffer.extend(buffer.init(0), items, mask=held, priorities=priorities)
        return buffer.sample(state, key, (2, 6), axis_name=AXIS)

    batch = jax.jit(per_device(draw, mesh))(*shard((items, held, priorities, KEYS), mesh))
    batch = multihost_utils.process_allgather(batch, tiled=True)
    assert batch.valid.all((1, 2)).tolist() == batch.valid.any((1, 2)).tolist() == [True, False, True, True]
    assert not batch.probabilities[1].any()
    assert not batch.weights[1].any()

    alpha, beta, epsilon = (0, 1, 0) if sampler == jxr.Uniform() else (sampler.alpha, sampler.beta, sampler.epsilon)
    masses, filled = held * (priorities + epsilon) ** alpha, [0, 2, 3]
    drawn = batch.data[filled]
    assert (drawn // 8 == np.reshape(filled, (3, 1, 1))).all()
    probabilities = masses.ravel()[drawn] / masses.sum(1)[drawn // 8] / D
    weights = probabilities**-beta
    np.testing.assert_allclose(batch.probabilities[filled], probabilities, rtol=1e-5)
    np.testing.assert_allclose(batch.weights[filled], weights / weights.max((0, 2), keepdims=True), rtol=1e-5)


def check_resume(mesh, folder):
    """A sharded run, loaded by a concrete and by an abstract `like`, goes on as the saved one does."""
    buffer = jxr.ItemBuffer(64, sampler=jxr.Prioritized())

    def init():
        return buffer.init(np.zeros(16, np.int32)), jax.random.fold_in(jax.random.key(0), jax.lax.axis_index(AXIS))

    def step(state, key):
        key, data_key, sample_key = jax.random.split(key, 3)
        state = buffer.extend(state, jax.random.randint(data_key, (40, 16), 0, 99))
        batch = buffer.sample(state, sample_key, 4, axis_name=AXIS)
        return buffer.update_priorities(state, batch.ids, batch.data[:, 0]), key

    step = jax.jit(per_device(step, mesh))
    empty = jax.jit(per_device(init, mesh))()
    run = step(*empty)
    jxr.save(folder, run)
    for like in (empty, abstract(empty, mesh)):
        loaded = jxr.load(folder, like)
        assert_identical(loaded[0], run[0])
        assert_identical(step(*loaded)[0], step(*run)[0])
    return run


def check_local_leaves(folder):
    """What each process has for itself is saved if it is equal in all, and otherwise refused by name."""
    buffer, rank = jxr.ItemBuffer(2), jax.process_index()

    def leaves(n):
        on_device = jax.device_put(np.int32([n]), jax.local_devices()[1])
        state = buffer.add(buffer.init(0), n)
        return {"int": n, "numpy": np.full(2, n), "key": jax.random.key(n), "array": on_device, "state": state}

    jxr.save(folder, leaves(7))
    for name, own in leaves(rank).items():
        with pytest.raises(ValueError, match=rf"^tree\['{name}'\]: expected the same value in every process"):
            jxr.save(folder, leaves(7) | {name: own})
    with pytest.raises(ValueError, match="structure differs"):
        jxr.save(folder, [0] * rank)
    assert bits(jxr.load(folder, leaves(0))) == bits(leaves(7))
    jxr.save(folder, multihost_utils.process_allgather(np.int32(rank)))
    assert jxr.load(folder, np.zeros(2, np.int32))[rank] == rank


def check_alone(folder, spanning):
    """With `local`, each process saves and loads as often as it likes, while the other is busy elsewhere."""
    buffer, rank = jxr.ItemBuffer(4, sampler=jxr.Prioritized()), jax.process_index()
    own_mesh = Mesh(np.array(jax.local_devices()), (AXIS,))

    def own(n):
        state = buffer.add(buffer.init(0), n, priorities=n + 1.0)
        return {"state": state, "key": jax.random.key(n), "split": shard(np.arange(4) + n, own_mesh), "n": n}

    for turn in range(2):
        for n in range(rank + 1) if turn == rank else ():
            jxr.save(f"{folder}-{rank}", own(rank + n), local=True)
            assert bits(jxr.load(f"{folder}-{rank}", own(9), local=True)) == bits(own(rank + n))
        multihost_utils.sync_global_devices(f"turn {turn}")
    assert bits(jxr.load(f"{folder}-1", own(9), local=True)) == bits(own(2))
    if rank == 1:
        replay, resumed = jxr.Stateful(buffer), jxr.Stateful(buffer)
        replay.add(7)
        replay.save(f"{folder}-stateful", local=True)
        resumed.load(f"{folder}-stateful", local=True)
        assert bits(resumed.sample(2)) == bits(replay.sample(2))
        with jxr.OnDisk(film.buffer(), f"{folder}-disk") as on_disk:
            on_disk.extend(film.steps(0, 5))
        with jxr.OnDisk(film.buffer(), f"{folder}-disk") as on_disk:
            assert film.check_all(on_disk) == 5
    with pytest.raises(ValueError, match=r"^tree\[0\].*spans processes"):
        jxr.save(f"{folder}-{rank}", [spanning], local=True)
    with pytest.raises(ValueError, match=r"^like\[0\].*spans processes"):
        jxr.load(f"{folder}-{rank}", [spanning], local=True)


def check_sharded(folder):
    """A `Sharded` over both processes against one buffer in each, and its state on the way to other devices."""
    for name, axis_type in [("transition", AxisType.Explicit), ("uniform", AxisType.Auto)]:
        check_against_one_buffer(BUFFERS[name], make_mesh(axis_type))
    buffer = BUFFERS["transition"]
    sharded = jxr.Sharded(buffer, make_mesh(AxisType.Explicit))
    halves = jxr.Sharded(buffer, Mesh(np.reshape(jax.devices(), (2, 2)), (AXIS, "model")), AXIS)
    state, single = fed(sharded, sharded.init(EXAMPLE)), fed(buffer, buffer.init(EXAMPLE))
    jxr.save(folder, state)
    assert_identical(jxr.load(folder, jax.eval_shape(sharded.init, EXAMPLE)), state)
    check_holds(halves, jxr.load(folder, jax.eval_shape(halves.init, EXAMPLE)), single)
    check_holds(halves, jxr.convert(state, sharded, halves), single)
    check_holds(buffer, jxr.convert(state, sharded, buffer), single)
    assert bits(steps_of(sharded, state)) == bits(steps_of(buffer, single))


def join(address, rank):
    """Becomes one of two processes with two devices each, which listen on `address`'s host alone."""
    from jaxlib import _jax

    # JAX has no setting for where its collectives listen, and would choose the machine's own address.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address.split(":")[0])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", D // 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )


if __name__ == "__main__":
    join(sys.argv[1], int(sys.argv[2]))
    check_weights(jxr.Prioritized(), make_mesh(AxisType.Auto))
    check_sharded(f"{sys.argv[3]}-sharded")
    orbax_io.LEAST_PART_BYTES, orbax_io.PARTS = 1, 2
    states, _ = check_resume(make_mesh(AxisType.Explicit), sys.argv[3])
    assert "size=?" in repr(states)
    merged = jxr.convert(states, jxr.ItemBuffer(64, sampler=jxr.Prioritized()), jxr.ItemBuffer(D * 64))
    assert jxr.ItemBuffer(D * 64).size(merged) == D * 40
    check_alone(sys.argv[3], states)
    check_local_leaves(sys.argv[3])
