"""Environments for the Gymnasium adapter's tests, and their steps when one is stepped by hand."""

import collections
import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

MODES, STEPS, SEED = ["NextStep", "SameStep", "Disabled"], 60, 5


def nested():
    """Observations in nested `OrderedDict`s, with a Python int, and a list where the space has a tuple."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=14)
    half = spaces.Box(-np.inf, np.inf, (2,))
    space = spaces.Dict(pole=spaces.Dict(state=half, side=spaces.Discrete(2)), cart=spaces.Tuple([half]))

    def split(obs):
        return collections.OrderedDict(
            pole=collections.OrderedDict(state=obs[2:], side=int(obs[2] > 0)), cart=[obs[:2]]
        )

    return gymnasium.wrappers.TransformObservation(env, split, space)


TASKS = {
    "both_flags": functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=14),
    "continuous": functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7),
    "one_step_episodes": functools.partial(gymnasium.make, "Blackjack-v1"),
    "actions_as_keys": functools.partial(gymnasium.make, "FrozenLake-v1"),
    "nested": nested,
}


def script(space, num_envs):
    """`[num_envs, STEPS + 1]` actions."""
    space.seed(0)
    return np.array([[space.sample() for _ in range(STEPS + 1)] for _ in range(num_envs)])


def by_hand(env, seed, actions):
    rows, (obs, _) = [], env.reset(seed=seed)
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return rows


def through_adapter(envs, actions):
    """The steps in which each environment takes its `actions` in order, given as JAX arrays."""
    steps, taken = [], np.zeros(len(actions), int)
    obs, _ = envs.reset(seed=SEED)
    for _ in range(STEPS):
        action = actions[np.arange(len(actions)), taken]
        steps.append(step := envs.step(jnp.asarray(action if envs.num_envs else action[0])))
        np.testing.assert_equal(step.transition.obs, obs)
        obs, taken = step.obs, taken + step.mask
    envs.env.close()
    return steps


def assert_gives(envs, steps, expected):
    """Each environment's unmasked steps are the `expected` rows. Reading them only now shows a reused array."""
    for index, rows in enumerate(expected):
        env = index if envs.num_envs else ()
        masks, resets = (np.array([getattr(step, name)[env] for step in steps]) for name in ("mask", "reset"))
        taken = [row_of(step, env) for step in steps if step.mask[env]]
        ended = np.array([terminated or truncated for *_, terminated, truncated in taken])
        assert ended.sum() >= 2
        assert len(taken) >= STEPS - ended.sum()
        for t, (got, row) in enumerate(zip(taken, rows, strict=False)):
            row = jax.tree.map(dict_of, row, is_leaf=lambda x: isinstance(x, dict))
            for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(row), strict=True):
                assert np.array_equal(ours, np.asarray(theirs, ours.dtype)), (index, t)
        # A step starts an episode exactly when the call before it reported a reset.
        assert (resets[:-1][masks[1:]] == ended[:-1]).all()


def row_of(step, env=()):
    """One environment's step, as `by_hand` lists it."""
    data = jax.tree.map(lambda leaf: leaf[env], step.transition)
    return data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated


def dict_of(value):
    return {key: dict_of(part) for key, part in value.items()} if isinstance(value, dict) else value


def check(envs, make):
    actions = script(make().action_space, envs.num_envs or 1)
    expected = [by_hand(make(), SEED + env, row) for env, row in enumerate(actions)]
    assert_gives(envs, through_adapter(envs, actions), expected)
    return expected


def undeclared(mode):
    env, inner = VectorEnv(), SyncVectorEnv([TASKS["both_flags"]] * 3, autoreset_mode=mode)
    for name in ("num_envs", "single_observation_space", "single_action_space", "reset", "step"):
        setattr(env, name, getattr(inner, name))
    return env
