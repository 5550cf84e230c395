"""`fill`, `capacity_for` and `steps_of`."""

import itertools

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.datasets import capacity_for, fill, steps_of
from tests.buffers.support import EXACT, assert_same, filled, held, steps


def dataset(lengths, rng):
    """Each step's action is its row. Some have an `obs` that is not quite the `next_obs` before it."""
    rows = np.arange(sum(lengths))
    ends, terminated = np.isin(rows, np.cumsum(lengths) - 1), rng.random(len(rows)) < 0.5
    obs = rows + np.repeat(100.0 * np.arange(len(lengths)), lengths)
    flags = {"terminated": ends & terminated, "truncated": ends & ~terminated}
    return jxr.Transition(obs + (rng.random(len(rows)) < 0.1) / 8, rows, rows % 3, obs + 1, **flags)


def episodes_of(data):
    rows = list(zip(*(np.asarray(leaf).tolist() for leaf in jax.tree.leaves(data)), strict=True))
    stops = [0, *np.flatnonzero(data.terminated | data.truncated) + 1]
    return [rows[start:stop] for start, stop in itertools.pairwise(stops)]


@pytest.mark.parametrize(("num_envs", "compact"), [(3, True), pytest.param(3, False, marks=pytest.mark.slow)])
def test_fill_keeps_every_episode_whole_or_names_a_capacity_that_would(num_envs, compact):
    buffer, rng, fitted = (
        jxr.TransitionBuffer(300, num_envs=num_envs, compact=compact, sampler=EXACT),
        np.random.default_rng(0),
        set(),
    )
    for _ in range(20):
        data = dataset(rng.integers(1, 30, rng.integers(10, 22)), rng)
        needed = capacity_for(data, num_envs=num_envs, compact=compact)
        fitted.add(needed <= buffer.capacity)
        if needed > buffer.capacity:
            with pytest.raises(ValueError, match=f"which need {needed} "):
                fill(buffer, data)
            continue
        state = fill(buffer, data, priorities=data.action + 1)
        assert sorted(episodes_of(steps_of(buffer, state))) == episodes_of(data)
        items = held(buffer, state)
        assert len(items.ids) == len(data.action)
        assert (items.priorities == items.data.action + 1).all()
    assert fitted == {True, False}


@pytest.mark.parametrize("compact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_environment_needs_exactly_that_capacity(compact):
    data = dataset([300, 1, 200], np.random.default_rng(0))
    needed = capacity_for(data, compact=compact)
    buffer, smaller = (jxr.TransitionBuffer(capacity, compact=compact) for capacity in (needed, needed - 1))
    assert episodes_of(steps_of(buffer, fill(buffer, data))) == episodes_of(data)
    with pytest.raises(ValueError, match=f"which need {needed} "):
        fill(smaller, data)
    assert smaller.size(smaller.extend(smaller.init(jax.tree.map(lambda x: x[0], data)), data)) == 500


def test_episodes_that_follow_on_share_their_frames():
    assert capacity_for(steps(np.arange(100), terminated=np.ones(100)), compact=True) == 101


def test_many_environments_need_little_more_than_the_steps():
    rng = np.random.default_rng(0)
    data = dataset(rng.integers(1, 100, 500), rng)
    assert len(data.action) <= capacity_for(data, num_envs=16) < 1.01 * len(data.action)


def test_any_number_of_steps_compiles_nothing_more(compilations, capsys):
    buffer, rng = jxr.TransitionBuffer(2000, num_envs=2), np.random.default_rng(0)
    fill(buffer, dataset([5], rng))
    before = compilations()
    fill(buffer, dataset([], rng).replace(action=np.arange(0), reward=np.arange(0)))
    state = fill(buffer, dataset([700, 900, 30], rng), progress=True)
    assert compilations() == before
    assert buffer.size(state) == 1630
    assert "1.63k/1.63k" in capsys.readouterr().err


@pytest.mark.slow
def test_collection_goes_on_and_open_episodes_come_out_truncated():
    buffer, obs = jxr.TransitionBuffer(8, n_step=2, frame_stack=2), np.arange(1, 4)
    state = buffer.extend(fill(buffer, steps(obs, truncated=obs == 3)), steps(obs + 10))
    assert held(buffer, state).data.obs.tolist() == [[0, 1], [1, 2], [2, 3], [0, 11], [11, 12]]
    both = np.concatenate([obs, obs + 10]).astype(np.int32)
    assert_same(steps_of(buffer, state), steps(both, reward=both.astype(np.float32), truncated=both % 10 == 3))


@pytest.mark.slow
def test_other_kinds_of_buffer():
    data = dataset([2, 3], np.random.default_rng(0))
    episodes, items = jxr.EpisodeBuffer(5, 3), jxr.ItemBuffer(5, sampler=EXACT)
    assert held(episodes, fill(episodes, data)).lengths.tolist() == [2, 3]
    stored = held(items, fill(items, data, priorities=data.action + 1))
    assert (stored.data.action.tolist(), stored.priorities.tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4, 5])
    split = jax.jit(lambda: filled(episodes, steps(np.arange(5))))()
    assert steps_of(episodes, split).truncated.tolist() == [False, False, True, False, True]


def test_refusals_say_why():
    data = dataset([2, 4], np.random.default_rng(0))
    with pytest.raises(ValueError, match="max_length: the episode from row 2 has 4 steps"):
        fill(jxr.EpisodeBuffer(9, 3), data)
    with pytest.raises(ValueError, match=r"steps\.action: expected values from"):
        fill(jxr.TransitionBuffer(9), data.replace(action=data.action << 40))
    with pytest.raises(ValueError, match=r"priorities: expected shape \(6,\)"):
        fill(jxr.TransitionBuffer(9), data, priorities=[1.0])
    with pytest.raises(TypeError, match="expected an ItemBuffer or a stream buffer"):
        fill(jxr.Queue(9), data)
    with pytest.raises(TypeError, match="has no episodes"):
        steps_of(jxr.ItemBuffer(9), None)
