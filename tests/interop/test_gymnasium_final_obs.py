"""The Gymnasium adapter on environments that reset themselves and leave their final observation in `info`."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv
from tests.interop.hand_stepping import MODES, TASKS, check, row_of, script, through_adapter, undeclared


class Simulator(gymnasium.Env):
    """An environment whose insides are not wrappers."""

    def __init__(self, env):
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.reset, self.step = env.reset, env.step


class ResetsItself(gymnasium.Wrapper):
    def __init__(self, env, key="final_observation"):
        super().__init__(env)
        self.key = key

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, info = self.env.reset()[0], {self.key: obs}
        return obs, reward, terminated, truncated, info


class ResetsTwice(gymnasium.Wrapper):
    """The episodes that `ResetsItself` plays when it is reset after each, with their true last observations."""

    def step(self, action):
        result = self.env.step(action)
        if result[2] or result[3]:
            self.env.reset()
        return result


class Reports(gymnasium.Wrapper):
    """Reports a final observation, and does not reset."""

    def reset(self, **options):
        return self.env.reset(**options)

    def step(self, action):
        obs, *rest, _ = self.env.step(action)
        return obs, *rest, {"final_observation": obs}


class Doubles(gymnasium.Wrapper):
    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs * 2, info

    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs * 2, *rest


@pytest.mark.parametrize(
    ("key", "task"),
    [("final_obs", "both_flags"), ("final_observation", "nested"), ("terminal_observation", "one_step_episodes")],
)
def test_a_single_environment_that_resets_itself(key, task):
    env = ResetsItself(Simulator(TASKS[task]()), key)
    check(GymnasiumEnv(gymnasium.wrappers.RecordEpisodeStatistics(env)), lambda: ResetsTwice(TASKS[task]()))


@pytest.mark.parametrize(("as_list", "task"), [(False, "nested"), (True, "both_flags")])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_of_environments_that_reset_themselves(mode, as_list, task):
    env = SyncVectorEnv([lambda: ResetsItself(Simulator(TASKS[task]()))] * 3, autoreset_mode=mode)
    check(GymnasiumEnv(DictInfoToList(env) if as_list else env), lambda: ResetsTwice(TASKS[task]()))


@pytest.mark.parametrize("wrapper", [gymnasium.wrappers.Autoreset, Reports])
def test_a_single_environment_that_has_not_reset_yet(wrapper):
    check(GymnasiumEnv(wrapper(TASKS["both_flags"]())), TASKS["both_flags"])


class StartsAsIntegers(gymnasium.Env):
    """Episodes of one step, from [0] to [0.5]. With `resets_itself`, the step returns the next episode's [0]."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(1)

    def __init__(self, resets_itself):
        self.resets_itself = resets_itself

    def reset(self, **options):
        return np.int16([0]), {}

    def step(self, action):
        if self.resets_itself:
            return np.int16([0]), 0.0, True, False, {"final_observation": np.array([0.5])}
        return np.array([0.5 + 1e-12]), 0.0, True, False, {}


def test_a_final_observation_is_never_cast_to_a_narrower_dtype():
    envs = GymnasiumEnv(StartsAsIntegers(resets_itself=True))
    envs.reset()
    assert envs.step(0).transition.next_obs.tolist() == [0.5]
    # The vector casts its observations to the float32 of their space, and leaves the final one in float64.
    envs = GymnasiumEnv(SyncVectorEnv([lambda: StartsAsIntegers(resets_itself=False)], autoreset_mode="SameStep"))
    envs.reset()
    assert envs.step([0]).transition.next_obs.tolist() == [[0.5 + 1e-12]]


class Constant(gymnasium.Env):
    """Episodes of one step, whose observations are all `value`, whatever the space declares."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, value):
        self.observation_space, self.value = space, value

    def reset(self, **options):
        return self.value, {}

    def step(self, action):
        return self.value, 0.0, True, False, {}


def test_a_final_observation_in_an_integer_space_is_cast_as_the_others_and_can_be_added():
    def vector(value, wrap=lambda env: env, mode="SameStep"):
        space = spaces.Box(0, 100, (1,), np.int8)
        envs = GymnasiumEnv(SyncVectorEnv([lambda: wrap(Constant(space, np.int64([value])))], autoreset_mode=mode))
        envs.reset()
        return envs

    envs, buffer = vector(300), jxr.TransitionBuffer(8, num_envs=1)
    with pytest.warns(UserWarning, match="^final observation: it came as int64.* int8") as caught:
        step = envs.step([0]).transition
    assert caught[0].filename == __file__
    assert step.obs.tolist() == step.next_obs.tolist() == [[44]]
    jax.eval_shape(lambda: buffer.add(buffer.init(envs.example()), step))
    assert vector(3).step([0]).transition.next_obs.dtype == np.int8
    assert vector(300, Reports, "NextStep").step([0]).transition.next_obs.tolist() == [[44]]


def test_an_observation_that_is_wider_than_its_space_gets_a_warning():
    with pytest.warns(UserWarning, match="^obs: the environment returns float32, but its space declares float16"):
        GymnasiumEnv(Constant(spaces.Box(0, 1, (1,), np.float16), np.float32([1e5]))).reset()
    GymnasiumEnv(Constant(spaces.Box(0, 1, (1,)), np.float64([0.1]))).reset()
    GymnasiumEnv(Constant(spaces.Discrete(2), np.int64(1))).reset()


def test_observation_wrappers_around_autoreset():
    make = TASKS["both_flags"]
    check(GymnasiumEnv(Doubles(gymnasium.wrappers.Autoreset(make()))), lambda: Doubles(make()))


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (gymnasium.wrappers.NormalizeObservation, "NormalizeObservation"),
        (lambda env: gymnasium.wrappers.FrameStackObservation(env, 2), "FrameStackObservation"),
        (lambda env: gymnasium.wrappers.MaxAndSkipObservation(env, 2), "MaxAndSkipObservation"),
        (Doubles, "Doubles"),
        (lambda env: SyncVectorEnv([lambda: Doubles(env)]), "Doubles"),
        (lambda env: SyncVectorEnv([lambda: Doubles(env)], autoreset_mode="SameStep"), "Doubles"),
        (lambda env: gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: env])), "Normalize"),
    ],
)
def test_a_final_observation_that_missed_a_wrapper_is_refused(wrap, name):
    envs = GymnasiumEnv(wrap(ResetsItself(gymnasium.make("CartPole-v1", max_episode_steps=1))))
    envs.reset(seed=0)
    action = [0] if envs.num_envs else 0
    with pytest.raises(ValueError, match=rf"{name}\w* may change observations"):
        envs.step(action)
    with pytest.raises(RuntimeError, match="Call reset first"):
        envs.step(action)


def test_a_vector_wrapper_must_change_the_final_observation_too(monkeypatch):
    make, vector = TASKS["both_flags"], gymnasium.wrappers.vector
    env = SyncVectorEnv([make] * 3, autoreset_mode="SameStep")
    monkeypatch.setitem(env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # left by another environment
    with pytest.raises(ValueError, match="TransformObservation may change observations"):
        check(GymnasiumEnv(vector.TransformObservation(env, lambda obs: obs * 2)), make)


def test_a_vector_that_resets_in_the_same_step_under_an_older_name():
    def older():
        env = undeclared("SameStep")
        step = env.step

        def renamed(action):
            *result, info = step(action)
            return *result, {key.replace("final_obs", "final_observation"): value for key, value in info.items()}

        env.step = renamed
        return env

    check(GymnasiumEnv(older(), autoreset_mode="SameStep"), TASKS["both_flags"])
    with pytest.raises(ValueError, match="contradicts"):
        check(GymnasiumEnv(older(), autoreset_mode="NextStep"), TASKS["both_flags"])


@functools.cache
def gymnax_cartpole():
    """gymnax's wrappers copy the environment, and each copy would compile again."""
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    from gymnax.wrappers.gym import GymnaxToGymWrapper, GymnaxToVectorGymWrapper

    params = params.replace(max_steps_in_episode=14)
    return GymnaxToGymWrapper(env, params), GymnaxToVectorGymWrapper(env, 3, params)


@pytest.fixture
def gymnax_envs():
    with jax.numpy_dtype_promotion("standard"):  # gymnax needs it
        yield gymnax_cartpole()


class FinalObservation(gymnasium.Wrapper):
    def step(self, action):
        _, *rest, info = self.env.step(action)
        return info.pop("final_observation"), *rest, info


def assert_follows_cartpole(steps, scale=1):
    """Gymnasium's CartPole, put in each stored `obs`, reaches the stored `next_obs`."""
    cartpole, ends = gymnasium.make("CartPole-v1").unwrapped, 0
    for step in steps:
        for env in np.ndindex(step.mask.shape):
            if step.mask[env]:
                obs, action, _, next_obs, terminated, truncated = row_of(step, env)
                cartpole.reset()
                cartpole.state = obs / scale
                np.testing.assert_allclose(next_obs / scale, cartpole.step(action)[0], atol=1e-5)
                ends += terminated or truncated
            assert not step.reset[env] or np.abs(step.obs[env]).max() <= 0.05 * scale
    assert ends >= 4


@pytest.mark.parametrize("kind", ["single", "vector", "limited", "mended", *MODES])
def test_the_gym_wrappers_of_gymnax(gymnax_envs, kind):
    single, vector = gymnax_envs
    if kind in MODES:
        env = SyncVectorEnv([lambda: single], autoreset_mode=kind)
    else:
        limited, mended = gymnasium.wrappers.TimeLimit(single, 9), Doubles(FinalObservation(single))
        env = {"single": single, "vector": vector, "limited": limited, "mended": mended}[kind]
    envs = GymnasiumEnv(env)
    steps = through_adapter(envs, script(spaces.Discrete(2), envs.num_envs or 1))
    assert all(step.mask.all() for step in steps) == (kind != "NextStep")
    assert_follows_cartpole(steps, 2 if kind == "mended" else 1)


def test_gymnax_is_refused_where_its_final_observation_is_not_the_true_one(gymnax_envs, monkeypatch):
    class Noisy(gymnasium.Wrapper):
        def step(self, action):
            obs, *rest = self.env.step(action)
            return obs + 0.1, *rest

    single, vector = gymnax_envs
    actions = script(spaces.Discrete(2), 1)
    clipped = gymnasium.wrappers.TransformObservation(single, lambda obs: np.clip(obs, -9, 9), None)
    for env in (Noisy(single), clipped):
        with pytest.raises(ValueError, match=f"{type(env).__name__} may change observations"):
            through_adapter(GymnasiumEnv(env), actions)
    with pytest.raises(ValueError, match="the environment declares"):
        GymnasiumEnv(vector, autoreset_mode="NextStep")
    monkeypatch.setattr(single, "step", lambda action, step=single.step: (*step(action)[:4], {}))  # as before 1.1
    with pytest.raises(ValueError, match=r"gymnax 1\.1 or later"):
        through_adapter(GymnasiumEnv(single), actions)
