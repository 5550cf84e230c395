"""The Gymnasium adapter on real environments: every mode stores what one environment, stepped by hand, gives."""

import collections
import functools
import importlib
import re
import sys
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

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


def atari(num_envs, **options):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    # With long steps, games are lost soon and at different times.
    options |= {"frameskip": 32, "max_num_frames_per_episode": 850, "img_height": 42, "img_width": 42}
    return gymnasium.make_vec("ALE/Breakout-v5", num_envs, **options)


@pytest.mark.parametrize("mode", MODES[:2])
def test_atari(mode):
    actions = script(spaces.Discrete(4), 2)
    expected = [by_hand(atari(1), SEED + env, row[:, None]) for env, row in enumerate(actions)]
    envs = GymnasiumEnv(atari(2, autoreset_mode=mode))
    steps = through_adapter(envs, actions)
    assert any(step.reset.sum() == 1 for step in steps)
    assert_stores(envs, steps, jax.tree.map(lambda leaf: leaf[0], expected))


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


def test_wrong_calls_say_why_and_step_nothing():
    with pytest.raises(TypeError, match="expected a Gymnasium Env"):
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
