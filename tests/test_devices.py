"""One buffer for each device under `shard_map`: on four devices, and on two processes."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as jxr
from jaxreplay.checkpoint import directory, orbax_io
from tests.buffers.support import EXAMPLE, assert_same, bits, steps
from tests.checkpoint import histories
from tests.devices import (
    AXIS,
    KEYS,
    D,
    abstract,
    assert_identical,
    check_resume,
    check_weights,
    make_mesh,
    per_device,
    shard,
)
from tests.sharded.support import BUFFERS, check_holds, collectives, fed, mesh_of

ROOT = Path(__file__).parent.parent
E, T = 2, 12
PRIORITIZED = jxr.Prioritized()
KINDS = {
    "item": functools.partial(jxr.ItemBuffer, 8),
    "transition": functools.partial(jxr.TransitionBuffer, 16, n_step=2, num_envs=E, frame_stack=2, compact=True),
    "sequence": functools.partial(jxr.SequenceBuffer, 16, 3, stride=2, num_envs=E),
    "episode": functools.partial(jxr.EpisodeBuffer, 16, 3, num_envs=E),
}
TIME = np.arange(D * T * E, dtype=np.int32).reshape(D, T, E)
DATA = steps(TIME, next_obs=TIME + E, terminated=TIME % 5 == 0, truncated=TIME % 7 == 0)


def learn(buffer, state, step, key):
    state = buffer.add(state, step)
    batch = buffer.sample(state, key, 4, axis_name=AXIS)
    return buffer.update_priorities(state, batch.ids, batch.data.reward.reshape(4, -1).sum(1)), batch


def life(buffer, state, data, key):
    """Learns while it fills beyond capacity, and clears on some devices. Returns the state and what was read."""
    state, batches = jax.lax.scan(lambda state, step: learn(buffer, state, step, key), state, data)
    return jax.lax.cond(data.obs[0, 0] % 16 == 0, buffer.clear, lambda state: state, state), batches


def rollout(buffer, state, data, key):
    """Overfills the buffer, which drops a different number of steps on each device."""
    state = buffer.add_at(buffer.clear(state), jax.tree.map(lambda leaf: leaf[0], data), data.obs[0, 0] % 5)
    state, _ = jax.lax.scan(lambda state, step: (buffer.add(state, step), None), state, data)
    return state, jxr.minibatches(key, buffer.get_all(state), 2)


def composed(buffer, state, data, key):
    """Relabels a batch, mixes one and passes steps through a queue. No device hears from another."""
    state, queue = buffer.extend(state, data), jxr.Queue(3)
    batch = buffer.sample(state, key, 4)
    goals = buffer.sample_goals(state, key, batch.ids, discount=0.5)
    batch = buffer.relabel(state, batch, lambda step, goal: step.replace(terminated=goal % 2 == 0), goals.obs)
    mixture = jxr.Mixture([buffer] * 2, [1, 2])
    states = mixture.update_priorities(
        [state] * 2, mixture.sample([state] * 2, key, (1, 3)).ids, batch.weights[None, :3]
    )
    return states, batch, queue.take(queue.add(queue.init(0), batch.data.obs, mask=batch.data.obs % 3 > 0), 2)


@pytest.mark.parametrize(
    ("buffer", "run", "axis_type"),
    [
        pytest.param(
            KINDS["item"](sampler=jxr.Prioritized(max_over="buffer")), life, AxisType.Auto, marks=pytest.mark.slow
        ),
        (KINDS["transition"](sampler=PRIORITIZED), life, AxisType.Explicit),
        pytest.param(KINDS["sequence"](), life, AxisType.Explicit, marks=pytest.mark.slow),
        pytest.param(KINDS["episode"](), life, AxisType.Auto, marks=pytest.mark.slow),
        (jxr.RolloutBuffer(T, num_envs=E), rollout, AxisType.Explicit),
        pytest.param(
            jxr.TransitionBuffer(32, n_step=2, num_envs=E, sampler=PRIORITIZED),
            composed,
            AxisType.Explicit,
            marks=pytest.mark.slow,
        ),
    ],
    ids=[*KINDS, "rollout", "composed"],
)
def test_devices_agree_with_vmap_and_exchange_only_one_number_for_each_batch(buffer, run, axis_type):
    mesh, run = make_mesh(axis_type), functools.partial(run, buffer)
    states = jax.tree.map(lambda leaf: np.stack([leaf] * D), buffer.init(EXAMPLE))
    arguments = shard((states, DATA, KEYS), mesh)
    program = jax.jit(per_device(run, mesh)).lower(*arguments).compile()
    result = program(*arguments)
    assert_same(result, jax.jit(jax.vmap(run, axis_name=AXIS))(states, DATA, KEYS))
    assert np.asarray(result[1].valid).reshape(D, -1).any(1).all()
    assert collectives(program) == ([("all-reduce", 1)] if run.func is life else [])


@pytest.mark.parametrize(
    ("kind", "sampler", "axis_type"),
    [
        ("item", jxr.Uniform(), AxisType.Explicit),
        ("transition", jxr.Uniform(), AxisType.Auto),
        ("sequence", PRIORITIZED, AxisType.Auto),
        ("episode", PRIORITIZED, AxisType.Explicit),
    ],
    ids=KINDS,
)
def test_the_whole_protocol_traces_also_on_a_state_made_inside(kind, sampler, axis_type):
    """Each buffer has the other sampler and mesh than above. Tracing is all that `check_vma` needs."""
    buffer, mesh = KINDS[kind](sampler=sampler), make_mesh(axis_type)
    options = {} if sampler is PRIORITIZED else {"replace": False, "recent": 3}

    def everything(state, data, key):
        # This state is the same on all devices, so only the key and the data make results differ.
        fresh = buffer.init(EXAMPLE)
        read = [buffer.sample(fresh, key, (2, 2), axis_name=AXIS, **options), buffer.extend(fresh, data)]
        state, batches = life(buffer, buffer.extend(state, data), data, key)
        read += [buffer.get(state, batches.ids), buffer.newest(state, 2), buffer.max_priority(state)]
        if kind != "item":
            state = buffer.end_episodes(state)
            read += [buffer.history(state), buffer.extent(state, batches.ids), buffer.extent(fresh, batches.ids)]
            read += [buffer.read(each, batches.ids, range(-2, 2), pad="edge") for each in (state, fresh)]
            state = buffer.overwrite(state, batches.ids, reward=batches.weights)
        else:
            state = buffer.overwrite(state, batches.ids, batches.data)
        if kind == "episode":
            read += [buffer.sample_steps(state, key, 4), buffer.summary(state)]
        return state, read

    states = abstract_states(buffer, mesh)
    after, read = jax.eval_shape(per_device(everything, mesh), states, *abstract((DATA, KEYS), mesh))
    assert types(after) == types(read[1]) == types(states)


def abstract_states(buffer, mesh):
    return abstract(jax.eval_shape(per_device(lambda: buffer.init(EXAMPLE), mesh)), mesh)


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


@pytest.mark.parametrize("sampler", [jxr.Uniform(), PRIORITIZED], ids=["Uniform", "Prioritized"])
def test_weights_hold_across_unevenly_filled_shards(sampler):
    check_weights(sampler, make_mesh(AxisType.Explicit))


def test_a_sharded_step_is_in_place():
    mesh = make_mesh(AxisType.Explicit)
    buffer = jxr.TransitionBuffer(2**19, n_step=2, num_envs=E, compact=True, sampler=PRIORITIZED)
    states = abstract_states(buffer, mesh)
    step, keys = shard((jax.tree.map(lambda leaf: leaf[:, 0], DATA), KEYS), mesh)
    sharded = per_device(functools.partial(learn, buffer), mesh)
    jxr.check_in_place(sharded, states, step, keys)
    with pytest.raises(ValueError, match="would copy"):
        jxr.check_in_place(lambda states: (states, states), states)


@pytest.mark.parametrize(
    ("axis_type", "in_pieces"), [(AxisType.Auto, True), (AxisType.Explicit, False)], ids=["pieces", "whole"]
)
def test_sharded_states_continue_from_a_checkpoint(axis_type, in_pieces, tmp_path, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(orbax_io, "LEAST_PART_BYTES", 1)
        monkeypatch.setattr(orbax_io, "PARTS", 2)
    check_resume(make_mesh(axis_type), tmp_path)
    pieces = directory.read_manifest(tmp_path)["leaves"]["[0].data"]["array"]["pieces"]
    assert (len(pieces) > 1) == in_pieces


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_format_1_loads_onto_several_devices(axis_type):
    like = abstract(jax.eval_shape(histories.build), make_mesh(axis_type))
    states = jxr.load(ROOT / "tests/data/format-1-streams", like)
    assert all(leaf.sharding.shard_shape(leaf.shape)[0] == 3 for leaf in jax.tree.leaves(states) if leaf.size)
    assert bits(states) == bits(jxr.load(ROOT / "tests/data/format-1-streams", jax.eval_shape(histories.build)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_states_that_shard_map_concatenated_load_from_either_format(axis_type, tmp_path):
    """`tests/data/format-1-joined` is `histories.joined`, saved."""
    states = histories.joined(make_mesh(axis_type))
    jxr.save(tmp_path, states)
    assert_identical(jxr.load(tmp_path, states), states)
    assert_identical(jxr.load(ROOT / "tests/data/format-1-joined", states), states)


def test_sharded_rollouts_load(tmp_path):
    mesh, buffer = make_mesh(AxisType.Explicit), jxr.RolloutBuffer(3)
    states = jax.jit(per_device(lambda x: buffer.add_at(buffer.init(0), x, x % 3), mesh))(shard(np.arange(D), mesh))
    jxr.save(tmp_path, states)
    assert_identical(jxr.load(tmp_path, states), states)


def test_a_like_from_eval_shape_takes_its_devices_from_the_current_mesh(tmp_path):
    mesh, buffer = make_mesh(AxisType.Explicit), jxr.ItemBuffer(4, sampler=PRIORITIZED)
    init = jax.jit(per_device(lambda: buffer.init(0), mesh))
    jxr.save(tmp_path, init())
    with pytest.raises(ValueError, match="set_mesh"):
        jxr.load(tmp_path, jax.eval_shape(init))
    with jax.set_mesh(mesh):
        assert_identical(jxr.load(tmp_path, jax.eval_shape(init)), init())


@pytest.mark.parametrize(("saved", "loaded"), [(True, False), (False, True)])
def test_a_local_checkpoint_is_an_ordinary_one(saved, loaded, tmp_path):
    tree = {"split": shard(KEYS, make_mesh(AxisType.Auto)), "half": np.ones(2, jax.numpy.bfloat16), "n": np.int32(3)}
    jxr.save(tmp_path, tree, local=saved)
    assert bits(jxr.load(tmp_path, tree, local=loaded)) == bits(tree)
    with pytest.raises(ValueError, match="local: expected one of"):
        jxr.save(tmp_path, tree, local="yes")


@pytest.mark.slow
def test_two_processes_share_weights_and_a_checkpoint(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # gRPC would send even a loopback connection to a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    logs, workers = [tmp_path / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.devices", address, str(rank), tmp_path / "checkpoint"]
            with log.open("w") as file:
                workers.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file))
        codes = [worker.wait(timeout=400) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    buffer = BUFFERS["transition"]
    here = jxr.Sharded(buffer, mesh_of(2, AxisType.Explicit))
    state = jxr.load(tmp_path / "checkpoint-sharded", jax.eval_shape(here.init, EXAMPLE))
    check_holds(here, state, fed(buffer, buffer.init(EXAMPLE)))
