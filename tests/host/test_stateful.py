"""`Stateful` does what its buffer does, in place, and a refused call changes nothing."""

import collections

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXAMPLE, assert_same, steps


def test_it_matches_the_pure_buffer_and_compiles_each_method_once(compilations):
    buffer = jxr.TransitionBuffer(10, n_step=2, num_envs=2, sampler=jxr.Prioritized())
    replay, state, counts = jxr.Stateful(buffer), buffer.init(EXAMPLE), []
    for step in (steps([1, 11]), steps([2, 12])):
        replay.add(step)
        replay.end_episodes([True, False])
        batch = replay.sample(4)
        replay.update_priorities(batch.ids, np.arange(4))
        state = buffer.end_episodes(buffer.add(state, step), [True, False])
        state = buffer.update_priorities(state, batch.ids, np.arange(4))
        counts.append(compilations())
    assert counts[0] == counts[1]
    assert_same(replay.state, state)
    assert len(replay) == buffer.size(state)
    assert replay.can_sample()
    assert not replay.is_full()
    assert replay.max_priority() == buffer.max_priority(state)
    replay.clear()
    assert len(replay) == 0


def test_the_remaining_methods_reach_the_buffer():
    replay = jxr.Stateful(jxr.EpisodeBuffer(8, 4))
    assert replay.summary()["episodes"] == 0
    replay.extend(steps([1, 2, 3], terminated=[0, 1, 0]))
    assert replay.summary()["mean_total"] == 3
    assert set(replay.sample_steps(20).data.obs.tolist()) == {1, 2}
    assert replay.history().data.obs[:4].tolist() == [1, 2, 3, 0]
    assert_same(replay.get(replay.newest(8).ids).data, replay.get_all().data)
    with pytest.raises(ValueError, match="more than 4 steps"):
        replay.extend(steps([4, 5, 6, 7]))
    with pytest.raises(AttributeError, match="add_at"):
        replay.add_at(steps(1), 0)
    assert replay.history().valid.sum() == 3


def test_the_steps_around_an_item_are_read_and_overwritten_on_its_device():
    device = jax.devices()[-1]
    replay, items = jxr.Stateful(jxr.TransitionBuffer(8), device=device), jxr.Stateful(jxr.ItemBuffer(4))
    replay.extend(steps([1, 2, 3], terminated=[0, 1, 0]))
    ids, offsets = jax.device_put((replay.newest(3).ids, np.array([1, 1, 0])), jax.devices()[0])
    replay.overwrite(ids, offsets=offsets, action=np.array([7, 8, 9]))
    assert replay.extent(ids).after.tolist() == [1, 0, 0]
    assert replay.read(ids, offsets, pad="edge").data.action.tolist() == [7, 7, 9]
    assert replay.read(ids, range(2)).mask.devices() == {device}
    items.extend(np.arange(3))
    items.overwrite(items.newest(2).ids, np.array([5, 6]), mask=[0, 1])
    assert items.newest(3).data.tolist() == [0, 1, 6]
    for call, message in [
        (lambda: replay.overwrite(ids, steps([1, 2, 3])), "TransitionBuffer takes only offsets"),
        (lambda: items.overwrite(ids, reward=np.ones(3)), "ItemBuffer takes only data"),
        (lambda: replay.overwrite(ids, action=np.ones(3)), "action: expected dtype int32"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    assert replay.newest(3).data.action.tolist() == [1, 7, 9]


def test_a_rollout_never_overwrites():
    replay = jxr.Stateful(jxr.RolloutBuffer(2, num_envs=2))
    replay.add_at(np.ones((2, 3)), 0)
    with pytest.raises(ValueError, match="written already"):
        replay.add_at(np.zeros(3), 0, 1)
    replay.add(np.full((2, 3), 2))
    assert (replay.is_full(), replay.dropped()) == (True, 0)
    assert replay.get_all().data[..., 0].tolist() == [[1, 1], [2, 2]]
    replay.clear()
    assert len(replay) == 0


def test_no_argument_is_narrowed_before_it_is_checked():
    replay, beyond = jxr.Stateful(jxr.RolloutBuffer(2, num_envs=2)), np.int64(2**32 + 1)
    for call, message in [
        (lambda: replay.add_at(np.ones(3), beyond, 0), "outside the 2 steps"),
        (lambda: replay.add_at(np.ones(3), 0, beyond), "outside the 2 steps"),
        (lambda: replay.add(np.ones((2, 3)), mask=np.array([1, beyond])), "only 0 or 1"),
        (lambda: replay.add(np.ones((2, 3)), mask=np.array([1, 1e-60])), "only 0 or 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert replay.state is None


def test_refused_calls_lose_nothing_and_spend_no_key():
    replay, twin = (jxr.Stateful(jxr.TransitionBuffer(8, min_size=2), seed=3) for _ in range(2))
    assert (len(replay), replay.can_sample(), replay.state) == (0, False, None)
    with pytest.raises(jxr.NotEnoughData):
        replay.sample(1)
    with pytest.raises(ValueError, match="only 0 or 1"):
        replay.add(steps(0.5, terminated=2))
    assert replay.state is None
    for obs in (1, 2):
        twin.add(steps(obs))
        replay.add(steps(obs))
        for call in (
            lambda: replay.add(steps(0.5)),
            lambda: replay.end_episodes(2),
            lambda: replay.sample(3, replace=False),
        ):
            with pytest.raises((ValueError, TypeError)):
                call()
    first = replay.sample(32)
    assert_same(first, twin.sample(32))
    assert first.ids.tolist() != replay.sample(32).ids.tolist()


@pytest.mark.parametrize("data", [[1, 2, 3], [np.arange(4), np.arange(4)], {"x": np.arange(3), "y": 1}])
def test_a_first_extend_guesses_no_axis(data):
    with pytest.raises((TypeError, ValueError), match="Stack"):
        jxr.Stateful(jxr.ItemBuffer(8)).extend(data)


@pytest.mark.parametrize(
    ("num_envs", "method", "flag", "message"),
    [
        (None, "add", np.zeros(1, bool), r"\[\] for num_envs=None, got shape \(1,\)"),
        (4, "add", False, r"\[4\] for num_envs=4, got shape \(\)"),
        (4, "extend", np.zeros(4, bool), r"\[T, 4\] for num_envs=4, got shape \(4,\)"),
    ],
)
def test_a_first_write_with_other_axes_names_num_envs(num_envs, method, flag, message):
    replay, x = jxr.Stateful(jxr.TransitionBuffer(8, num_envs=num_envs)), np.zeros(np.shape(flag))
    with pytest.raises(ValueError, match=rf"^data\.terminated: expected shape {message}"):
        getattr(replay, method)(jxr.Transition(x, x, x, x, terminated=flag, truncated=None))
    assert replay.state is None


def test_writes_are_in_place_on_the_chosen_device_and_keep_no_numpy_array():
    device, row = jax.devices()[-1], np.zeros(10_000, np.float32)
    replay = jxr.Stateful(jxr.ItemBuffer(100), device=device)
    replay.add(row)
    address = replay.state.store.table.columns.unsafe_buffer_pointer()
    for _ in range(99):
        row += 1
        replay.add(row)
    assert replay.state.store.table.columns.unsafe_buffer_pointer() == address
    assert replay.get_all().data[:, -1].tolist() == list(range(100))
    assert replay.sample(2).data.devices() == {device}


def test_a_fresh_one_loads_the_structure_and_the_key(tmp_path):
    buffer, data = jxr.TransitionBuffer(8), steps([1, 2, 3])
    replay, fresh = jxr.Stateful(buffer), jxr.Stateful(buffer, seed=1)
    replay.extend(data.replace(extras=[(data.action,), {3: data.action, 4: None}]))
    replay.sample(4)
    replay.save(tmp_path)
    fresh.load(tmp_path)
    assert_same(fresh.sample(4), replay.sample(4))
    assert_same(jxr.load(tmp_path, replay.state), replay.state)
    with pytest.raises(ValueError, match="n_step: the checkpoint has 1"):
        jxr.Stateful(jxr.TransitionBuffer(8, n_step=2)).load(tmp_path)


def test_other_containers_need_init_before_load(tmp_path):
    item = collections.namedtuple("Pair", "a b")(1, 2.0)
    replay, fresh = jxr.Stateful(jxr.ItemBuffer(4)), jxr.Stateful(jxr.ItemBuffer(4))
    replay.add(item)
    replay.save(tmp_path)
    with pytest.raises(ValueError, match=r"holds a Pair.*init\(example\)"):
        fresh.load(tmp_path)
    fresh.init(item)
    fresh.load(tmp_path)
    assert fresh.newest(1)[0].data == item


def test_a_call_under_jit_is_refused_rather_than_frozen():
    replay, twin, fresh = (jxr.Stateful(jxr.ItemBuffer(4)) for _ in range(3))
    for each in (replay, twin):
        each.extend(np.arange(3))
    calls = [lambda: replay.sample(8), lambda: replay.add(3), replay.size, replay.get_all, replay.clear]
    calls.append(lambda: setattr(replay, "state", jxr.ItemBuffer(4).add(replay.state, 3)))
    for call in [*calls, lambda: fresh.add(3), lambda: fresh.init(3)]:
        with pytest.raises(TypeError, match="Stateful is for Python loops"):
            jax.jit(call)()
    with pytest.raises(TypeError, match="Stateful is for Python loops"):
        jax.vmap(replay.add)(np.arange(2))
    assert_same(replay.sample(8), twin.sample(8))
    assert fresh.state is None
