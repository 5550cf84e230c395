"""What is particular to `TrajectoryBuffer`. Its items are in `test_against_model.py`."""

import dataclasses
import warnings
from types import MappingProxyType
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax.core import FrozenDict

import jaxreplay as jxr
from tests.buffers.support import ITEMS, KEY, ONE_STEP, assert_same, bits, held, slow_but


class Step(NamedTuple):
    number: int
    notes: dict


def steps(numbers):
    numbers = np.int32(numbers)
    return Step(numbers, {"twice": 2 * numbers, "half": np.float32(numbers / 2)})


CROSS = jxr.TrajectoryBuffer(8, 2, num_envs=2)
INSIDE = dataclasses.replace(CROSS, boundary="inside")
NUMBERS = np.array([[1, 11], [2, 12], [3, 13], [4, 14], [5, 15]])
DONE = np.isin(NUMBERS, [3, 12])


def filled(buffer, done=DONE):
    return buffer.extend(buffer.init(steps(0)), steps(NUMBERS), done=done)


def sequences(buffer, state):
    return sorted(held(buffer, state).data.number.tolist())


def test_a_batch_has_the_users_own_type_and_a_step_takes_two_more_bytes():
    batch = held(INSIDE, filled(INSIDE))
    assert_same(batch.data, steps([[2, 3], [13, 14], [4, 5], [14, 15]]))
    large = jax.eval_shape(jxr.TrajectoryBuffer(10_000, 8).init, steps(0))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(large)) // 10_000 == 12 + 2


@pytest.mark.parametrize(("length", "stride", "count"), slow_but([(3, 1, 29)], [(3, 1, 7), (3, 1, 29), (4, 2, 32)]))
def test_across_episodes_it_offers_the_sequences_that_flashbax_does(length, stride, count):
    """flashbax counts its period from the oldest step held, so here a whole number of strides has been evicted."""
    with warnings.catch_warnings(action="ignore"):
        flashbax = pytest.importorskip("flashbax")
        peer = flashbax.make_trajectory_buffer(2, 2000, length, stride, length, max_length_time_axis=12)
    numbers, ours = (
        np.arange(2 * count, dtype=np.int32).reshape(count, 2),
        jxr.TrajectoryBuffer(24, length, stride=stride, num_envs=2),
    )

    @jax.jit
    def run():
        state = jax.lax.scan(
            lambda state, row: (peer.add(state, row[:, None]), None), peer.init(numbers[0, 0]), numbers
        )
        return peer.sample(state[0], KEY).experience, ours.get_all(ours.extend(ours.init(0), numbers))

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        drawn, batch = jax.device_get(run())
    assert np.unique(drawn, axis=0).tolist() == sorted(batch[batch.valid].data.tolist())


def test_stateful_takes_done_and_resumes(tmp_path):
    replay = jxr.Stateful(INSIDE)
    for numbers, done in zip(NUMBERS[:3], DONE, strict=False):
        replay.add(steps(numbers), done=done)
    with pytest.raises(TypeError, match="done: it is required"):
        replay.add(steps(NUMBERS[3]))
    replay.extend(steps(NUMBERS[3:]), done=DONE[3:])
    assert bits(replay.state) == bits(filled(INSIDE))
    replay.save(tmp_path)
    resumed = jxr.Stateful(INSIDE)
    resumed.init(steps(0))
    resumed.load(tmp_path)
    resumed.end_episodes([True, False])
    resumed.add(steps([6, 16]), done=np.zeros(2, bool))
    resumed.overwrite(resumed.newest(1).ids[0], Step(np.array([40, 150]), None), offsets=np.array([1, 0]))
    assert sequences(INSIDE, resumed.state) == [[4, 40], [13, 14], [14, 150], [150, 16]]


def test_overwrite_leaves_alone_the_keys_that_are_left_out():
    state = filled(CROSS)
    ids = CROSS.newest(state, 1).ids[0]
    state = CROSS.overwrite(state, ids, Step(None, {"twice": np.array([-1, -2])}))
    batch = CROSS.get(state, ids)
    assert batch.data.notes["twice"].tolist() == [[-1, 10], [-2, 30]]
    assert batch.data.notes["half"].tolist() == [[2, 2.5], [7, 7.5]]
    with pytest.raises(ValueError, match=r"data\.notes\['thrice'\] is unexpected. Expected some of the keys"):
        CROSS.overwrite(state, ids, Step(None, {"thrice": np.array([-1, -2])}))


@jax.tree_util.register_pytree_node_class
class Backwards(dict):
    """A mapping whose paths do not name its keys."""

    def tree_flatten(self):
        return [self[key] for key in sorted(self)[::-1]], tuple(sorted(self)[::-1])

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(zip(keys, values, strict=True))


@pytest.mark.parametrize("mapping", [FrozenDict, Backwards])
def test_so_does_every_other_buffer(mapping):
    example = mapping({"a": 1, "inner": {"b": 2, "c": 3}, "none": None})
    step, part = (
        jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=None, extras=example),
        MappingProxyType({"inner": {"c": 9}}),
    )

    @jax.jit
    def run():
        items, stream = ITEMS.add(ITEMS.init(example), example), ONE_STEP.add(ONE_STEP.init(step), step)
        ids = ITEMS.newest(items, 1).ids[0], ONE_STEP.newest(stream, 1).ids[0]
        items, stream = ITEMS.overwrite(items, ids[0], part), ONE_STEP.overwrite(stream, ids[1], extras=part)
        return ITEMS.get(items, ids[0]).data, ONE_STEP.get(stream, ids[1]).data.extras

    assert jax.tree.map(int, run()) == (mapping({"a": 1, "inner": {"b": 2, "c": 9}, "none": None}),) * 2


@pytest.mark.slow
def test_convert_keeps_episodes_priorities_and_the_open_ends():
    source = dataclasses.replace(CROSS, sampler=jxr.Prioritized())
    state = source.extend(source.init(steps(0)), steps(NUMBERS), done=DONE, priorities=NUMBERS)
    target = jxr.TrajectoryBuffer(20, 3, boundary="pad", num_envs=2, sampler=jxr.Prioritized())
    state = target.add(jxr.convert(state, source, target), steps([6, 16]), done=[False, False])
    batch = held(target, state)
    assert sorted(zip(batch.data.number.tolist(), batch.priorities.tolist(), strict=True)) == [
        ([2, 3, 0], 2),
        ([3, 0, 0], 3),
        ([4, 5, 6], 4),
        ([12, 0, 0], 12),
        ([13, 14, 15], 13),
        ([14, 15, 16], 14),
    ]


def test_convert_never_joins_two_environments_in_one_sequence():
    state, one = filled(CROSS), jxr.TrajectoryBuffer(8, 2, boundary="inside")
    assert sequences(one, jxr.convert(state, CROSS, one)) == sequences(INSIDE, filled(INSIDE))
    more = jxr.TrajectoryBuffer(9, 2, num_envs=3)
    with pytest.warns(UserWarning, match="left out 2 steps"):
        assert sequences(more, jxr.convert(state, CROSS, more)) == [[3, 4], [4, 5], [13, 14], [14, 15]]
    with pytest.raises(ValueError, match="a sequence would run from one's steps into another's"):
        jxr.convert(state, CROSS, jxr.TrajectoryBuffer(8, 2))
    with pytest.warns(UserWarning, match="none was added with done=True"):
        jxr.convert(filled(CROSS, None), CROSS, one)


def test_wrong_calls_say_why():
    state, alone = jax.eval_shape(CROSS.init, 0), jxr.TrajectoryBuffer(8, 2)
    for call, message in [
        (lambda: CROSS.extend(state, NUMBERS.T), r"data: expected shape \[T, 2\] for num_envs=2, got shape \(2, 5\)"),
        (lambda: CROSS.extend(state, NUMBERS[0]), r"data: expected shape \[T, 2\]"),
        (lambda: CROSS.add(state, NUMBERS), r"data: expected shape \[2\]"),
        (lambda: alone.extend(jax.eval_shape(alone.init, 0), NUMBERS.T), r"\[T\] for num_envs=None"),
        (lambda: CROSS.add(state, NUMBERS[0], done=True), r"done: expected shape \(2,\)"),
        (lambda: INSIDE.add(jax.eval_shape(INSIDE.init, 0), NUMBERS[0]), "done: it is required with boundary='inside'"),
        (lambda: jxr.TrajectoryBuffer(8, 5, num_envs=2), "Raise capacity to 10"),
        (lambda: jxr.TrajectoryBuffer(8, 2, boundary="wrap"), "boundary: expected one of"),
        (lambda: jxr.convert(state, CROSS, ITEMS), "does not convert to ItemBuffer"),
        (lambda: jxr.convert(state, ONE_STEP, CROSS), "does not convert to TrajectoryBuffer"),
        (lambda: jxr.Stateful(ITEMS).add(1, done=True), "done: this ItemBuffer takes none"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.slow
def test_sequences_from_a_store_that_is_fetched_ahead():
    """Only a table of 8 MB is, and here its columns are wide, narrow, of an odd width and empty."""
    buffer, numbers = jxr.TrajectoryBuffer(2**18, 9), np.arange(50, dtype=np.int32)

    def columns(numbers):
        return {width: np.multiply.outer(numbers, np.arange(1, width + 1)) for width in (0, 11, 32)} | {1: numbers}

    fill = jax.jit(lambda data: buffer.sample(buffer.extend(buffer.init(columns(numbers[0])), data), KEY, 4))
    data = jax.device_get(fill(columns(numbers)).data)
    jax.tree.map(np.testing.assert_array_equal, data, columns(data[1][:, :1] + np.arange(9)))
