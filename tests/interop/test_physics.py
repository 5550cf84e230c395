"""The adapters for Brax and MuJoCo Playground, on stand-ins. `tests/packages` has the real ones."""

import pickle

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxreplay.interop.brax import from_brax
from jaxreplay.interop.playground import from_playground

KEY = jax.random.key(0)


@flax.struct.dataclass
class State:
    obs: dict
    reward: jax.Array
    done: jax.Array
    info: dict


class Walk:
    """Walks at its model's speed and is paid its position. It is done at 5 only, so a step may pass over the end."""

    action_size = 1

    def __init__(self, **config):
        self._config, self.unwrapped = config, self
        self.sys = self._mjx_model = {"speed": 1.0, "start": 0.0}

    def reset(self, key):
        return State({"x": jnp.float32(self.sys["start"] + self._mjx_model["start"])}, 0.0, 0.0, {"steps": 0})

    def step(self, state, action):
        state.info["steps"] += 1
        x = state.obs["x"] + action[0] * self.sys["speed"] * self._mjx_model["speed"]
        return state.replace(obs={"x": x}, reward=x, done=jnp.where(x == 5, 1.0, 0.0))


class Wrapper:
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)


def walk(envs, key, actions):
    return jax.lax.scan(lambda state, action: envs.step(state, key, action), envs.reset(key), actions)[1]


def rows(steps, env):
    fields = steps.obs["x"], steps.next_obs["x"], steps.reward, steps.terminated, steps.truncated
    return list(zip(*(np.asarray(field)[:, env].tolist() for field in fields), strict=True))


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_repeats_count_towards_the_limit_and_stop_at_a_termination(sharded):
    envs = pickle.loads(pickle.dumps(from_playground(Walk(episode_length=5, action_repeat=2), num_envs=2)))

    def run(keys, actions):
        return walk(envs, keys[0], actions)

    if sharded:
        mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
        run = jax.shard_map(run, mesh=mesh, in_specs=(P("d"), P(None, "d")), out_specs=P(None, "d"))
    steps = jax.jit(run)(KEY[None], np.tile(np.float32([[1], [2]]), (6, 1, 1)))
    assert rows(steps, 0) == [(0, 2, 1 + 2, False, False), (2, 4, 3 + 4, False, False), (4, 5, 5, True, False)] * 2
    assert rows(steps, 1) == [(0, 4, 2 + 4, False, False), (4, 8, 6 + 8, False, False), (8, 12, 22, False, True)] * 2


@pytest.mark.parametrize(("adapter", "pool"), [(from_brax, None), (from_playground, 2)])
def test_each_environment_has_its_own_model_in_resets_and_steps(adapter, pool):
    def randomize(model):
        return {"speed": 3.0, "start": model["start"] + np.float32([10, 20])}, {"speed": None, "start": 0}

    env = Walk()
    envs = adapter(Wrapper(env), num_envs=2, episode_length=2, pool=pool, randomization_fn=randomize)
    steps = jax.jit(walk)(envs, KEY, np.ones((4, 2, 1), np.float32))
    for index, x in enumerate([10, 20]):
        assert rows(steps, index) == [(x, x + 3, x + 3, False, False), (x + 3, x + 6, x + 6, False, True)] * 2
    assert env.sys == env._mjx_model == {"speed": 1.0, "start": 0.0}


def test_an_observation_that_the_reset_would_narrow_gets_a_warning():
    class Widens(Walk):
        def reset(self, key):
            return super().reset(key).replace(obs={"x": jnp.float16(0)})

        def step(self, state, action):
            return state.replace(obs={"x": action[0]})

    with pytest.warns(UserWarning, match=r"obs\['x'\]: a step returns float32, but the reset returns float16"):
        from_brax(Widens()).example(np.ones(1, np.float32))


def test_the_time_limit_is_the_librarys_unless_given():
    env = Walk(episode_length=12, action_repeat=4)
    assert from_brax(env).max_steps == 1000
    assert from_brax(env, episode_length=7, action_repeat=2).max_steps == 4
    assert from_playground(env).max_steps == 3
    assert from_playground(env, action_repeat=1).max_steps == 12
    assert from_playground(env, episode_length=4).max_steps == 1


@pytest.mark.parametrize("adapter", [from_brax, from_playground])
@pytest.mark.parametrize("name", ["BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper", "EvalWrapper"])
def test_a_training_wrapper_is_refused_at_any_depth_and_under_any_name(adapter, name):
    mine = type("Mine", (type(name, (Wrapper,), {}),), {})
    with pytest.raises(ValueError, match="expected a raw environment, got one in Mine"):
        adapter(Wrapper(mine(Walk(episode_length=5))))


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match=r"expected an environment from brax\.envs\.get_environment, got str"):
        from_brax("ant")
    with pytest.raises(ValueError, match="episode_length: expected one in the environment's config"):
        from_playground(Walk())
    with pytest.raises(ValueError, match="action_repeat: expected at least 1"):
        from_brax(Walk(), action_repeat=0)
    with pytest.raises(ValueError, match="num_envs: expected the number of models"):
        from_brax(Walk(), randomization_fn=lambda model: (model, None))
    with pytest.raises(ValueError, match=r"params\['start'\]: expected a leading axis of num_envs=2"):
        from_brax(Walk(), num_envs=2, randomization_fn=lambda model: ({"start": np.zeros(3)}, 0))
    with pytest.raises(ValueError, match=r"action: expected one array of shape \(1,\) .* got shape \(\)"):
        from_brax(Walk(), num_envs=2).example(0.0)
