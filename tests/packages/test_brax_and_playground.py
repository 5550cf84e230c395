"""The adapters on the real packages: what a buffer holds is what the raw environment does, stepped by hand."""

import copy

import jax
import numpy as np
import pytest
from brax import envs as brax
from mujoco_playground import registry, wrapper

import jaxreplay as jxr
from jaxreplay.interop.brax import from_brax
from jaxreplay.interop.playground import from_playground

KEY, NUM_ENVS = jax.random.key(0), 2


class KeepsItsKey(wrapper.Wrapper):
    """Tells which key began the episode, so that the test can begin the same one."""

    def reset(self, rng):
        state = self.env.reset(rng)
        state.info["first_key"] = jax.random.key_data(rng)
        return state


def collect(envs, actions):
    """The steps as a buffer gives them back, and the key that began each one's episode."""
    buffer = jxr.TransitionBuffer(NUM_ENVS * len(actions), num_envs=NUM_ENVS)

    def one(carry, x):
        state, step = envs.step(carry[0], *x)
        return (state, buffer.add(carry[1], step)), carry[0].env_state.info["first_key"]

    start = envs.reset(KEY), buffer.init(envs.example(actions[0, 0]))
    run = jax.jit(lambda start, xs: jax.lax.scan(one, start, xs), donate_argnums=0)
    (_, replay), keys = run(start, (jax.random.split(KEY, len(actions)), actions))
    return jax.device_get((buffer.history(replay).data, keys))


def check(envs, raws, actions, limit, repeat=1):
    """Steps each environment's raw twin by hand, and returns the stored steps."""
    data, keys = collect(envs, actions)
    compiled = {id(raw): (jax.jit(raw.reset), jax.jit(raw.step)) for raw in raws}
    for env, raw in enumerate(raws):
        (reset, step), state = compiled[id(raw)], None
        for t, action in enumerate(actions[:, env]):
            if state is None:
                state, elapsed = reset(jax.random.wrap_key_data(keys[t, env])), 0
            obs, reward = state.obs, 0.0
            for _ in range(repeat):
                state = step(state, action)
                reward, elapsed = reward + state.reward, elapsed + 1
                if state.done:
                    break
            terminated, truncated = bool(state.done), not state.done and elapsed >= limit
            expected = jxr.Transition(obs, action, reward, state.obs, terminated=terminated, truncated=truncated)
            for got, wanted in zip(jax.tree.leaves(data), jax.tree.leaves(expected), strict=True):
                # A batch rounds differently from a single environment.
                np.testing.assert_allclose(got[t, env], wanted, rtol=1e-3, atol=1e-4)
            state = None if terminated or truncated else state
    assert data.truncated[:, 0].sum() >= 2
    assert len(np.unique(keys[:, 0], axis=0)) > 1
    return data


def pushes(steps):
    """The first environment is all but left alone, and the second is pushed hard."""
    return (np.random.default_rng(0).uniform(0.5, 1, (steps, NUM_ENVS, 1)) * [[0.01], [1]]).astype(np.float32)


def with_gears(model, name):
    """Two models whose motors differ, as a `randomization_fn` gives them and one by one."""
    gear = model.actuator_gear if name == "actuator_gear" else model.actuator.gear
    batch = model.tree_replace({name: np.stack([gear, gear / 2])})
    in_axes = jax.tree.map(lambda _: None, model).tree_replace({name: 0})
    return (batch, in_axes), [model, model.tree_replace({name: gear / 2})]


def test_brax():
    env = brax.get_environment("inverted_pendulum")
    envs = from_brax(KeepsItsKey(env), num_envs=NUM_ENVS, episode_length=8)
    assert check(envs, [env, env], pushes(26), limit=8).terminated[:, 1].sum() >= 2


def test_brax_with_repeats_a_pool_and_models_of_their_own():
    env = brax.get_environment("inverted_pendulum", backend="spring")
    randomized, models = with_gears(env.sys, "actuator.gear")
    raws = [copy.copy(env) for _ in models]
    for raw, model in zip(raws, models, strict=True):
        raw.sys = model
    settings = {"episode_length": 11, "action_repeat": 3, "pool": 3, "randomization_fn": lambda _: randomized}
    envs = from_brax(KeepsItsKey(env), num_envs=NUM_ENVS, **settings)
    assert check(envs, raws, pushes(22), limit=11, repeat=3).terminated[:, 1].sum() >= 2


def cartpole(impl, **config):
    return registry.load("CartpoleBalance", config_overrides={"impl": impl, "episode_length": 6, **config})


@pytest.mark.parametrize(("impl", "pool"), [("jax", None), ("warp", None), ("warp", 3)])
def test_playground(impl, pool):
    # Warp's contacts belong to no one environment, though here there are as many of them as environments.
    env = cartpole(impl, action_repeat=2, naconmax=NUM_ENVS)
    envs = from_playground(KeepsItsKey(env), num_envs=NUM_ENVS, pool=pool)
    check(envs, [env, env], pushes(16), limit=6, repeat=2)


def test_playground_with_models_of_their_own():
    env, raws = cartpole("jax"), [cartpole("jax"), cartpole("jax")]
    randomized, models = with_gears(env.mjx_model, "actuator_gear")
    for raw, model in zip(raws, models, strict=True):
        raw._mjx_model = model
    check(
        from_playground(KeepsItsKey(env), num_envs=NUM_ENVS, randomization_fn=lambda _: randomized), raws, pushes(14), 6
    )


def test_the_training_wrappers_are_refused():
    for settings in ({}, {"auto_reset": False}, {"auto_reset": False, "episode_length": None, "batch_size": 2}):
        with pytest.raises(ValueError, match="expected a raw environment"):
            from_brax(brax.create("inverted_pendulum", **settings))
    with pytest.raises(ValueError, match="got one in BraxAutoResetWrapper"):
        from_playground(wrapper.wrap_for_brax_training(cartpole("jax"), full_reset=True))
