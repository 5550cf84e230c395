"""The actor's `FrameStack`, and that a buffer rebuilds what it saw."""

import dataclasses

import gymnasium
import jax
import numpy as np
import pytest

import jaxreplay as jxr
from tests.buffers.support import filled, steps


@pytest.mark.parametrize(
    ("compact", "padding", "x64"), [(False, "zeros", False), (True, "edge", True)], indirect=["x64"]
)
def test_a_buffer_rebuilds_the_stacks_that_the_actor_saw(compact, padding, x64):
    stack = jxr.FrameStack(3, padding=padding)
    buffer = jxr.TransitionBuffer(120, num_envs=2, frame_stack=3, frame_padding=padding, compact=compact)
    terminated, truncated = np.random.default_rng(0).random((2, 30, 2)) < 0.15
    obs = np.arange(1, 32)[:, None] * np.array([1, -1])

    def act(state, inputs):
        return jax.vmap(stack.update)(state, inputs[0], reset=inputs[1]), jax.vmap(stack.read)(state)

    _, seen = jax.lax.scan(act, jax.vmap(stack.init)(obs[0]), (obs[1:], terminated | truncated))
    next_obs = np.where(terminated | truncated, 99, obs[1:])
    state = filled(buffer, steps(obs[:-1], next_obs=next_obs, terminated=terminated, truncated=truncated))
    data = buffer.newest(state, 30).data
    np.testing.assert_array_equal(data.obs, seen, strict=True)
    np.testing.assert_array_equal(data.next_obs, np.concatenate([seen[..., 1:], next_obs[..., None]], -1))


def test_edge_padding_is_that_of_gymnasium_and_acts_when_reading():
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)
    theirs = np.stack([env.reset(seed=0)[0], env.step(0)[0], env.step(1)[0], env.step(0)[0]])
    data = steps(np.arange(3)).replace(obs=theirs[:-1, -1], next_obs=theirs[1:, -1])
    buffer = jxr.TransitionBuffer(3, frame_stack=3)
    state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], data)), data)
    ours = dataclasses.replace(buffer, frame_padding="edge").get_all(state).data
    np.testing.assert_array_equal([ours.obs, ours.next_obs], [theirs[:-1], theirs[1:]])
    assert not buffer.get_all(state).data.obs[0, :2].any()


def test_bad_input():
    stack = jxr.FrameStack(2)
    state = stack.init({"pixels": np.zeros(3, np.uint8)})
    for call, message in [
        (lambda: jxr.FrameStack(0), "length"),
        (lambda: jxr.FrameStack(2, padding="reset"), "padding: expected one of"),
        (lambda: jxr.FrameStack(3).read(state), "length: the state was made with 2, got 3"),
        (
            lambda: stack.update(state, {"pixels": np.zeros(3)}, reset=False),
            r"obs\['pixels'\]: expected dtype uint8",
        ),
        (
            lambda: stack.update(state, {"pixels": np.zeros(3, np.uint8)}, reset=[0, 1]),
            "reset: expected shape",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
