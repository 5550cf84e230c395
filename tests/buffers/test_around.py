"""`extent`, `read` and `overwrite`, and the settings that act when reading, in small cases worked by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import (
    DRAWS,
    EPISODES,
    EXAMPLE,
    KEY,
    STACKED,
    THREE_STEP,
    added,
    assert_same,
    filled,
    held,
    slow_but,
    steps,
)
from tests.buffers.support import ONE_STEP as BUFFER

SPLIT = jxr.EpisodeBuffer(8, 3, frame_stack=2)
STEPS = steps([1, 2, 3, 11, 12, 13, 14], terminated=[0, 0, 1, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def state():
    return added(BUFFER, STEPS)


@pytest.fixture(scope="module")
def ids(state):
    return held(BUFFER, state).ids


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_an_action_chunk_stops_at_the_end(flag):
    buffer = THREE_STEP
    state = added(buffer, steps([1, 2, 3, 9], reward=[1, 2, 4, 8], **{flag: [0, 0, 1, 0]}))
    second = held(buffer, state)[1]
    chunk = buffer.read(state, second.ids, range(3))
    assert (chunk.data.action.tolist(), chunk.mask.tolist()) == ([2, 3, 0], [True, True, False])
    assert (second.data.reward, second.discount) == (4, 0 if flag == "terminated" else 0.25)


def test_burn_in_reads_no_other_episode(state, ids):
    burn_in = BUFFER.read(state, ids[[5, 3]], range(-2, 0))
    assert (burn_in.data.obs.tolist(), burn_in.mask.tolist()) == ([[11, 12], [0, 0]], [[True, True], [False, False]])


def test_stacks_padded_with_the_first_frame():
    buffer = dataclasses.replace(STACKED, frame_padding="edge")
    assert held(buffer, added(buffer, steps([5, 6, 7]))).data.obs.tolist() == [[5, 5, 5], [5, 5, 6], [5, 6, 7]]


def test_a_zero_sum_game():
    buffer, ends = dataclasses.replace(THREE_STEP, horizon=2, gamma=-1.0), [0, 0, 1]
    batch = held(buffer, added(buffer, steps([1, 2, 4], next_obs=[10, 20, 30], terminated=ends)))
    assert (batch.data.reward + batch.discount * batch.data.next_obs).tolist() == [19, -2, 4]
    game = {"terminated": ends, "truncated": None, "gamma": -1}
    assert jxr.n_step_returns([1, 2, 4], [10, 20, 30], **game, n=2).tolist() == [19, -2, 4]
    assert jxr.lambda_returns([1, 2, 4], [10, 20, 30], **game, lam=1).tolist() == [3, -2, 4]
    assert jxr.discounted_returns([1, 2, 4], done=ends, gamma=-1).tolist() == [3, -2, 4]


def test_a_traced_horizon_is_clipped_and_changes_no_offer():
    buffer = THREE_STEP
    state = added(buffer, steps([1, 2, 4, 8]))
    batch = jax.vmap(lambda horizon: dataclasses.replace(buffer, horizon=horizon).newest(state, 3))(np.arange(5))
    assert batch.valid.tolist() == [[True, True, False]] * 5
    assert batch.data.reward[:, 0].tolist() == [1, 1, 2, 3, 3]
    assert batch.data.next_obs[:, 0].tolist() == [2, 2, 3, 5, 5]
    assert batch.discount[:, 0].tolist() == [0.5, 0.5, 0.25, 0.125, 0.125]


def test_ids_and_offsets_may_have_any_axes(state, ids):
    grid = ids[:6].reshape(2, 3)
    assert BUFFER.extent(state, grid).before.tolist() == [[0, 1, 2], [0, 1, 2]]
    assert BUFFER.read(state, ids[4], -1, pad="edge").data.obs == 11
    assert BUFFER.read(state, grid, np.ones((2, 3), np.int8)).data.obs.tolist() == [[2, 3, 0], [12, 13, 14]]
    many = jax.eval_shape(lambda: BUFFER.read(state, grid, np.zeros((2, 3, 4, 5), int), pad="edge"))
    assert many.mask.shape == (2, 3, 4, 5)
    assert BUFFER.read(state, ids[6], range(0, -4, -2)).data.obs.tolist() == [14, 12]
    assert BUFFER.read(state, ids, range(0)).data.obs.shape == (7, 0)
    assert_same(BUFFER.overwrite(state, ids[:0], reward=np.zeros(0)), state)


@pytest.mark.parametrize("far", [np.int64(2**32 + 1), np.uint32(2**32 - 1), np.int64(1 - 2**32), np.int32(-(2**31))])
def test_a_far_offset_does_not_wrap_into_the_episode(far, state, ids):
    window = BUFFER.read(state, ids[4], far, pad="edge")
    assert (window.mask, window.data.obs) == (False, 14 if far > 0 else 11)


@pytest.mark.parametrize(
    "buffer",
    slow_but([SPLIT], [SPLIT, dataclasses.replace(SPLIT, capacity=2**15), STACKED]),
    ids=["split", "split with four-byte marks", "endless"],
)
def test_an_episode_may_outlast_any_counter(buffer):
    extend = jax.jit(buffer.extend)  # which splits a long episode, where an eager call would raise

    def look(position):
        state = extend(buffer.init(EXAMPLE), steps(np.arange(5)))
        state = buffer.clear(state.replace(store=state.store.replace(position=jnp.asarray(position[None]))))
        state = extend(extend(state, steps(np.arange(5))), steps(np.arange(5, 10)))
        batch = buffer.newest(state, 10)
        return batch, buffer.extent(state, batch.ids), buffer.read(state, batch.ids, range(-10, 10))

    for late in (2**14 - 4, 2**30 - 4):  # multiples of 3
        assert_same(look(np.int32(late)), look(np.int32(3)))


@pytest.mark.parametrize("capacity", [2**14, 2**14 + 1])
def test_an_extent_reaches_across_a_whole_ring(capacity):
    buffer = jxr.TransitionBuffer(capacity)

    @jax.jit
    def extents(data):
        state = filled(buffer, data)
        return buffer.extent(state, buffer.get_all(state).ids[np.array([0, -1])])

    extent = extents(steps(np.arange(2**14 + 100)))
    assert (extent.before.tolist(), extent.after.tolist()) == ([0, capacity - 1], [capacity - 1, 0])


def test_overwrite_keeps_what_is_none_and_the_last_row_wins_whole():
    buffer, extras = (
        jxr.SequenceBuffer(8, 2, sampler=jxr.Prioritized()),
        {"memory": np.zeros((3, 2)), "chance": np.ones(3)},
    )
    data = steps([1, 2, 3], truncated=[0, 0, 1]).replace(extras=extras)
    state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], data)), data, priorities=[4, 5, 6])
    before, memory = held(buffer, state), np.arange(12).reshape(3, 2, 2)
    fresh = {"memory": memory, "chance": None}
    state = buffer.overwrite(state, before.ids[[1, 0, 2]], offsets=range(2), extras=fresh, mask=[1, 1, 0])
    after = held(buffer, state)
    assert after.data.extras["memory"][:, 0].tolist() == [[4, 5], [6, 7], [2, 3]]
    assert_same(
        after.replace(data=after.data.replace(extras=after.data.extras | {"memory": before.data.extras["memory"]})),
        before,
    )


def test_overwrite_may_stand_inside_a_loss(state, ids):
    def loss(reward):
        new = BUFFER.overwrite(state, ids[1], reward=reward)
        return jnp.sum(BUFFER.read(new, ids[0], range(3)).data.reward ** 2)

    assert jax.jit(jax.value_and_grad(loss))(5.0) == (1 + 25 + 9, 10)


def test_a_step_of_an_episode_is_overwritten_by_its_offset():
    buffer = EPISODES
    state = buffer.end_episodes(added(buffer, STEPS))
    batch = buffer.sample_steps(state, KEY, DRAWS)
    state = buffer.overwrite(state, batch.ids, offsets=batch.offsets, reward=-batch.data.obs)
    assert held(buffer, state).totals.tolist() == [-6, -50]


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("read", {"offsets": np.arange(3)}, r"offsets: expected leading axes \(7,\) .* pass a range"),
        ("read", {"offsets": 1}, r"offsets: expected leading axes \(7,\)"),
        ("read", {"offsets": np.ones(7)}, "offsets: expected an int or an integer array"),
        ("read", {"offsets": slice(0, 2)}, "offsets: expected a range or an integer array"),
        ("read", {"offsets": range(2), "pad": "wrap"}, "pad: expected one of 'zeros', 'edge'"),
        ("overwrite", {"reward": 1.0}, r"reward: expected shape \(7,\), got shape \(\)"),
        ("overwrite", {"reward": np.ones(7), "offsets": range(2)}, r"reward: expected shape \(7, 2\).* each step"),
        ("overwrite", {"action": np.ones(7)}, "action: expected dtype int32"),
        ("overwrite", {"action": {"x": np.ones(7, int)}}, "action: expected the structure .* None for each part"),
        ("overwrite", {"extras": np.ones(7)}, "extras is unexpected"),
        ("overwrite", {"offsets": range(2), "mask": np.ones(2)}, r"mask: expected shape \(7, 2\)"),
    ],
)
def test_bad_calls(method, options, message, traced, state, ids):
    def call(state):
        return getattr(BUFFER, method)(state, ids, **options)

    with pytest.raises((ValueError, TypeError), match=message):
        (jax.jit(call) if traced else call)(state)
