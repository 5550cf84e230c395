"""The gymnax adapter, on the real CartPole."""

import inspect
import re

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.interop.gymnax import GymnaxEnv, to_transition


@pytest.mark.parametrize(("num_envs", "limit", "flag"), [(None, 3, "truncated"), (2, 500, "terminated")])
def test_an_episode_ends_on_its_true_final_observation(num_envs, limit, flag):
    gymnax = pytest.importorskip("gymnax")
    with jax.numpy_dtype_promotion("standard"):
        env, params = gymnax.make("CartPole-v1")
        envs = GymnaxEnv(env, params.replace(max_steps_in_episode=limit), num_envs=num_envs)
        push, keys = jnp.ones((num_envs,) if num_envs else (), int), jax.random.split(jax.random.key(0), 30)
        start, example = envs.reset(jax.random.key(1)), envs.example()
        _, data = jax.lax.scan(lambda state, key: envs.step(state, key, push), start, keys)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(start))
    data, leading = jax.device_get(data), 1 + push.ndim
    assert example == jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[leading:], leaf.dtype), data)
    ended = data.terminated | data.truncated
    assert ended.any()
    assert (getattr(data, flag) == ended).all()
    # The cart moves by its velocity for 0.02 s, also on the step that ends an episode.
    np.testing.assert_allclose(data.next_obs[..., 0], data.obs[..., 0] + 0.02 * data.obs[..., 1], atol=1e-6)
    assert ((data.next_obs[:-1] == data.obs[1:]).all(-1) == ~ended[:-1]).all()


def test_the_five_values_of_an_old_gymnax_are_refused():
    with pytest.raises(ValueError, match=r"install gymnax>=1\.1"):
        to_transition(0.0, 0, (0.0, None, 1.0, False, {}))


def test_gymnax_habits_get_errors_that_say_what_to_write():
    pair, key = pytest.importorskip("gymnax").make("CartPole-v1"), jax.random.key(0)
    with pytest.raises(TypeError, match="with the star"):
        GymnaxEnv(pair)
    with pytest.raises(TypeError, match="Pass num_envs by name"):
        GymnaxEnv(pair[0], 2)
    envs = GymnaxEnv(*pair, num_envs=2)
    state = jax.eval_shape(envs.reset, key)
    with pytest.raises(TypeError, match=r"Call step\(state, key, action\)"):
        envs.step(key, state, np.ones(2, int))
    with pytest.raises(ValueError, match="action: expected a leading axis of num_envs=2"):
        envs.step(state, key, 1)


def test_an_environment_of_gymnasium_is_sent_to_its_own_adapter():
    for env in (gymnasium.make("CartPole-v1"), gymnasium.make_vec("CartPole-v1", 2)):
        with pytest.raises(TypeError, match="GymnasiumEnv"):
            GymnaxEnv(env)


def test_the_example_in_the_docstring_has_the_shapes_that_it_states():
    """It is no doctest, since those also run where gymnax is not installed."""
    pytest.importorskip("gymnax")

    def example():
        names = {}
        exec(re.search(r"```python\n(.*?)```", inspect.getdoc(GymnaxEnv), re.DOTALL)[1], names)
        return names["state"].obs, names["step"].reward

    with jax.numpy_dtype_promotion("standard"):
        assert [leaf.shape for leaf in jax.eval_shape(example)] == [(16, 4), (16,)]
