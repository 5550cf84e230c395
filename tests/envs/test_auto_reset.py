"""`AutoReset` on environments whose every step can be told from their actions."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr

KEY, LIMIT = jax.random.key(0), 4
GO, TERMINATE, TRUNCATE, BOTH = range(4)
OWNERS = {"owner": np.array([7, 8, 9], np.int32)}


def reset(key, params=None):
    start = jax.random.randint(key, (), 0, 10**6, jnp.int32)
    state = {"start": start, "owner": 0 if params is None else params["owner"], "key": jax.random.key(1)}
    state |= {"info": {"count": 0, "speed": 0.0}}
    return state, {"start": start, "owners": (state["owner"], state["owner"]), "count": 0, "speed": 0.0}


def step(key, state, action, params=None):
    """The action names the flags. It changes its dicts in place, and ends on a NaN, as a simulation may."""
    move = action.pop("move")
    terminated = (move % 2).astype(jnp.float32)
    state["info"]["count"] += 1
    state["info"]["speed"] = jnp.where(terminated, jnp.nan, state["info"]["speed"] + 1)
    state["key"] = jax.random.fold_in(state["key"], 0)
    obs = {"start": state["start"], "owners": (state["owner"], 0 if params is None else params["owner"])}
    return state, obs | state["info"], jax.random.randint(key, (), 0, 10**6, jnp.int32), terminated, move // 2


def moves(num_envs, steps=60):
    shape = (steps,) if num_envs is None else (steps, num_envs)
    return np.random.default_rng(0).choice(4, shape, p=[0.7, 0.1, 0.1, 0.1]).astype(np.int32)


def play(envs, key, moves):
    def one(state, x):
        return envs.step(state, x[0], {"move": x[1]})

    return jax.lax.scan(one, envs.reset(key), (jax.random.split(jax.random.fold_in(key, 1), len(moves)), moves))


def starts_of(steps, moves, owner=0, limit=LIMIT):
    """Holds one environment's steps to what its moves must give, and returns each episode's start."""
    starts, count = [], 0
    for t, move in enumerate(moves):
        got = jax.tree.map(lambda leaf, t=t: leaf[t], steps)
        if count == 0:
            starts.append(int(got.obs["start"]))
        terminated = move in (TERMINATE, BOTH)
        truncated = not terminated and (move == TRUNCATE or count + 1 == limit)
        obs = {"start": starts[-1], "owners": (owner, owner), "count": count, "speed": count}
        np.testing.assert_equal(got.obs, obs)
        np.testing.assert_equal(got.next_obs, obs | {"count": count + 1, "speed": np.nan if terminated else count + 1})
        assert (got.action["move"], got.terminated, got.truncated) == (move, terminated, truncated)
        count = 0 if terminated or truncated else count + 1
    return starts


def column(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def plain(tree):
    def array(leaf):
        return np.asarray(jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)

    return [array(leaf) for leaf in jax.tree.leaves(tree)]


def check_against_the_model(num_envs, pool, has_params, key=KEY):
    params = None if not has_params else OWNERS if num_envs else {"owner": np.int32(7)}
    envs = jxr.AutoReset(reset, step, num_envs=num_envs, max_steps=LIMIT, pool=pool, params=params)
    steps = jax.jit(play)(envs, key, moves(num_envs))[1]
    starts = []
    for env in range(num_envs or 1):
        index = np.s_[:, env] if num_envs else np.s_[:]
        starts.append(starts_of(column(steps, index), moves(num_envs)[index], owner=7 + env if has_params else 0))
    every = [start for each in starts for start in each]
    if pool is None:
        assert len(set(every)) == len(every)
    else:
        assert all(len(set(each)) == pool for each in starts)
        assert len(set(every)) == pool * (len(starts) if has_params else 1)
    # A reward is drawn from the step's key as a start is from the reset's, so a key used twice would show.
    rewards = np.ravel(steps.reward).tolist()
    assert len(set(rewards) - set(every)) == len(rewards)


@pytest.mark.parametrize(
    ("num_envs", "pool", "has_params"),
    [(None, None, False), (3, None, True), (3, 2, False), (3, 2, True)]
    + [pytest.param(None, *case, marks=pytest.mark.slow) for case in [(2, True), (None, True)]],
)
def test_every_step_is_the_one_that_happened(num_envs, pool, has_params):
    check_against_the_model(num_envs, pool, has_params)


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True], indirect=True)
@pytest.mark.parametrize("pool", [None, 2])
def test_the_older_kind_of_key_with_64_bit_types(x64, pool):
    check_against_the_model(3, pool, True, key=jax.random.PRNGKey(0))


def counter(**settings):
    return jxr.AutoReset(lambda key: (0, 0), lambda key, x, action: (x + 1, x + 1, 1.0, False), **settings)


def test_the_final_observation_is_not_lost():
    envs, buffer = counter(max_steps=2), jxr.TransitionBuffer(4, gamma=0.5)
    state, replay = envs.reset(KEY), buffer.init(envs.example(0))
    for _ in range(2):
        state, transition = envs.step(state, KEY, 0)
        replay = buffer.add(replay, transition)
    last = column(buffer.newest(replay, 1), 0)
    assert (last.data.obs, last.data.next_obs, last.data.truncated, state.obs) == (1, 2, True, 0)
    assert last.data.reward + last.discount * 10 * last.data.next_obs == 11


ENVS = jxr.AutoReset(reset, step, num_envs=3, max_steps=LIMIT, pool=2, params=OWNERS)
ACTION = {"move": np.array([GO, TERMINATE, TRUNCATE], np.int32)}


def test_an_eager_step_does_not_copy_the_pool():
    state = (envs := counter(pool=3)).reset(KEY)
    assert envs.step(state, KEY, 0)[0].pool is state.pool


@pytest.mark.parametrize("disabled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_that_changes_its_dicts_changes_nothing_of_the_callers(disabled):
    envs, action = jxr.AutoReset(reset, step, pool=2), {"move": jnp.int32(GO)}
    with jax.disable_jit(disabled):
        state = envs.reset(KEY)
        before = plain(state)
        after, _ = envs.step(state, KEY, action)
    np.testing.assert_equal(plain(state), before)
    np.testing.assert_equal(plain(after.pool), plain(state.pool))
    assert (after.env_state["info"]["count"], action["move"]) == (1, GO)


def test_a_state_keeps_its_types_and_can_be_donated():
    state = ENVS.reset(KEY)
    types = jax.tree.map(jax.typeof, state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(types))
    donating = jax.jit(lambda state: ENVS.step(state, KEY, ACTION)[0], donate_argnums=0)
    assert jax.tree.map(jax.typeof, donating(donating(state))) == types
    with pytest.raises(ValueError, match="donated"):
        ENVS.step(state, KEY, ACTION)


def test_a_saved_state_and_pickled_settings_go_on_as_they_would_have(tmp_path, compilations):
    state, _ = ENVS.step(ENVS.reset(KEY), KEY, ACTION)
    before = compilations()
    envs = pickle.loads(pickle.dumps(ENVS))
    expected = envs.step(state, KEY, ACTION)
    dataclasses.replace(envs, max_steps=9).step(state, KEY, ACTION)
    assert compilations() == before
    jxr.save(tmp_path / "envs", state)
    loaded = jxr.load(tmp_path / "envs", jax.eval_shape(envs.reset, KEY))
    np.testing.assert_equal(plain(envs.step(loaded, KEY, ACTION)), plain(expected))
    assert hash(jxr.AutoReset(reset, step, max_steps=2)) == hash(jxr.AutoReset(reset, step, max_steps=2))


def test_the_example_is_one_step_of_one_environment():
    integer, real, flag = (jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, jnp.float32, bool))
    obs = {"start": integer, "owners": (integer, integer), "count": integer, "speed": real}
    expected = jxr.Transition(obs, {"move": integer}, integer, obs, terminated=flag, truncated=flag)
    assert ENVS.example({"move": 0}) == ENVS.example({"move": integer}) == expected


def test_a_step_takes_the_dtypes_of_the_reset():
    envs = jxr.AutoReset(lambda key: (jnp.uint8(0), 0.0), lambda key, x, action: (5, x + 1, 0, 0, None))
    state, transition = envs.step(envs.reset(KEY), KEY, 0)
    assert (state.env_state.dtype, state.obs.dtype, transition.next_obs.dtype) == ("uint8", "float32", "float32")
    assert (state.env_state, state.obs, transition.truncated) == (5, 1, False)


@pytest.mark.parametrize(
    ("at_reset", "at_step", "value"),
    [
        ("float16", "float32", lambda c: np.float32(1)),
        ("bfloat16", "float16", lambda c: np.float16(1)),
        ("float16", "int32", lambda c: np.int32(1)),
        ("uint8", "int32", lambda c: jnp.where(c, 300, 0)),
        ("float16", "float32", lambda c: jnp.where(c, 1e5, 0.0)),
        ("float16", "float32", lambda c: 1e5),
        ("int32", "uint32", lambda c: c.astype("uint32") + np.uint32(2**31)),
    ],
)
def test_an_observation_that_the_reset_would_narrow_gets_a_warning(at_reset, at_step, value):
    def example(value):
        first = {"x": np.zeros((), at_reset)}
        return jxr.AutoReset(lambda key: (0, first), lambda key, x, c: (0, {"x": value(c)}, 0.0, False)).example(True)

    message = rf"obs\['x'\]: a step returns {at_step}, but the reset returns {at_reset}"
    with pytest.warns(UserWarning, match=message) as caught:
        example(value)
    assert caught[0].filename == __file__
    fits = 0.1 if "float" in at_reset else 200  # A Python number that is in range gets no warning.
    assert example(lambda c: fits).next_obs["x"].dtype == at_reset


@pytest.mark.parametrize("num_envs", [None, 1])
def test_a_reset_runs_only_in_a_step_that_ends_an_episode(num_envs):
    calls = []

    def counted(key):
        jax.debug.callback(lambda: calls.append(1))
        return 0, 0

    envs = dataclasses.replace(counter(num_envs=num_envs, max_steps=3), reset_fn=counted)
    state = envs.reset(KEY)
    for _ in range(7):
        state, _ = envs.step(state, KEY, np.zeros(num_envs or ()))
    jax.effects_barrier()
    assert len(calls) == 1 + 2


def test_a_pool_is_held_once_and_a_step_does_not_copy_it():
    def board(key):
        return jax.random.uniform(key, (256,), jnp.float32), 0

    envs = jxr.AutoReset(board, lambda key, x, action: (x + 1, 0, 0.0, action), num_envs=8, pool=512)
    state = jax.eval_shape(envs.reset, KEY)
    memory = jax.jit(envs.step, donate_argnums=0).lower(state, KEY, np.zeros(8, bool)).compile().memory_analysis()
    assert memory.argument_size_in_bytes < 1.01 * (512 + 8) * 1024
    assert memory.temp_size_in_bytes < 4 * 8 * 1024


@pytest.mark.slow
def test_vmap_sweeps_the_time_limit():
    def run(limit):
        return play(jxr.AutoReset(reset, step, num_envs=3, max_steps=limit), KEY, moves(3))[1]

    steps = jax.jit(jax.vmap(run))(jnp.array([2, 5]))
    for row, limit in enumerate([2, 5]):
        assert len(starts_of(column(steps, np.s_[row, :, 1]), moves(3)[:, 1], limit=limit)) > 1


@pytest.mark.parametrize("pool", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_each_shard_runs_environments_of_its_own(pool):
    def run(keys, moves):
        return play(jxr.AutoReset(reset, step, num_envs=2, max_steps=LIMIT, pool=pool), keys[0], moves)[1]

    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    sharded = jax.shard_map(run, mesh=mesh, in_specs=(P("d"), P(None, "d")), out_specs=P(None, "d"))
    steps = jax.jit(sharded)(jax.random.split(KEY), moves(4))
    starts = [set(starts_of(column(steps, np.s_[:, env]), moves(4)[:, env])) for env in range(4)]
    assert not starts[0] & starts[2]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"step_fn": None}, TypeError, "step_fn: expected a function"),
        ({"num_envs": 0}, ValueError, "num_envs: expected at least 1"),
        ({"max_steps": 0}, ValueError, "max_steps: expected at least 1"),
        ({"max_steps": 2.5}, TypeError, "max_steps: expected an integer"),
        ({"pool": True}, TypeError, "pool: expected an int"),
        ({"params": {"mass": 1.0}}, ValueError, r"params\['mass'\]: expected a leading axis of num_envs=3"),
    ],
)
def test_a_wrong_setting_is_refused(settings, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(ENVS, **settings)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (({"x": 0}, 0, 0.0), TypeError, "step_fn: expected it to return .* got 3 values"),
        (({"x": 0.5}, 0, 0.0, False), TypeError, r"env_state\['x'\]: expected dtype int32, .* 0.0 rather than 0"),
        (({"x": 0, "y": 0}, 0, 0.0, False), ValueError, r"env_state\['y'\] is unexpected"),
        (({"x": 0}, np.zeros(2, int), 0.0, False), ValueError, r"obs: expected shape \(\), got shape \(2,\)"),
        (({"x": 0}, 0, {"a": 0.0}, False), TypeError, "reward: expected a numeric array"),
        (({"x": 0}, 0, 0.0, np.zeros(2)), ValueError, r"terminated: expected shape \(\)"),
        (({"x": 0}, 0, 0.0, 0.5), ValueError, "terminated: expected only 0 or 1"),
        (({"x": 0}, 0, 0.0, False, {}), TypeError, "truncated: expected a numeric array or scalar, got dict"),
    ],
)
def test_a_wrong_result_of_a_step_is_refused(result, error, message):
    with pytest.raises(error, match=message):
        jxr.AutoReset(lambda key: ({"x": 0}, 0), lambda key, state, action: result, num_envs=2).example(0)


def test_a_wrong_call_is_refused():
    state = jax.eval_shape(ENVS.reset, KEY)
    with pytest.raises(TypeError, match=r"reset_fn: expected it to return \(env_state, obs\), got dict"):
        jxr.AutoReset(lambda key: {"x": 0}, step).reset(KEY)
    with pytest.raises(TypeError, match="key: expected one PRNG key"):
        ENVS.reset(0)
    with pytest.raises(TypeError, match=r"Call step\(state, key, action\)"):
        ENVS.step(KEY, state, ACTION)
    with pytest.raises(ValueError, match=r"action\['move'\]: expected a leading axis of num_envs=3"):
        ENVS.step(state, KEY, {"move": 0})
    for other in ({"pool": 3}, {"pool": None}, {"params": None}):
        with pytest.raises(ValueError, match="Use the num_envs, pool and params that made it"):
            dataclasses.replace(ENVS, **other).step(state, KEY, ACTION)
