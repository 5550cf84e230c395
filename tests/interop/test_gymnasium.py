"""The Gymnasium adapter on real environments: every mode stores what one environment, stepped by hand, gives."""

import collections
import functools
import importlib
import re
import sys
import types
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv, to_space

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


def assert_stores(envs, steps, expected):
    """Adds only now, so an array that the environment has reused since would show."""
    replay = jxr.Stateful(jxr.TransitionBuffer(STEPS * len(expected), num_envs=envs.num_envs))
    replay.init(envs.example())
    for step in steps:
        replay.add(step.transition, mask=step.mask)
    history = jax.device_get(replay.history())
    masks, resets = (np.reshape([getattr(step, name) for step in steps], (STEPS, -1)) for name in ("mask", "reset"))
    for env, rows in enumerate(expected):
        held = history[:, env] if envs.num_envs else history
        data = held[held.valid].data
        ended = data.terminated | data.truncated
        assert ended.sum() >= 2
        assert len(ended) == masks[:, env].sum() >= STEPS - ended.sum()
        for t, row in enumerate(rows[: len(ended)]):
            got = jax.tree.map(lambda leaf, t=t: leaf[t], data)
            got = got.obs, got.action, got.reward, got.next_obs, got.terminated, got.truncated
            row = jax.tree.map(dict_of, row, is_leaf=lambda x: isinstance(x, dict))
            for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(row), strict=True):
                assert np.array_equal(ours, np.asarray(theirs, ours.dtype)), (env, t)
        # A stored step starts an episode exactly when the call before it reported a reset.
        assert (resets[:-1, env][masks[1:, env]] == ended[:-1]).all()


def row_of(step, env=()):
    """One environment's step, as `by_hand` lists it."""
    data = jax.tree.map(lambda leaf: leaf[env], step.transition)
    return data.obs, data.action, data.reward, data.next_obs, data.terminated, data.truncated


def dict_of(value):
    return {key: dict_of(part) for key, part in value.items()} if isinstance(value, dict) else value


def check(envs, make):
    actions = script(make().action_space, envs.num_envs or 1)
    expected = [by_hand(make(), SEED + env, row) for env, row in enumerate(actions)]
    assert_stores(envs, through_adapter(envs, actions), expected)
    return expected


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_stores_what_hand_stepping_gives(mode, task):
    expected = check(GymnasiumEnv(SyncVectorEnv([TASKS[task]] * 3, copy=False, autoreset_mode=mode)), TASKS[task])
    if task == "both_flags":
        assert {(True, False), (False, True)} <= {row[4:] for rows in expected for row in rows}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_a_single_environment(task):
    check(GymnasiumEnv(TASKS[task]()), TASKS[task])


@pytest.mark.parametrize("mode", MODES)
def test_worker_processes_that_share_their_memory(mode):
    make = TASKS["both_flags"]
    check(GymnasiumEnv(AsyncVectorEnv([make] * 2, copy=False, context="spawn", autoreset_mode=mode)), make)


def test_a_reset_that_a_worker_would_repeat_is_refused():
    make = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=1)
    envs = GymnasiumEnv(AsyncVectorEnv([make], shared_memory=False, context="spawn"))
    envs.reset()
    envs.step([0])
    with pytest.raises(RuntimeError, match="shared_memory=False"):
        envs.reset()
    envs.env.close()


def test_a_single_environment_that_reuses_and_changes_arrays():
    class InPlace(gymnasium.Wrapper):
        out = np.zeros(3, np.float32)

        def reset(self, **options):
            self.out[:], info = self.env.reset(**options)
            return self.out, info

        def step(self, action):
            self.out[:], *rest = self.env.step(action)
            action[:] = 0
            return self.out, *rest

    check(GymnasiumEnv(InPlace(TASKS["continuous"]())), TASKS["continuous"])


def test_a_partial_reset_leaves_the_other_observations_alone():
    rng, env = np.random.default_rng(0), SyncVectorEnv([TASKS["both_flags"]] * 3, autoreset_mode="Disabled")
    envs = GymnasiumEnv(gymnasium.wrappers.vector.TransformObservation(env, lambda obs: obs + rng.random()))
    steps = through_adapter(envs, script(env.single_action_space, 3))
    assert any(0 < step.reset.sum() < 3 for step in steps)
    for step in steps:
        assert ((step.obs == step.transition.next_obs).all(-1) == ~step.reset).all()
        assert (step.reset_info is not None) == step.reset.any()


def test_the_native_cartpole_has_no_step_across_a_reset():
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=14))
    steps = through_adapter(envs, script(envs.env.single_action_space, 3))
    assert not all(step.mask.all() for step in steps)
    for step in steps:
        obs, next_obs = step.transition.obs, step.transition.next_obs
        # The cart moves by its velocity for 0.02 s.
        assert (np.isclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6) == step.mask).all()


def atari(num_envs, *, made=True, **options):
    ale_py = pytest.importorskip("ale_py")
    gymnasium.register_envs(ale_py)
    # With long steps, games are lost soon and at different times.
    options = {"frameskip": 32, "max_num_frames_per_episode": 850, "img_height": 42, "img_width": 42} | options
    if made:
        return gymnasium.make_vec("ALE/Breakout-v5", num_envs, **options)
    return ale_py.AtariVectorEnv("breakout", num_envs, **options)  # which keeps no record of its settings


def atari_by_hand(env, seed, actions):
    """The steps of whole games, and whether each lost a life. No option of ale-py's concerning lives is on."""
    rows, lost, (obs, info) = [], [], env.reset(seed=seed)
    for action in actions:
        lives = info["lives"][0]
        next_obs, reward, terminated, truncated, info = env.step(np.array([action]))
        rows.append((obs[0], action, reward[0], next_obs[0], terminated[0], truncated[0]))
        lost.append(info["lives"][0] < lives)
        obs, info = env.reset() if terminated[0] or truncated[0] else (next_obs, info)
    return rows, lost


def ended_by_lost_lives(rows, lost):
    return [(*row[:4], row[4] or life, row[5] and not life) for row, life in zip(rows, lost, strict=True)]


@functools.cache
def breakout():
    actions, env = script(spaces.Discrete(4), 2), atari(1)
    return actions, [atari_by_hand(env, SEED + index, row) for index, row in enumerate(actions)]


@pytest.mark.parametrize("life_loss_info", [False, True])
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.slow
def test_atari(mode, life_loss_info):
    actions, games = breakout()
    assert {(True, False), (False, True)} <= {row[4:] for rows, _ in games for row in rows}
    env = atari(2, autoreset_mode=mode, life_loss_info=life_loss_info)
    envs = GymnasiumEnv(DictInfoToList(env) if life_loss_info and mode == "SameStep" else env)
    steps = through_adapter(envs, actions)
    assert any(step.reset.sum() == 1 for step in steps)
    assert_stores(envs, steps, [ended_by_lost_lives(*game) if life_loss_info else game[0] for game in games])


def fire(envs, calls):
    envs.reset(seed=SEED)
    return [envs.step([1]) for _ in range(calls)]


def test_atari_restarts_when_a_life_is_lost_at_the_time_limit():
    """ale-py reports only `terminated` there, just as for the lives after which the game goes on."""
    limit = {"max_num_frames_per_episode": 192, "repeat_action_probability": 0.0}
    rows = ended_by_lost_lives(*atari_by_hand(atari(1, **limit), SEED, [1] * 8))
    steps = fire(GymnasiumEnv(atari(1, made=False, life_loss_info=True, **limit)), 9)
    assert [index for index, step in enumerate(steps) if step.transition.terminated[0]] == [2, 5]
    assert [index for index, step in enumerate(steps) if not step.mask[0]] == [6]
    assert [index for index, step in enumerate(steps) if step.reset[0]] == [2, 5, 6]
    np.testing.assert_equal([row_of(step, 0) for step in steps if step.mask[0]], rows)


@pytest.mark.parametrize(
    ("mode", "made", "resets"),
    [("NextStep", True, [3, 7]), ("NextStep", False, [2, 3, 7]), ("SameStep", True, [2, 5])],
)
def test_atari_with_episodic_life_restarts_at_every_lost_life(mode, made, resets):
    options = {"episodic_life": True, "life_loss_info": True, "repeat_action_probability": 0.0}
    steps = fire(GymnasiumEnv(atari(1, made=made, autoreset_mode=mode, **options)), 8)
    stored = [row_of(step, 0) for step in steps if step.mask[0]]
    assert len(stored) == (6 if mode == "NextStep" else 8)
    np.testing.assert_equal(stored, single_lives()[: len(stored)])
    assert [index for index, step in enumerate(steps) if step.reset[0]] == resets


@functools.cache
def single_lives():
    rows = by_hand(atari(1, episodic_life=True, repeat_action_probability=0.0), SEED, np.ones((8, 1), int))
    return jax.tree.map(lambda leaf: leaf[0], rows)


def test_atari_without_its_frame_counters_is_refused():
    class NoInfo(gymnasium.vector.VectorWrapper):
        def reset(self, **options):
            return self.env.reset(**options)[0], {}

    with pytest.raises(ValueError, match=r"expected info\['frame_number'\]"):
        GymnasiumEnv(NoInfo(atari(1, life_loss_info=True))).reset()


def test_atari_preprocessing_that_ends_an_episode_at_a_lost_life(monkeypatch):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    # The wrapper needs OpenCV only to shrink frames.
    cv2 = types.SimpleNamespace(INTER_AREA=None, resize=lambda frame, size, interpolation: frame[::5, ::5].copy())
    monkeypatch.setitem(sys.modules, "cv2", cv2)
    env = gymnasium.make("ALE/Breakout-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=32, screen_size=(32, 42), terminal_on_life_loss=True)
    rows, envs = by_hand(env, SEED, [1] * 8), GymnasiumEnv(env)
    envs.reset(seed=SEED)
    steps = [envs.step(1) for _ in rows]
    np.testing.assert_equal([row_of(step) for step in steps], rows)
    assert [(step.mask, step.reset) for step in steps] == [(True, row[4]) for row in rows]
    assert [step.reset_info["lives"] for step in steps if step.reset] == [5, 5]


def test_atari_with_rows_that_change_environment_is_refused():
    with pytest.raises(ValueError, match="batch_size=1"):
        GymnasiumEnv(atari(2, batch_size=1))


def test_a_reset_by_hand_cancels_the_pending_autoreset():
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=1))
    envs.reset(seed=0)
    assert envs.step([0, 0]).transition.truncated.all()
    envs.reset()
    assert envs.step([0, 0]).mask.all()


def test_another_environment_cannot_change_the_mode(monkeypatch):
    make = TASKS["both_flags"]
    env = gymnasium.wrappers.vector.ClipReward(SyncVectorEnv([make] * 3, autoreset_mode="SameStep"), 0, 1)
    monkeypatch.setitem(env.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    check(GymnasiumEnv(env), make)


def undeclared(mode):
    env, inner = VectorEnv(), SyncVectorEnv([TASKS["both_flags"]] * 3, autoreset_mode=mode)
    for name in ("num_envs", "single_observation_space", "single_action_space", "reset", "step"):
        setattr(env, name, getattr(inner, name))
    return env


def test_an_undeclared_mode_must_be_given(monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # left by another environment
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        GymnasiumEnv(undeclared("SameStep"))
    check(GymnasiumEnv(undeclared("SameStep"), autoreset_mode="SameStep"), TASKS["both_flags"])


@pytest.mark.parametrize(("real", "given"), [("SameStep", "NextStep"), ("NextStep", "SameStep")])
def test_a_wrong_mode_is_refused(real, given):
    with pytest.raises(ValueError, match="the environment declares"):
        GymnasiumEnv(SyncVectorEnv([TASKS["both_flags"]], autoreset_mode=real), autoreset_mode=given)
    with pytest.raises(ValueError, match="contradicts"):
        through_adapter(GymnasiumEnv(undeclared(real), autoreset_mode=given), script(spaces.Discrete(2), 3))


@pytest.mark.parametrize("mode", MODES)
def test_info_as_a_list(mode):
    check(GymnasiumEnv(DictInfoToList(SyncVectorEnv([nested] * 3, autoreset_mode=mode))), nested)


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


def pool(**config):
    """What the adapter sees of envpool 1.2: no `batch_size` attribute, and its settings in `config`."""
    env = type("Pool", (VectorEnv,), {"__module__": "envpool.python.envpool"})()
    vars(env).update(vars(undeclared("NextStep")), metadata={"autoreset_mode": AutoresetMode.NEXT_STEP})
    env.config = {"num_envs": 3, "batch_size": 3, "max_num_players": 1} | config
    return env


def test_a_pool_must_keep_each_row_with_one_environment():
    check(GymnasiumEnv(pool()), TASKS["both_flags"])
    with pytest.raises(ValueError, match="batch_size=2"):
        GymnasiumEnv(pool(batch_size=2))
    with pytest.raises(ValueError, match="max_num_players=2"):
        GymnasiumEnv(pool(max_num_players=2))


def pool_by_hand(env, actions):
    """After a lost life, a pool's `reset` would restart the game. Its next step goes on, whatever the action."""
    rows, (obs, _) = [], env.reset()
    for action in actions:
        next_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.step(action * 0)[0] if terminated or truncated else next_obs
    return rows


@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed", "ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("task", "options"),
    [("CartPole-v1", {"max_episode_steps": 14}), ("Breakout-v5", {"frame_skip": 32, "episodic_life": True})],
)
def test_envpool(task, options):
    make = functools.partial(pytest.importorskip("envpool").make_gymnasium, task, **options)
    with pytest.raises(ValueError, match="batch_size=2"):
        GymnasiumEnv(make(num_envs=3, batch_size=2))
    envs = GymnasiumEnv(make(num_envs=3, seed=SEED))
    actions = script(envs.env.single_action_space, 3)
    expected = [pool_by_hand(make(num_envs=1, seed=SEED + env), row[:, None]) for env, row in enumerate(actions)]
    assert_stores(envs, through_adapter(envs, actions), jax.tree.map(lambda leaf: leaf[0], expected))


@pytest.mark.parametrize("name", ["obs", "reward", "terminated", "truncated", "final observation"])
def test_a_masked_entry_from_the_environment_is_refused(name):
    class Masks(gymnasium.Wrapper):
        hidden = False

        def step(self, action):
            obs, reward, *_ = self.env.step(action)
            values = {"obs": obs * 0, "reward": reward, "terminated": True, "truncated": False}
            values["final observation"] = self.final = obs
            *result, final = (np.ma.array(value, mask=self.hidden and key == name) for key, value in values.items())
            return *result, {"final_obs": final}

    envs = GymnasiumEnv(Masks(TASKS["both_flags"]()))
    envs.reset(seed=0)
    np.testing.assert_equal(envs.step(0).transition.next_obs, envs.env.final)
    envs.env.hidden = True
    with pytest.raises(TypeError, match=rf"^{name}: .* masked entries.*\.filled"):
        envs.step(0)
    with pytest.raises(RuntimeError, match="Call reset first"):
        envs.step(0)


def test_a_masked_action_or_first_observation_is_refused():
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 2))
    envs.reset(seed=0)
    for action in (np.ma.array([0, 1], mask=[False, True]), [0, np.ma.masked]):
        with pytest.raises(TypeError, match=r"^action: .* masked entries"):
            envs.step(action)
    assert envs.step(np.ma.array([0, 1])).transition.action.tolist() == [0, 1]
    env = gymnasium.wrappers.TransformObservation(nested(), lambda obs: obs | {"cart": [np.ma.masked_all(2)]}, None)
    with pytest.raises(TypeError, match=r"^obs\['cart'\]\[0\]: .* masked entries"):
        GymnasiumEnv(env).reset()


def test_adding_the_whole_result_of_a_step_says_what_to_write():
    envs = GymnasiumEnv(gymnasium.make("CartPole-v1"))
    envs.reset(seed=0)
    with pytest.raises(TypeError, match=r"Call add\(step\.transition, mask=step\.mask\)"):
        jxr.Stateful(jxr.TransitionBuffer(8)).add(envs.step(0))


def test_wrong_calls_say_why_and_step_nothing():
    with pytest.raises(TypeError, match=r"expected a Gymnasium Env.*gymnasium\.make"):
        GymnasiumEnv("CartPole-v1")
    with pytest.raises(ValueError, match="a single environment has none"):
        GymnasiumEnv(nested(), autoreset_mode="NextStep")
    envs = GymnasiumEnv(gymnasium.make_vec("CartPole-v1", 2))
    with pytest.raises(RuntimeError, match="Call reset first"):
        envs.step([0, 1])
    obs, _ = envs.reset(seed=0)
    with pytest.raises(ValueError, match=r"action: expected shape \(2,\)"):
        envs.step(0)
    with pytest.raises(TypeError, match="action: expected dtype int64"):
        envs.step([0.5, 1.0])
    with pytest.raises(ValueError, match="reset_mask"):
        envs.reset(options={"reset_mask": np.ones(2, bool)})
    with pytest.raises(ValueError, match="read-only"):
        obs *= 2
    assert not envs.env.unwrapped.steps.any()


def test_actions_in_a_dict():
    space = spaces.Dict(push=spaces.Discrete(2), flags=spaces.MultiBinary(2))
    envs = GymnasiumEnv(gymnasium.wrappers.TransformAction(nested(), lambda action: action["push"], space))
    envs.reset(seed=0)
    step = envs.step({"push": jnp.int32(1), "flags": [True, False]})
    np.testing.assert_equal(step.transition.action, {"push": 1, "flags": np.int8([1, 0])})
    assert step.obs["cart"][0][1] > 0.1
    with pytest.raises(ValueError, match=r"action: expected the parts \['\w+', '\w+'\]"):
        envs.step({"push": 1})


@pytest.mark.usefixtures("x64")
def test_spaces():
    widest = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    pairs = [
        (spaces.Discrete(3), jxr.Discrete(3)),
        (spaces.Discrete(3, start=-1), jxr.Box(-1, 1, (), np.int32)),
        (spaces.MultiDiscrete([2, 5], start=[0, 1]), jxr.Box([0, 1], [1, 5], dtype=np.int64)),
        (spaces.MultiBinary([2, 3]), jxr.Box(0, 1, (2, 3), np.int8)),
        (spaces.Box(0, 255, (2,), np.uint8), jxr.Box(0, 255, (2,), np.uint8)),
        (spaces.Box(0, 1, (2,), bool), jxr.Box(0, 1, (2,), np.uint8)),
        (spaces.Box(-1, np.inf, (2,), np.float64), jxr.Box(-1, np.inf, (2,), np.float64)),
        (spaces.Box(-np.inf, np.inf, (), np.int64), jxr.Box(widest.min, widest.max, (), np.int64)),
    ]
    theirs, ours = zip(*pairs, strict=True)
    assert to_space(spaces.Dict(parts=spaces.Tuple(theirs))) == {"parts": ours}
    with pytest.raises(TypeError, match=r"space\['mission'\]: expected a Box"):
        to_space(spaces.Dict(mission=spaces.Text(5)))


@pytest.mark.slow
def test_the_sac_example_resumes_from_its_last_checkpoint(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    example, save, saved = importlib.import_module("sac_gymnasium"), jxr.save, []

    def save_and_stop_once(path, run):
        save(path, run)
        saved.append(run)
        if len(saved) == 1:
            raise KeyboardInterrupt

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sac", "--resume", "--iterations=260", "--save-every=240", *arguments])
        with jax.numpy_dtype_promotion("standard"):  # optax needs it
            example.main()

    monkeypatch.setattr(jxr, "save", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        run()
    run()
    printed = capsys.readouterr().out
    assert re.findall(r"from iteration (\d+)", printed) == ["0", "240"]
    assert -2000 < float(re.findall(r"mean return (\S+)", printed)[0]) < 0
    assert (tmp_path / "sac_gymnasium.png").read_bytes().startswith(b"\x89PNG")

    # Of 260 calls one only reset. The time limit ended an episode, and the interruption another.
    history = jxr.TransitionBuffer(200_000, num_envs=4).history(saved[-1]["replay"])
    assert np.sum(history.valid, 0).tolist() == [259] * 4
    assert np.flatnonzero(np.asarray(history.data.truncated)[:, 0]).tolist() == [199, 238]
    assert saved[-1]["agent"].optimizer[0].count == 4 * 10  # learning starts at 250 steps of each environment
