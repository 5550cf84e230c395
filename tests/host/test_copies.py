"""A copy or a pickle of a `Stateful` is a snapshot, which shares nothing with the original."""

import concurrent.futures
import copy
import pickle
import threading

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay as jxr
from tests.buffers.support import assert_same, bits, held

BUFFER = jxr.ItemBuffer(8)
MESH = jax.make_mesh((2, 1), ("rows", "columns"), axis_types=(jax.sharding.AxisType.Auto,) * 2)


def pickled(replay):
    return pickle.loads(pickle.dumps(replay))


each_way = pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])


@each_way
def test_a_write_to_either_leaves_the_other_alone(duplicate):
    replay = jxr.Stateful(BUFFER)
    assert duplicate(replay).state is None
    replay.log = [1]
    for value in range(3):
        replay.add(value)
    other = duplicate(replay)
    assert (other.log, other.log is replay.log) == ([1], duplicate is copy.copy)
    assert_same(other.sample(4), replay.sample(4))
    other.add(7)
    assert (len(other), len(replay)) == (4, 3)
    replay.add(8)
    assert [held(BUFFER, each.state).data.tolist() for each in (replay, other)] == [[0, 1, 2, 8], [0, 1, 2, 7]]


def test_a_store_of_typed_keys_pickles():
    replay, key = jxr.Stateful(jxr.TransitionBuffer(4, compact=True)), jax.random.key(1)
    replay.init(jxr.Transition(key, 0, 0.0, key, terminated=False, truncated=None))
    assert bits(pickled(replay).state) == bits(replay.state)


def test_what_pickle_is_given_outlasts_the_next_write():
    replay, other = jxr.Stateful(BUFFER), jxr.Stateful(BUFFER)
    replay.add(1)
    snapshot = replay.__getstate__()
    replay.add(2)
    assert len(replay) == 2
    other.__setstate__(snapshot)
    assert held(BUFFER, other.state).data.tolist() == [1]


@each_way
def test_beside_a_writing_thread_it_is_a_snapshot(duplicate):
    replay, stop = jxr.Stateful(BUFFER), threading.Event()
    replay.extend(np.arange(8))

    def write():
        count = 8
        while not stop.wait(1e-4):
            replay.add(jax.device_put(np.int32(count)))  # from a device, each add donates the state at once
            count += 1

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer, firsts = pool.submit(write), set()
        try:
            while len(firsts) < 30 and not writer.done():
                data = held(BUFFER, duplicate(replay).state).data
                assert (data - data[0]).tolist() == list(range(8))
                firsts.add(data[0])
        finally:
            stop.set()
        writer.result()


@each_way
def test_it_keeps_its_devices(duplicate):
    device, split = jax.devices()[3], NamedSharding(MESH, PartitionSpec(("rows", "columns")))
    replay = jxr.Stateful(BUFFER, device=device, batch_device=split)
    replay.add(5)
    other = duplicate(replay)
    assert {leaf.device for leaf in jax.tree.leaves(other.state)} == {device}
    assert other.sample(4).data.sharding == split


@pytest.mark.parametrize("missing", [{"platform": "tpu", "ids": 0}, {"platform": "cpu", "ids": 99}])
def test_a_pickle_from_a_machine_with_other_devices_opens(missing, monkeypatch):
    replay = jxr.Stateful(BUFFER)
    replay.add(5)
    snapshot = replay.__getstate__() | {"_device": missing}
    monkeypatch.setattr(jxr.Stateful, "__getstate__", lambda _: snapshot)
    with pytest.warns(UserWarning, match="which this machine lacks"):
        assert held(BUFFER, pickled(replay).state).data.tolist() == [5]
