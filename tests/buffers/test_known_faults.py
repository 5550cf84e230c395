"""Faults that users met in other replay libraries, each as a small case worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import (
    DRAWS,
    EPISODES,
    EXACT,
    EXAMPLE,
    ITEMS,
    KEY,
    ONE_STEP,
    STACKED,
    THREE_STEP,
    TWO_ENVS,
    added,
    held,
    ranked,
    steps,
    with_priorities,
)


def test_truncation_keeps_the_bootstrap_and_termination_wins():
    buffer = ONE_STEP
    batch = held(buffer, added(buffer, steps([1, 1, 1], terminated=[0, 1, 1], truncated=[1, 0, 1])))
    assert (batch.data.reward + batch.discount * 10).tolist() == [6, 1, 1]


@pytest.mark.parametrize("compact", [False, True])
def test_the_final_observation_survives_an_autoreset(compact):
    buffer = jxr.TransitionBuffer(8, compact=compact)
    data = held(buffer, added(buffer, steps([0, 1, 100], truncated=[0, 1, 0]))).data
    assert list(zip(data.obs, data.next_obs, data.truncated, strict=True)) == [
        (0, 1, 0),
        (1, 2, 1),
        (100, 101, 0),
    ]


def test_a_masked_dummy_step_is_not_stored():
    buffer = TWO_ENVS
    data = steps(
        [[0, 20], [1, 21], [10, 22]],
        next_obs=[[1, 21], [10, 22], [11, 23]],
        terminated=[[1, 0], [0, 0], [0, 0]],
    )
    batch = jax.device_get(buffer.sample(added(buffer, data, mask=[[1, 1], [0, 1], [1, 1]]), KEY, DRAWS))
    assert set(zip(batch.data.obs, batch.data.next_obs, strict=True)) == {
        (0, 1),
        (10, 11),
        (20, 21),
        (21, 22),
        (22, 23),
    }
    np.testing.assert_allclose(batch.probabilities, 0.2)


@pytest.mark.parametrize(("flag", "discount"), [("terminated", 0), ("truncated", 0.25)])
def test_n_step_stops_at_an_episode_end(flag, discount):
    buffer = THREE_STEP
    first = held(buffer, added(buffer, steps([1, 2, 100], **{flag: [0, 1, 0]})))[0]
    assert (first.data.reward, first.discount, first.data.next_obs, first.lengths) == (2, discount, 3, 2)


def test_n_step_never_crosses_the_write_head():
    buffer = THREE_STEP
    batch = held(buffer, added(buffer, steps(np.arange(1, 11))))
    assert (batch.data.reward.tolist(), batch.discount.tolist()) == ([6.25, 8, 9.75, 11.5, 13.25, 15], [0.125] * 6)


def test_frame_stacks_invent_no_transition_and_cross_no_episode():
    buffer = STACKED
    data = held(buffer, added(buffer, steps([1, 2, 3, 4], terminated=[0, 0, 0, 1]))).data
    assert data.obs.tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert data.terminated.tolist() == [0, 0, 0, 1]
    data = held(buffer, added(buffer, steps([1, 2, 7, 8], truncated=[0, 1, 0, 0]))).data
    assert data.obs.tolist() == [[0, 0, 1], [0, 1, 2], [0, 0, 7], [0, 7, 8]]


def test_a_step_kept_only_for_its_frame_has_no_mass():
    buffer = jxr.TransitionBuffer(2, frame_stack=3, sampler=EXACT)
    batch = held(buffer, added(buffer, steps([1, 2, 3, 4]), priorities=[50, 50, 1, 3]))
    assert (batch.data.obs.tolist(), batch.probabilities.tolist()) == ([[1, 2, 3], [2, 3, 4]], [0.25, 0.75])


def test_one_add_may_exceed_the_capacity():
    state = ITEMS.add(ITEMS.init(0), np.arange(19))
    assert held(ITEMS, state).data.tolist() == [*range(11, 19)]
    assert held(ITEMS, ITEMS.add(state, 19)).data.tolist() == [*range(12, 20)]
    assert held(ITEMS, ITEMS.add(state, np.arange(8))).data.tolist() == [*range(8)]
    assert held(ITEMS, ITEMS.add(state, np.arange(0))).data.tolist() == [*range(11, 19)]


def test_dtypes_are_kept():
    item, buffer = (np.uint8(255), np.int32(16777217), np.float32(0.5)), jxr.ItemBuffer(1000)
    state = buffer.add(buffer.init(item), item)
    assert [(leaf.dtype, leaf[0]) for leaf in held(buffer, state).data] == [(x.dtype, x) for x in item]
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1000 * (1 + 4 + 4) + 100


def test_sums_do_not_drift():
    buffer, state = ranked([1e8, 1, 1, 1])
    ids = held(buffer, state).ids
    state = buffer.update_priorities(state, ids[[0, 0, 0]], [1, 1, 1])
    assert held(buffer, state).probabilities.tolist() == [0.25] * 4
    rng = np.random.default_rng(0)
    for _ in range(300):
        state = buffer.update_priorities(state, rng.choice(ids, 3), 10 ** rng.uniform(-3, 8, 3))
    batch = held(buffer, state)
    np.testing.assert_allclose(batch.probabilities, batch.priorities / batch.priorities.sum(), rtol=1e-6)


def test_no_unwritten_slot_is_drawn_while_filling():
    buffer = jxr.ItemBuffer(65_536, sampler=jxr.Prioritized())

    def step(state, key):
        state = buffer.add(state, jnp.ones(80, int))
        batch = buffer.sample(state, key, 500)
        state = buffer.update_priorities(state, batch.ids, jnp.sin(batch.ids.astype(float)))
        return state, jnp.all((batch.data == 1) & (batch.probabilities > 0) & jnp.isfinite(batch.weights))

    assert jax.lax.scan(step, buffer.init(0), np.arange(400, dtype=np.uint32).reshape(-1, 2))[1].all()


def test_an_item_of_zero_priority_is_never_drawn():
    buffer, state = ranked([0, 1, 0, 3, 0])
    batch = jax.device_get(buffer.sample(state, KEY, DRAWS))
    assert set(zip(batch.data, batch.probabilities, strict=True)) == {(1, 0.25), (3, 0.75)}
    np.testing.assert_allclose(held(buffer, state).weights, [0, 1, 0, 1 / 3, 0], rtol=1e-6)
    assert buffer.size(state) == 5
    with pytest.raises(jxr.NotEnoughData, match="5 items 0 have a positive priority"):
        buffer.sample(ranked([0] * 5)[1], KEY, DRAWS)


@pytest.mark.parametrize(
    ("priorities", "shares", "slots"),
    [
        ([0, 1, 0, 3, 0], [0, 0.25, 0.5, 0.75, 1], [1, 3, 3, 3, 3]),
        ([1, 2, 3, 4, 10], np.array([0.5, 2, 4, 8, 15]) / 20, [0, 1, 2, 3, 4]),
    ],
)
def test_draws_at_the_ends_and_on_boundaries(priorities, shares, slots):
    tree, shares = ranked(priorities)[1].sampler.masses, jnp.array(shares, jnp.float32)
    assert tree.descend(shares, shares, jnp.ones((tree.depth, 5))).tolist() == slots


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_leave_a_priority_unchanged(bad):
    buffer, state = ranked([1, -2, 3])
    assert held(buffer, state).priorities.tolist() == [1, 2, 3]
    state = buffer.update_priorities(state, held(buffer, state).ids, [bad, 5, bad])
    assert held(buffer, state).priorities.tolist() == [1, 5, 3]
    assert buffer.max_priority(state) == 5


def test_of_duplicate_ids_the_largest_priority_wins():
    buffer, state = ranked([1, 1, 1])
    batch = held(buffer, buffer.update_priorities(state, held(buffer, state).ids[[0, 2, 0]], [5, 2, 3]))
    assert (batch.priorities.tolist(), (batch.probabilities * 8).tolist()) == ([5, 1, 2], [5, 1, 2])


def test_a_stale_id_updates_no_newer_item():
    buffer, state = ranked([1] * 8)
    ids = held(buffer, state).ids[:3]
    state = buffer.extend(state, np.arange(8, 16), mask=np.arange(8) < 1, priorities=np.ones(8))
    batch = held(buffer, buffer.update_priorities(state, ids, [50, 9, 1]))
    assert (batch.data.tolist(), (16 * batch.probabilities).tolist()) == ([*range(1, 9)], [9] + [1] * 7)


def test_a_capacity_that_is_no_power_of_two():
    batch = held(*with_priorities([1, 2, 3, 4, 10]))
    np.testing.assert_allclose(batch.probabilities, [0.05, 0.1, 0.15, 0.2, 0.5], rtol=1e-6)


def test_sequences_after_a_wrap_around():
    buffer = jxr.SequenceBuffer(6, 3, boundary="inside", sampler=EXACT)
    batch = held(buffer, added(buffer, steps([10, 11, 12, 13, 20, 21, 22, 23], terminated=[0, 0, 0, 1] * 2)))
    assert (batch.data.obs.tolist(), batch.probabilities.tolist()) == ([[20, 21, 22], [21, 22, 23]], [0.5, 0.5])


def test_nothing_is_ready_before_an_episode_ends():
    buffer = EPISODES
    for state in (buffer.init(EXAMPLE), added(buffer, steps([1, 2, 3]))):
        assert not buffer.can_sample(state)
        for method in (buffer.sample, buffer.sample_steps):
            with pytest.raises(jxr.NotEnoughData):
                method(state, KEY, DRAWS)
    state = buffer.add(state, steps(4, terminated=True))
    assert set(buffer.sample_steps(state, KEY, DRAWS).data.obs.tolist()) == {1, 2, 3, 4}


def test_summary_counts_finished_episodes():
    buffer = EPISODES
    summary = buffer.summary(added(buffer, steps([1, 2, 3, 4, 5, 6], terminated=[0, 1, 0, 0, 1, 0])))
    assert summary == {"episodes": 2, "steps": 5, "mean_total": 7.5, "mean_length": 2.5, "splits": 0}


def test_a_pytree_with_keys_of_its_own_is_stored():
    class Box:
        def __init__(self, content):
            self.content = content

    key = object()
    jax.tree_util.register_pytree_with_keys(Box, lambda box: ([(key, box.content)], None), lambda _, xs: Box(*xs))
    buffer = jxr.ItemBuffer(1)
    assert buffer.get_all(buffer.add(buffer.init(Box(0)), Box(7))).data.content.tolist() == [7]
