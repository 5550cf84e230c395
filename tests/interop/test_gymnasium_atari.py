"""The Gymnasium adapter on ale-py and envpool, whose flags do not always say where a game restarts."""

import functools
import sys
import types

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from jaxreplay.interop.gymnasium import GymnasiumEnv
from tests.interop.hand_stepping import (
    MODES,
    SEED,
    TASKS,
    assert_gives,
    by_hand,
    check,
    row_of,
    script,
    through_adapter,
    undeclared,
)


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
    assert_gives(envs, steps, [ended_by_lost_lives(*game) if life_loss_info else game[0] for game in games])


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
    assert_gives(envs, through_adapter(envs, actions), jax.tree.map(lambda leaf: leaf[0], expected))
