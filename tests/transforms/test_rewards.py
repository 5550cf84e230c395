"""RewardNormalizer and EpisodeTracker against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.transforms.helpers import assert_close

STEPS, ENVS = 30, 3
rng = np.random.default_rng(0)
DONE, MASK = rng.random((2, STEPS, ENVS)) < np.array([0.25, 0.7])[:, None, None]
MASK[0] = False
REWARDS = np.where(MASK[..., None], rng.normal(1, 1, (STEPS, ENVS, 2)), np.nan)


def run(subject, state, *inputs):
    def step(state, x):
        return subject.update(state, x[0], done=x[1], mask=x[2]), None

    return jax.lax.scan(step, state, inputs)[0]


def episodes(env):
    """One environment's rewards by episode; the last is open."""
    found = [[]]
    for t in np.flatnonzero(MASK[:, env]):
        found[-1].append(REWARDS[t, env])
        if DONE[t, env]:
            found.append([])
    return found


def test_reward_normalizer_divides_by_the_std_of_the_discounted_return():
    returns = []
    for episode in (episode for env in range(ENVS) for episode in episodes(env)):
        discounted = 0
        for reward in episode:
            discounted = 0.9 * discounted + reward
            returns.append(discounted)
    normalizer = jxr.RewardNormalizer(0.9, num_envs=ENVS, clip=3.0, prior_count=0)
    state = run(normalizer, normalizer.init(np.zeros(2)), REWARDS, DONE, MASK)
    queries = np.array([[[1.0, -2.0], [100.0, -100.0]]])
    assert_close(normalizer.normalize(state, queries), np.clip(queries / np.std(returns, 0), -3, 3))


def test_reward_normalizer_gives_0_while_all_rewards_are_0():
    normalizer = jxr.RewardNormalizer(0.9, prior_count=0)
    assert normalizer.normalize(normalizer.update(normalizer.init(0), 0, done=False), 0) == 0


def test_reward_normalizer_takes_a_count_beyond_int32():
    normalizer = jxr.RewardNormalizer(0.0, prior_count=2**32, clip=np.inf)
    state = normalizer.update(normalizer.init(0.0), 2.0**16, done=False)
    assert_close(normalizer.normalize(state, 1.0), 2**-0.5)


def test_tracker_reports_each_environments_last_finished_episode():
    tracker = jxr.EpisodeTracker(num_envs=ENVS)
    stats = tracker.read(run(tracker, tracker.init(np.zeros(2)), REWARDS, DONE, MASK))
    for env in range(ENVS):
        *finished, _ = episodes(env)
        assert_close(stats.total[env], np.sum(finished[-1], 0))
        assert (stats.length[env], stats.count[env]) == (len(finished[-1]), len(finished))
    with pytest.raises(TypeError, match="unpack"):
        _, _, _ = stats


def test_tracker_keeps_small_rewards_after_a_large_one():
    tracker = jxr.EpisodeTracker()
    state = run(tracker, tracker.init(0), np.array([2**24, 1, 1, 1, 1]), np.arange(5) == 4, None)
    assert tracker.read(state).total == 2**24 + 4


def test_tracker_counts_never_wrap(x64):
    tracker = jxr.EpisodeTracker()
    state = jax.tree.map(lambda leaf: leaf + (2**31 - 1), tracker.init(0.0))
    stats = tracker.read(tracker.update(state, 1.0, done=True))
    assert stats.count == stats.length == (2**31 if x64 else 2**31 - 1)


@pytest.mark.parametrize("make", [jxr.EpisodeTracker, lambda **settings: jxr.RewardNormalizer(0.9, **settings)])
def test_a_wrong_step_raises(make):
    subject, done = make(num_envs=2), [False, True]
    state = subject.init(0.0)
    with pytest.raises(ValueError, match=r"rewards: expected shape \(2,\), got shape \(\)"):
        subject.update(state, 1.0, done=done)
    with pytest.raises(ValueError, match=r"done: expected shape \(2,\)"):
        subject.update(state, jnp.ones(2), done=False)
    with pytest.raises(ValueError, match="mask: expected only 0 or 1"):
        subject.update(state, jnp.ones(2), done=done, mask=[0.5, 1])
    with pytest.raises(ValueError, match="num_envs: the state was made with 2, got None"):
        make().update(state, jnp.ones(2), done=False)
