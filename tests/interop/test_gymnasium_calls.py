"""The Gymnasium adapter's actions, rewards and spaces, and its errors for wrong calls."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxreplay as jxr
from jaxreplay.interop.gymnasium import GymnasiumEnv, to_space
from tests.interop.hand_stepping import TASKS, nested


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


def test_a_reward_of_shape_1_gets_a_warning_whose_remedy_works():
    env = gymnasium.wrappers.TransformReward(TASKS["both_flags"](), lambda reward: np.array([reward]))
    envs = GymnasiumEnv(env)
    envs.reset(seed=0)
    with pytest.warns(UserWarning, match=r"shape \(1,\).*broadcast to \[B, B\].*TransformReward") as caught:
        envs.step(0)
    assert caught[0].filename == __file__
    envs = GymnasiumEnv(gymnasium.wrappers.TransformReward(env, lambda reward: reward[0]))
    envs.reset(seed=0)
    assert envs.step(0).transition.reward.shape == ()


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
