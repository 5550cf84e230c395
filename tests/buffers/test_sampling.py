"""The distributions of the draws."""

import collections
import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import jaxreplay as jxr
from jaxreplay.samplers.integers import below
from jaxreplay.samplers.tree import Tree, mean
from tests.buffers.support import DRAWS, EXACT, EXAMPLE, KEY, added, held, ranked, steps, with_priorities

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "prioritized.json").read_text())
LONGEST = max(len(case["inputs"]["errors"]) for case in REFERENCE)
OBS = np.arange(24).reshape(6, 4)
UNEVEN = np.arange(6)[:, None] < np.array([6, 0, 1, 3])[None]


def assert_distributed(draws, masses):
    """A chi-squared test against a dict of each outcome's mass."""
    counts = collections.Counter(draws)
    assert set(counts) <= set(masses)
    expected = np.array(list(masses.values()), float)
    assert stats.chisquare([counts[x] for x in masses], expected / expected.sum() * counts.total()).pvalue > 1e-4


def many(sample, count):
    return np.asarray(jax.jit(jax.vmap(sample))(np.arange(2 * count, dtype=np.uint32).reshape(count, 2)))


@pytest.mark.parametrize(("recent", "items"), [(None, OBS[UNEVEN]), (2, [16, 20, 2, 7, 11])])
def test_uniform_over_unevenly_filled_environments(recent, items):
    buffer = jxr.TransitionBuffer(24, num_envs=4)
    batch = jax.device_get(buffer.sample(added(buffer, steps(OBS), mask=UNEVEN), KEY, (4, 5000), recent=recent))
    assert_distributed(batch.data.obs.ravel(), dict.fromkeys(items, 1))
    assert_distributed(zip(*batch.data.obs[:2], strict=True), dict.fromkeys(itertools.product(items, items), 1))
    np.testing.assert_allclose(batch.probabilities, 1 / len(items))
    assert (batch.weights == 1).all()


def test_integers_are_unbiased_below_a_large_bound():
    bound = 3 * 2**28  # 32 random bits modulo this would favour the first third
    draws = np.asarray(jax.jit(below, static_argnums=2)(KEY, np.int32(bound), (30_000,)))
    assert_distributed(zip(draws // 2**28, draws % 3, strict=True), dict.fromkeys(np.ndindex(3, 3), 1))


@pytest.mark.parametrize(("size", "shape"), [(6, 3), (4, (2, 2))])
def test_every_ordered_choice_without_replacement_is_equally_likely(size, shape):
    buffer, state = ranked([1] * size, jxr.Uniform())
    draws = many(lambda key: buffer.sample(state, key, shape, replace=False).data.ravel(), 10_000)
    assert_distributed(map(tuple, draws), dict.fromkeys(itertools.permutations(range(size), draws.shape[1]), 1))


def test_without_replacement_batches_repeat_only_when_they_must():
    buffer, state = ranked([1] * 7, jxr.Uniform())
    draws = many(lambda key: buffer.sample(state, key, (3, 3), replace=False).data, 3000)
    assert all(len(set(batches[:2].ravel())) == 6 for batches in draws)
    assert_distributed(map(tuple, draws[:, 2]), dict.fromkeys(itertools.permutations(range(7), 3), 1))
    with pytest.raises(jxr.NotEnoughData, match=r"2 items to draw from.*needs 3"):
        buffer.sample(state, KEY, 3, replace=False, recent=2)
    assert not jax.jit(lambda state: buffer.sample(state, KEY, 8, replace=False).valid.any())(state)


def test_a_long_draw_without_replacement_is_a_permutation():
    buffer, state = with_priorities([1] * 1000, jxr.Uniform())
    assert sorted(buffer.sample(state, KEY, 1000, replace=False).data.tolist()) == list(range(1000))


def test_each_prioritized_row_follows_the_masses():
    buffer = jxr.TransitionBuffer(24, num_envs=4, sampler=jxr.Prioritized(alpha=0.5, epsilon=1.0))
    state = added(buffer, steps(OBS), mask=UNEVEN, priorities=OBS)
    draws = np.asarray(buffer.sample(state, KEY, (10_000, 3)).data.obs)
    for row in draws.T:
        assert_distributed(row, {obs: (obs + 1) ** 0.5 for obs in OBS[UNEVEN]})


def test_each_batch_is_stratified_normalized_and_shuffled():
    buffer, state = with_priorities([1] * 32 + [2] * 16, capacity=1000)
    batch = jax.device_get(buffer.sample(state, KEY, (200, 64), beta=0.5))
    assert (np.sort(batch.data) == np.repeat(np.arange(48), [1] * 32 + [2] * 16)).all()
    np.testing.assert_allclose(batch.weights, np.where(batch.data < 32, 1, 0.5**0.5), rtol=1e-6)
    assert 0.4 < np.mean(np.diff(batch.data) > 0) < 0.6
    # Half of these batches miss the rarest item, so their other rows have the largest weight.
    batch = jax.device_get(
        buffer.sample(with_priorities([1] + [127 / 47] * 47, capacity=1000)[1], KEY, (200, 64), beta=0.5)
    )
    assert 0 < (batch.data == 0).any(1).sum() < 200
    assert (batch.weights.max(1) == 1).all()


def test_low_levels_of_a_deep_tree_get_fresh_bits():
    # The last 16 of 4^11 slots share a millionth of the mass, which one float32 cannot resolve.
    leaves, tree = np.zeros(4**11, np.float32), Tree.empty(4**11, 0.0, mean)
    leaves[0], leaves[-16:] = 1, 2.0**-24
    low, draws = (
        np.full(8000, 1 - 2.0**-21, np.float32),
        np.random.default_rng(0).random((tree.depth, 8000), np.float32),
    )
    slots = jax.jit(lambda leaves, *walk: tree.grown_from(leaves).descend(*walk))(leaves, low, np.ones_like(low), draws)
    assert_distributed(slots.tolist(), dict.fromkeys(range(4**11 - 8, 4**11), 1))


@pytest.mark.parametrize("scale", [1e38, 1e-30])
def test_extreme_priorities_keep_their_odds(scale):
    buffer, state = with_priorities(np.array([1] * 40 + [3] * 8) * scale, capacity=1000)
    batch = jax.device_get(buffer.sample(state, KEY, (200, 64), beta=0.5))[0]
    assert np.bincount(batch.data).tolist() == [1] * 40 + [3] * 8
    np.testing.assert_allclose(batch.probabilities, np.where(batch.data < 40, 1 / 64, 3 / 64), rtol=1e-5)


def test_a_tiny_priority_does_not_vanish_from_the_tree():
    buffer, state = ranked([0, 2e-38, 0])
    batch = jax.device_get(buffer.sample(state, KEY, DRAWS))
    assert set(zip(batch.data, batch.probabilities, strict=True)) == {(1, 1)}


def test_masses_beyond_float32_stay_finite():
    buffer, state = ranked([3e38, 3e38, 1e-30, 1], jxr.Prioritized(2.0, 1.0, 0.0))
    batch = held(buffer, state)
    assert batch.probabilities[:2].tolist() == [0.5, 0.5]
    assert np.isfinite(batch.weights).all()


@pytest.mark.parametrize("case", REFERENCE)
def test_reference_values(case):
    buffer, errors = jxr.ItemBuffer(LONGEST, sampler=jxr.Prioritized(**case["config"])), case["inputs"]["errors"]
    items = np.arange(LONGEST)
    batch = held(
        buffer, buffer.add(buffer.init(0), items, mask=items < len(errors), priorities=np.resize(errors, LONGEST))
    )
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(getattr(batch, name), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("recent", "expected"), [(6, [0, 2, 4, 6, 1]), (2, [4, 6, 1])])
def test_steps_of_episodes_are_uniform_whatever_the_sampler(recent, expected):
    buffer, obs = jxr.EpisodeBuffer(12, 5, num_envs=2, sampler=EXACT), np.arange(10).reshape(5, 2)
    state = added(buffer, steps(obs, terminated=np.isin(obs, [0, 1, 6])), priorities=obs)
    assert_distributed(
        buffer.sample_steps(state, KEY, 5000, recent=recent).data.obs.tolist(), dict.fromkeys(expected, 1)
    )


def test_n_step_targets_equal_n_step_returns():
    rng, buffer = np.random.default_rng(0), jxr.TransitionBuffer(60, n_step=4, gamma=0.9, num_envs=2)
    terminated, truncated = rng.random((2, 30, 2)) < 0.15
    data = steps(
        rng.integers(9, size=(30, 2)),
        reward=rng.normal(size=(30, 2)),
        terminated=terminated,
        truncated=truncated,
    )
    batch = jax.device_get(buffer.get_all(buffer.end_episodes(added(buffer, data))))
    flags = {"terminated": terminated, "truncated": truncated}
    expected = jxr.n_step_returns(data.reward, np.sin(data.next_obs), **flags, gamma=0.9, n=4, time_axis=0)
    np.testing.assert_allclose(batch.data.reward + batch.discount * np.sin(batch.data.next_obs), expected, atol=1e-5)


def test_many_environments_are_drawn_alike_whether_or_not_they_are_in_step():
    buffer, obs = jxr.TransitionBuffer(32, num_envs=16), np.arange(48).reshape(3, 16)
    one_out = obs % 16 != 5
    sample = jax.jit(lambda state: buffer.sample(state, KEY, 4000))
    assert not sample(buffer.init(EXAMPLE)).valid.any()
    for mask, items in [(obs >= 0, range(16, 48)), (obs < 21, range(21)), (one_out, obs[1:][one_out[1:]])]:
        drawn = sample(added(buffer, steps(obs), mask=mask)).data.obs
        assert_distributed(drawn.tolist(), dict.fromkeys(items, 1))
