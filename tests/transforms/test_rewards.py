"""RewardNormalizer and EpisodeTracker against plain loops."""

import dataclasses
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from tests.transforms.helpers import assert_close, mesh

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


def test_max_return_bounds_the_largest_return_seen():
    normalizer = jxr.RewardNormalizer(0.5, num_envs=ENVS, prior_count=0, max_return=0.5)
    state = normalizer.init(np.zeros(2))
    rewards = np.array([[-4, 1], [np.inf, np.nan], [99, 99]])
    for _ in range(2):  # The first environment's returns are -4 and -6, and 1 and 1.5. The others' do not count.
        state = normalizer.update(state, rewards, done=np.zeros(ENVS), mask=[1, 1, 0])
    queries = np.array([[[-6.0, 1.5], [0.0, 0.0]]])
    assert_close(normalizer.normalize(state, queries), np.array([[[-0.5, 0.5], [0, 0]]]))
    # Their standard deviations are 1 and 0.25, and these take over where the bound is loose.
    loose = dataclasses.replace(normalizer, max_return=100.0)
    assert_close(loose.normalize(state, queries), np.array([[[-6, 6], [0, 0]]]))
    with pytest.raises(ValueError, match="max_return: the state was made without one"):
        normalizer.normalize(dataclasses.replace(normalizer, max_return=None).init(np.zeros(2)), queries)


def test_only_max_return_adds_a_field_to_what_is_saved(tmp_path):
    plain, bounded = jxr.RewardNormalizer(0.5), jxr.RewardNormalizer(0.5, max_return=1.0)
    assert list(flax.serialization.to_state_dict(plain.init(0.0))) == ["returns", "moments", "dropped"]
    released = object.__new__(jxr.RewardNormalizer)  # as pickle rebuilds one that had no max_return
    vars(released).update(gamma=0.5, num_envs=None, clip=10.0, prior_count=1.0)
    assert (released, released.normalize(plain.init(0.0), 2.0)) == (plain, 2)

    state, like = bounded.update(bounded.init(0.0), 8.0, done=False), bounded.init(0.0)
    jxr.save(tmp_path, state)
    from_flax = flax.serialization.from_bytes(like, flax.serialization.to_bytes(state))
    for copy in (jxr.load(tmp_path, like), from_flax, pickle.loads(pickle.dumps(state))):
        assert bounded.normalize(copy, 8.0) == 1
    with pytest.raises(ValueError, match=r"the saved \.largest is not in like"):
        jxr.load(tmp_path, plain.init(0.0))
    assert plain.normalize(state, 8.0) == dataclasses.replace(bounded, max_return=np.inf).normalize(state, 8.0)


@pytest.mark.parametrize(("max_return", "expected"), [(None, 5 / 5**0.5), (1.0, 5 / 6)])
def test_devices_share_one_scale(max_return, expected):
    normalizer = jxr.RewardNormalizer(0.5, num_envs=2, prior_count=0, max_return=max_return)

    def scaled(rewards):
        return normalizer.normalize(normalizer.update(normalizer.init(0.0), rewards, done=[0, 0], axis_name="d"), 5.0)

    # With out_specs=P(), shard_map itself checks that all devices give the same.
    pooled = jax.jit(jax.shard_map(scaled, mesh=mesh(), in_specs=P("d"), out_specs=P()))
    assert_close(pooled(np.float32([0, 2, 4, 6] * 2)), expected)


def test_a_return_does_not_outlive_a_reset():
    normalizer = jxr.RewardNormalizer(0.5, prior_count=0)
    state = normalizer.update(normalizer.update(normalizer.init(0.0), 4.0, done=False), 4.0, done=False)
    for mask, expected in [(None, 1.2247449), (True, 1.2247449), (False, 2.4494897)]:
        after = normalizer.update(normalizer.end_episodes(state, mask), 2.0, done=False)
        assert_close(normalizer.normalize(after, 2.0), expected)


def test_the_tracker_forgets_and_does_not_report_an_episode_that_was_reset():
    tracker, rewards = jxr.EpisodeTracker(num_envs=ENVS), np.ones((ENVS, 2))
    state = tracker.update(tracker.init(np.zeros(2)), rewards, done=[0, 0, 1])
    state = tracker.end_episodes(state, [True, False, True])
    assert tracker.read(state).count.tolist() == [0, 0, 1]
    stats = tracker.read(tracker.update(state, 2 * rewards, done=[1, 1, 0]))
    assert (stats.total[:, 0].tolist(), stats.length.tolist()) == ([2, 3, 1], [1, 2, 1])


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
    state = jax.tree.map(lambda leaf: np.full_like(leaf, 2**31 - 1), tracker.init(0.0))
    stats = tracker.read(tracker.update(state, 1.0, done=True))
    assert stats.count.item() == stats.length.item() == (2**31 if x64 else 2**31 - 1)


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
    with pytest.raises(ValueError, match=r"mask: expected shape \(2,\)"):
        subject.end_episodes(state, True)
    with pytest.raises(ValueError, match="num_envs: the state was made with 2, got None"):
        make().end_episodes(state)
