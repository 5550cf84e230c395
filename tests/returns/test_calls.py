"""Shapes, JAX's transformations and errors."""

import itertools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.returns.model import (
    NAMES,
    SHAPE,
    assert_close,
    call,
    expected,
    map_arrays,
    outputs,
    random_arguments,
    takes,
)

each_function = pytest.mark.parametrize("name", NAMES)


@each_function
def test_time_in_the_middle_and_trailing_axes_that_the_flags_lack(name):
    first, other = random_arguments(0), random_arguments(1)
    data = ("rewards", "values", "next_values", "next_q", "ratios")  # next_ratios stays like the flags
    second = first | {key: other[key] for key in data}
    both = map_arrays(np.transpose, first) | {key: np.stack([first[key].T, second[key].T], -1) for key in data}
    desired = np.stack([expected(name, x).swapaxes(1, 2) for x in (first, second)], -1)
    assert_close(call(name, both, time_axis=1), desired)
    assert_close(call(name, both, time_axis=-2), desired)


def test_time_last():
    arguments = random_arguments(0)
    result = call("vtrace", map_arrays(lambda x: x.T.reshape(2, 2, -1), arguments), time_axis=-1)
    assert_close(result, expected("vtrace", arguments).swapaxes(1, 2).reshape(2, 2, 2, -1))


@pytest.mark.parametrize(("name", "shape"), [*itertools.product(NAMES, [(0, 4), (1, 4)]), ("gae", (3, 0))])
def test_no_rows_one_row_or_no_environments(name, shape):
    arguments = random_arguments(0, shape, end_rate=0.3)
    assert_close(call(name, arguments), expected(name, arguments))


def test_td_advantage_takes_one_step():
    assert jxr.td_advantage(1, 2, 10, terminated=False, gamma=0.5).advantages == 4
    assert jxr.td_advantage([1, 2], [0, 0], [8, 8], terminated=True, gamma=0.5).targets.tolist() == [1, 2]
    assert jxr.td_advantage(1, 2, np.nan, terminated=False, gamma=0.5, mask=False).advantages == 0
    masked = jxr.td_advantage([1, 2], [3, 4], [8, np.nan], terminated=False, gamma=0.5, mask=False)
    assert masked.advantages.tolist() == [0, 0]


def test_flags_may_be_numbers():
    arguments = random_arguments(0)
    flags = {"terminated": np.float32, "truncated": np.int32, "mask": np.uint8}
    numbers = {name: arguments[name].astype(dtype) for name, dtype in flags.items()}
    assert_close(call("gae", arguments | numbers), expected("gae", arguments))


@each_function
def test_under_jit_scan_cond_and_vmap_with_every_argument_traced(name):
    problems = [random_arguments(i, per_step=False) | {"gamma": 0.5**i, "n": 2 + 5 * i} for i in range(2)]
    problems = [x | {"horizon": x["n"]} for x in problems]

    def step(_, arguments):
        run = jax.vmap(lambda x: outputs(name, x))
        return None, jax.lax.cond(arguments["n"][0] > 0, run, lambda x: [-y for y in run(x)], arguments)

    stacked = jax.tree.map(lambda *xs: np.stack(xs)[None], *problems)
    result = jax.jit(lambda xs: jax.lax.scan(step, None, xs)[1])(stacked)
    assert_close(np.stack(result, 2)[0], np.stack([expected(name, x) for x in problems]))


@pytest.mark.parametrize(
    ("name", "sharded"),
    [(name, "rewards") for name in NAMES] + [("gae", "terminated"), ("gae", "lam"), ("n_step_returns", "n")],
)
def test_under_shard_map_with_one_argument_sharded(name, sharded):
    arguments = random_arguments(0, per_step=False)
    shards = [arguments[sharded], (random_arguments(1, per_step=False) | {"lam": 0.5, "n": 9})[sharded]]
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.sharding.PartitionSpec("i")

    def local(x):
        return [y[None] for y in outputs(name, arguments | {sharded: x[0]})]

    result = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec))(np.stack(shards))
    assert_close(np.stack(result, 1), np.stack([expected(name, arguments | {sharded: x}) for x in shards]))


def test_gradient_of_a_shared_gamma_through_shard_map():
    name = "n_step_returns"
    arguments = random_arguments(0, per_step=False)
    arrays = {key: x for key, x in takes(name, arguments).items() if np.ndim(x)}
    mesh, P = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.sharding.PartitionSpec

    def run(gamma, arrays):
        return outputs(name, arguments | arrays, gamma=gamma, stop_gradient=False)[0]

    sharded = jax.shard_map(run, mesh=mesh, in_specs=(P(), P(None, "i")), out_specs=P(None, "i"))
    up, down = (expected(name, arguments | {"gamma": 0.5 + step}).sum() for step in (1e-6, -1e-6))
    assert_close(jax.jit(jax.grad(lambda gamma: sharded(gamma, arrays).sum()))(0.5), (up - down) / 2e-6)


@each_function
def test_a_second_eager_call_compiles_nothing(name, compilations):
    call(name, random_arguments(0, per_step=False), horizon=2)
    before = compilations()
    call(name, random_arguments(1, per_step=False), gamma=1, lam=0.1, n=11, horizon=11, rho_clip=np.inf)
    assert compilations() == before


def exported(name, length, **changes):
    arguments = takes(name, random_arguments(0, (length, 4)))
    arrays = {key: x for key, x in arguments.items() if np.ndim(x)}
    function = jax.jit(lambda x: outputs(name, arguments | x, **changes))
    return jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(arrays)


@pytest.mark.parametrize(("name", "horizon"), [(name, None) for name in NAMES] + [("discounted_returns", 3)])
def test_lowers_for_accelerators(name, horizon):
    result = exported(name, SHAPE[0], horizon=horizon)
    assert result.platforms == ("cpu", "cuda", "tpu")
    assert {aval.shape for aval in result.out_avals} == {SHAPE}


@pytest.mark.parametrize("name", ["gae", "n_step_returns"])
def test_the_program_does_not_grow_with_the_length_or_n(name):
    short, long = exported(name, SHAPE[0], n=3), exported(name, 5000, n=4000)
    assert long.mlir_module().count("stablehlo.") == short.mlir_module().count("stablehlo.")


@pytest.mark.parametrize(
    ("rewards", "values", "cause"),
    [
        ((4, 3), (4, 3, 2), "the values of an ensemble"),
        ((4, 3), (2, 4, 3), "the values of an ensemble"),
        ((4, 3), (4, 3, 1), "Drop the critic's last axis"),
        ((4, 3, 1), (4, 3), "Drop the last axis of size 1 from the rewards"),
        ((4, 3, 2), (4, 3), "a value of its own"),
        ((4, 3, 1), (4, 3, 2), "an ensemble's"),
        ((4, 3), (3, 4), "Transpose"),
        ((4, 3), (5, 3), "a value of its own"),
        ((4, 3), (4, 4), "true next_obs.*auto-reset"),
    ],
)
def test_values_are_never_broadcast_and_the_error_names_the_cause(rewards, values, cause):
    with pytest.raises(ValueError, match=f"^next_values: expected shape .*{cause}"):
        jxr.lambda_returns(
            np.ones(rewards), np.ones(values), terminated=np.zeros((4, 3)), truncated=None, gamma=1, lam=1, time_axis=1
        )


@each_function
def test_none_is_a_flag_that_is_never_set(name):
    arguments, never = random_arguments(0), np.zeros(SHAPE, bool)
    arguments |= {"terminated": never, "done": never} | ({} if takes(name, {"terminated": 0}) else {"truncated": never})
    assert_close(call(name, arguments, terminated=None, done=None), expected(name, arguments))


@pytest.mark.parametrize("given", ["truncated", "mask", "gamma", "lam", "ratios"])
def test_without_terminated_another_argument_may_lack_the_trailing_axes(given):
    def targets(data):
        arguments = {"ratios": data, "terminated": None, "truncated": None, "gamma": 1, "lam": 1, given: np.ones(3)}
        return jxr.vtrace(data, data, data, **arguments, time_axis=0).targets

    assert jax.eval_shape(targets, np.ones((3, 2))).shape == (3, 2)


def test_none_takes_the_explicit_sharding_of_the_rewards():
    def targets(x):
        return jxr.n_step_returns(x, x, terminated=None, truncated=None, gamma=0.5, n=2, time_axis=0)

    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    ones = jax.device_put(np.ones((2, 4)), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(None, "d")))
    with jax.set_mesh(mesh):
        assert np.asarray(jax.jit(targets)(ones)).tolist() == [[1.75] * 4, [1.5] * 4]


@pytest.mark.parametrize(
    ("name", "value", "advice"), [("done", 0.01, "bernoulli"), ("mask", 0.99, "weights"), ("done", 2.0, "x > 0")]
)
def test_a_flag_that_cannot_be_a_chance_is_not_told_to_become_certain(name, value, advice):
    with pytest.raises(ValueError, match=f"^{name}: expected only 0 or 1, got {value}.*{advice}"):
        jxr.episode_totals(np.ones(3), **{"done": None, name: np.full(3, value)})


def test_a_chance_of_ending_belongs_in_gamma():
    def targets(terminated, gamma=1.0):
        return jxr.lambda_returns(np.ones(3), np.full(3, 10), terminated=terminated, truncated=None, gamma=gamma, lam=1)

    for chance in (0.01, np.full(3, 0.01), jnp.full(3, 0.01)):
        with pytest.raises(ValueError, match=r"got 0.01\. .* terminated=None and gamma=gamma \* \(1 - chance\)"):
            targets(chance)
    assert_close(targets(None, 0.99), [12.67309, 11.791, 10.9])
    # A traced chance cannot be refused, so it gets that meaning.
    assert_close(jax.jit(targets)(np.full(3, 0.01)), [12.67309, 11.791, 10.9])
    assert_close(jax.jit(targets)(np.array([0.5, 1, 0])), [1.5, 1, 11])


@each_function
def test_each_mismatched_shape_is_named(name):
    arguments = takes(name, random_arguments(0))
    for key in [key for key, x in arguments.items() if np.ndim(x) and key != "rewards"]:
        for wrong in (
            arguments[key][:, :1],
            arguments[key][:1],
            arguments[key][..., None],
            arguments[key][0],
        ):
            with pytest.raises(ValueError, match=f"^{key}: expected"):
                call(name, arguments | {key: wrong})


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("gae", {"time_axis": None}, ValueError, "time_axis: required"),
        ("gae", {"time_axis": 2}, ValueError, "time_axis: expected less than 2"),
        ("gae", {"time_axis": -3}, ValueError, "time_axis: expected at least -2"),
        ("gae", {"time_axis": 1.0}, TypeError, "time_axis: expected an int"),
        ("gae", {"time_axis": 1, "terminated": np.zeros(13)}, ValueError, "terminated: .* not the time axis"),
        ("gae", {"truncated": np.zeros(13)}, ValueError, "truncated: expected shape"),
        ("gae", {"truncated": False}, ValueError, "truncated: expected shape"),
        ("gae", {"terminated": False}, ValueError, "terminated: .* pass None for a flag that is never set"),
        ("gae", {"terminated": np.full(SHAPE, 2.0)}, ValueError, "terminated: expected only 0 or 1"),
        ("gae", {"values": None}, TypeError, "values: expected a numeric array"),
        ("gae", {"rewards": np.ones(SHAPE, complex)}, TypeError, "rewards: expected dtype float32"),
        ("gae", {"rewards": 1.0}, ValueError, "rewards: expected an array with a time axis"),
        ("gae", {"gamma": 1.5}, ValueError, r"gamma: expected a number in \[-1, 1\]"),
        ("gae", {"lam": np.nan}, ValueError, r"lam: expected a number in \[0, 1\]"),
        ("gae", {"stop_gradient": "no"}, ValueError, "stop_gradient: expected one of"),
        ("vtrace", {"rho_clip": -1}, ValueError, "rho_clip: expected a number in"),
        ("vtrace", {"pg_rho_clip": np.ones(SHAPE)}, ValueError, "pg_rho_clip: expected a scalar"),
        ("n_step_returns", {"n": 0}, ValueError, "n: expected at least 1"),
        ("n_step_returns", {"n": None}, TypeError, "n: expected an integer"),
        ("discounted_returns", {"horizon": 2.0}, TypeError, "horizon: expected an integer"),
    ],
)
def test_errors_eagerly_and_under_jit(name, changes, error, message):
    def run():
        return outputs(name, random_arguments(0) | changes)

    for function in (run, jax.jit(run)):
        with pytest.raises(error, match=message):
            function()


def test_an_estimate_does_not_unpack():
    with pytest.raises(TypeError, match="Estimate"):
        _, _ = jxr.td_advantage(1, 2, 10, terminated=False, gamma=0.5)
