"""Faults that users met in other replay libraries, each as a small case worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import EXACT, EXAMPLE, KEY, filled, held, steps, with_priorities


def test_truncation_keeps_the_bootstrap_and_termination_wins():
    buffer = jxr.TransitionBuffer(4, gamma=0.5)
    batch = held(buffer, filled(buffer, steps([1, 1, 1], terminated=[0, 1, 1], truncated=[1, 0, 1])))
    assert (batch.data.reward + batch.discount * 10).tolist() == [6, 1, 1]


@pytest.mark.parametrize("compact", [False, True])
def test_the_final_observation_survives_an_autoreset(compact):
    buffer = jxr.TransitionBuffer(8, compact=compact)
    data = held(buffer, filled(buffer, steps([0, 1, 100], truncated=[0, 1, 0]))).data
    assert list(zip(data.obs, data.next_obs, data.truncated, strict=True)) == [
        (0, 1, 0),
        (1, 2, 1),
        (100, 101, 0),
    ]


def test_a_masked_dummy_step_is_not_stored():
    buffer = jxr.TransitionBuffer(8, num_envs=2)
    data = steps(
        [[0, 20], [1, 21], [10, 22]],
        next_obs=[[1, 21], [10, 22], [11, 23]],
        terminated=[[1, 0], [0, 0], [0, 0]],
    )
    batch = jax.device_get(buffer.sample(filled(buffer, data, mask=[[1, 1], [0, 1], [1, 1]]), KEY, 200))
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
    buffer = jxr.TransitionBuffer(4, n_step=3, gamma=0.5)
    first = held(buffer, filled(buffer, steps([1, 2, 100], **{flag: [0, 1, 0]})))[0]
    assert (first.data.reward, first.discount, first.data.next_obs, first.lengths) == (2, discount, 3, 2)


def test_n_step_never_crosses_the_write_head():
    buffer = jxr.TransitionBuffer(4, n_step=3, gamma=0.5)
    batch = held(buffer, filled(buffer, steps([1, 2, 3, 4, 5, 6])))
    assert (batch.data.reward.tolist(), batch.discount.tolist()) == ([6.25, 8], [0.125, 0.125])


def test_frame_stacks_invent_no_transition_and_cross_no_episode():
    buffer = jxr.TransitionBuffer(8, frame_stack=3)
    data = held(buffer, filled(buffer, steps([1, 2, 3, 4], terminated=[0, 0, 0, 1]))).data
    assert data.obs.tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert data.terminated.tolist() == [0, 0, 0, 1]
    data = held(buffer, filled(buffer, steps([1, 2, 7, 8], truncated=[0, 1, 0, 0]))).data
    assert data.obs.tolist() == [[0, 0, 1], [0, 1, 2], [0, 0, 7], [0, 7, 8]]


def test_a_step_kept_only_for_its_frame_has_no_mass():
    buffer = jxr.TransitionBuffer(2, frame_stack=3, sampler=EXACT)
    state = filled(buffer, steps([1, 2, 3, 4]), priorities=[50, 50, 1, 3])
    batch = jax.device_get(buffer.sample(state, KEY, 4))
    assert sorted(batch.data.obs.tolist()) == [[1, 2, 3], [2, 3, 4], [2, 3, 4], [2, 3, 4]]
    assert sorted(batch.probabilities) == [0.25, 0.75, 0.75, 0.75]


def test_one_add_may_exceed_the_capacity():
    buffer = jxr.ItemBuffer(3)
    state = buffer.add(buffer.init(0), np.arange(8))
    assert held(buffer, state).data.tolist() == [5, 6, 7]
    assert held(buffer, buffer.add(state, 8)).data.tolist() == [6, 7, 8]
    assert held(buffer, buffer.add(state, np.arange(3))).data.tolist() == [0, 1, 2]
    assert held(buffer, buffer.add(state, np.arange(0))).data.tolist() == [5, 6, 7]


def test_dtypes_are_kept():
    item, buffer = (np.uint8(255), np.int32(16777217), np.float32(0.5)), jxr.ItemBuffer(1000)
    state = buffer.add(buffer.init(item), item)
    assert [(leaf.dtype, leaf[0]) for leaf in held(buffer, state).data] == [(x.dtype, x) for x in item]
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1000 * (1 + 4 + 4) + 100


def test_sums_do_not_drift():
    buffer, state = with_priorities([1e8, 1, 1, 1])
    ids = held(buffer, state).ids
    state = buffer.update_priorities(state, ids[:1], [1.0])
    assert held(buffer, state).probabilities.tolist() == [0.25] * 4
    rng = np.random.default_rng(0)
    updates = rng.choice(ids, 10_000), 10 ** rng.uniform(-3, 8, 10_000)
    state, _ = jax.lax.scan(lambda state, update: (buffer.update_priorities(state, *update), None), state, updates)
    batch = held(buffer, state)
    np.testing.assert_allclose(batch.probabilities, batch.priorities / batch.priorities.sum(), rtol=1e-6)


def test_no_unwritten_slot_is_drawn_while_filling():
    buffer = jxr.ItemBuffer(65_536, sampler=jxr.Prioritized())

    def step(state, key):
        state = buffer.add(state, jnp.ones(16, int))
        batch = buffer.sample(state, key, 500)
        state = buffer.update_priorities(state, batch.ids, jax.random.normal(key, (500,)))
        return state, jnp.all((batch.data == 1) & (batch.probabilities > 0) & jnp.isfinite(batch.weights))

    assert jax.lax.scan(step, buffer.init(0), jax.random.split(KEY, 1000))[1].all()


def test_an_item_of_zero_priority_is_never_drawn():
    buffer, state = with_priorities([0, 1, 0, 3, 0])
    batch = jax.device_get(buffer.sample(state, KEY, 400))
    assert set(zip(batch.data, batch.probabilities, strict=True)) == {(1, 0.25), (3, 0.75)}
    np.testing.assert_allclose(held(buffer, state).weights, [0, 1, 0, 1 / 3, 0], rtol=1e-6)
    assert buffer.size(state) == 5
    with pytest.raises(jxr.NotEnoughData, match="5 items 0 have a positive priority"):
        buffer.sample(with_priorities([0] * 5)[1], KEY, 400)


@pytest.mark.parametrize(
    ("priorities", "shares", "slots"),
    [
        ([0, 1, 0, 3, 0], [0, 0.25, 0.5, 0.75, 1], [1, 3, 3, 3, 3]),
        ([1, 2, 3, 4, 10], np.array([0.5, 2, 4, 8, 15]) / 20, [0, 1, 2, 3, 4]),
    ],
)
def test_draws_at_the_ends_and_on_boundaries(priorities, shares, slots):
    tree, shares = with_priorities(priorities)[1].sampler.masses, jnp.array(shares, jnp.float32)
    assert tree.descend(shares, shares, jnp.ones((tree.depth, 5))).tolist() == slots


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_leave_a_priority_unchanged(bad):
    buffer, state = with_priorities([1, -2, 3])
    assert held(buffer, state).priorities.tolist() == [1, 2, 3]
    state = buffer.update_priorities(state, held(buffer, state).ids, [bad, 5, bad])
    assert held(buffer, state).priorities.tolist() == [1, 5, 3]
    assert buffer.max_priority(state) == 5


def test_of_duplicate_ids_the_largest_priority_wins():
    buffer, state = with_priorities([1, 1, 1])
    batch = held(buffer, buffer.update_priorities(state, held(buffer, state).ids[[0, 2, 0]], [5, 2, 3]))
    assert (batch.priorities.tolist(), (batch.probabilities * 8).tolist()) == ([5, 1, 2], [5, 1, 2])


def test_a_stale_id_updates_no_newer_item():
    buffer, state = with_priorities([1, 1])
    ids = held(buffer, state).ids
    batch = held(buffer, buffer.update_priorities(buffer.add(state, 2, priorities=1), ids, [9, 3]))
    assert (batch.data.tolist(), batch.probabilities.tolist()) == ([1, 2], [0.75, 0.25])


def test_a_capacity_that_is_no_power_of_two():
    batch = held(*with_priorities([1, 2, 3, 4, 10]))
    np.testing.assert_allclose(batch.probabilities, [0.05, 0.1, 0.15, 0.2, 0.5], rtol=1e-6)


def test_sequences_after_a_wrap_around():
    buffer = jxr.SequenceBuffer(6, 3, boundary="inside", sampler=EXACT)
    state = filled(buffer, steps([10, 11, 12, 13, 20, 21, 22, 23], terminated=[0, 0, 0, 1] * 2))
    assert set(map(tuple, buffer.sample(state, KEY, 50).data.obs.tolist())) == {(20, 21, 22), (21, 22, 23)}


def test_nothing_is_ready_before_an_episode_ends():
    buffer = jxr.EpisodeBuffer(8, 8)
    for state in (buffer.init(EXAMPLE), filled(buffer, steps([1, 2, 3]))):
        assert not buffer.can_sample(state)
        for method in (buffer.sample, buffer.sample_steps):
            with pytest.raises(jxr.NotEnoughData):
                method(state, KEY, 50)
    state = buffer.add(state, steps(4, terminated=True))
    assert set(buffer.sample_steps(state, KEY, 50).data.obs.tolist()) == {1, 2, 3, 4}


def test_summary_counts_finished_episodes():
    buffer = jxr.EpisodeBuffer(8, 8)
    summary = buffer.summary(filled(buffer, steps([1, 2, 3, 4, 5, 6], terminated=[0, 1, 0, 0, 1, 0])))
    assert summary == {"episodes": 2, "steps": 5, "mean_total": 7.5, "mean_length": 2.5, "splits": 0}


def test_a_pytree_with_keys_of_its_own_is_stored():
    class Box:
        def __init__(self, content):
            self.content = content

    key = object()
    jax.tree_util.register_pytree_with_keys(Box, lambda box: ([(key, box.content)], None), lambda _, xs: Box(*xs))
    buffer = jxr.ItemBuffer(1)
    assert buffer.get_all(buffer.add(buffer.init(Box(0)), Box(7))).data.content.tolist() == [7]
