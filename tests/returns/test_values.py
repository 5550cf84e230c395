"""The numbers: against other programs, plain loops and each other."""

import json
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from tests.returns.model import NAMES, assert_close, call, expected, random_arguments, takes

with warnings.catch_warnings(action="ignore"):  # its dependencies use deprecated parts of JAX
    import rlax

CASES = json.loads((pathlib.Path(__file__).parents[1] / "data" / "returns.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_reference_values(case, x64):
    # Padding to one length saves a compilation for each case.
    length = len(case["inputs"]["rewards"])
    inputs = case["inputs"] | {"mask": [True] * length}
    inputs = {name: np.pad(x, (0, 18 - length)) for name, x in inputs.items()}
    config = {name: float(x) if x == "inf" else x for name, x in case["config"].items()}
    result = call(case["kind"], {"truncated": np.zeros(18, bool)} | inputs | config)
    tolerance = {"rtol": 1e-7, "atol": 1e-9} if x64 else {"rtol": 1e-4, "atol": 1e-5}
    assert result.dtype == (np.float64 if x64 else np.float32)
    np.testing.assert_allclose(result[:, :length], list(case["expected"].values()), **tolerance)


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_matches_plain_loops(name, per_step):
    for seed, end_rate in enumerate([0, 0.05, 0.1, 0.1, 0.2, 0.5, 1]):
        arguments = random_arguments(seed, per_step=per_step, end_rate=end_rate)
        assert_close(call(name, arguments), expected(name, arguments))


@pytest.mark.parametrize("name", ["n_step_returns", "discounted_returns"])
def test_every_window_length(name):
    for n in [*range(1, 18), 2**31 - 1]:
        for end_rate in (0, 0.1):
            arguments = random_arguments(n, end_rate=end_rate) | {"n": n, "horizon": n}
            assert_close(call(name, arguments), expected(name, arguments))


def chained(arguments):
    """Makes `next_values[t]` equal `values[t + 1]`, and drops truncation, as rlax assumes."""
    values = np.concatenate([arguments["values"][:1], arguments["next_values"][:-1]])
    return arguments | {"values": values, "truncated": None, "done": arguments["terminated"]}


def rlax_result(name, x):
    r, v, next_v, lam = x["rewards"], x["values"], x["next_values"], x["lam"]
    d = jnp.where(x["terminated"], 0, x["gamma"])
    match name:
        case "gae":
            all_values = jnp.concatenate([v[:1], next_v])
            advantages = rlax.truncated_generalized_advantage_estimation(r, d, lam, all_values)
            return [v + advantages, advantages]
        case "td_advantage":
            errors = jax.vmap(rlax.td_learning)(v, r, d, next_v)
            return [v + errors, errors]
        case "monte_carlo_advantage":
            targets = rlax.discounted_returns(r, d, next_v)
            return [targets, targets - v]
        case "vtrace":
            out = rlax.vtrace_td_error_and_advantage(v, next_v, r, d, x["ratios"], lam, 1.5, 0.75)
            return [v + out.errors, out.pg_advantage]
        case "lambda_returns":
            return [rlax.lambda_returns(r, d, next_v, lam)]
        case "n_step_returns":
            return [rlax.n_step_bootstrapped_returns(r, d, next_v, 3)]
        case "retrace":
            traces = lam * jnp.minimum(1, x["next_ratios"])
            return [rlax.general_off_policy_returns_from_q_and_v(x["next_q"][:-1], next_v, r, d, traces[:-1])]
        case "discounted_returns":
            return [rlax.discounted_returns(r, d, jnp.zeros_like(r))]


def assert_matches_rlax(name, arguments):
    arrays = {key: x for key, x in arguments.items() if np.ndim(x)}
    with jax.numpy_dtype_promotion("standard"):
        theirs = jax.jit(jax.vmap(lambda x: rlax_result(name, x), in_axes=1, out_axes=1))(arrays)
    assert_close(call(name, arguments, mask=None), np.stack(theirs))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "episode_totals"])
def test_matches_rlax(name):
    assert_matches_rlax(name, chained(random_arguments(0)))


def test_matches_rlax_on_a_rollout_that_outgrows_the_cache():
    assert_matches_rlax("lambda_returns", chained(random_arguments(0, (64, 4096))))


def test_identities():
    arguments = random_arguments(0, per_step=False)
    ends = arguments["done"][:-1]
    values = np.where(ends, arguments["values"][1:], arguments["next_values"][:-1])
    arguments["values"] = np.concatenate([arguments["values"][:1], values])
    ones = np.ones_like(arguments["ratios"])
    gae = call("gae", arguments)
    td, monte_carlo = call("td_advantage", arguments), call("monte_carlo_advantage", arguments)

    assert_close(call("gae", arguments, lam=0), td)
    assert_close(call("gae", arguments, lam=1), monte_carlo)
    assert_close(call("vtrace", arguments, ratios=ones, pg_rho_clip=1), gae)
    assert_close(call("lambda_returns", arguments), gae[:1])
    assert_close(call("retrace", arguments, next_q=arguments["next_values"], next_ratios=ones), gae[:1])
    assert_close(call("n_step_returns", arguments, n=1), td[:1])
    assert_close(call("n_step_returns", arguments, n=100), monte_carlo[:1])
    no_bootstrap = call("monte_carlo_advantage", arguments, next_values=0 * ones)
    assert_close(call("discounted_returns", arguments), no_bootstrap[:1])


def test_gae_cuts_after_the_terminal_step():
    flags = {"terminated": [0, 1, 0], "truncated": None}
    estimate = jxr.gae([1, 2, 4], [0, 0, 0], [0, 0, 0], **flags, gamma=0.5, lam=1)
    assert estimate.advantages.tolist() == [2, 2, 4]


def test_terminated_wins_over_truncated():
    flags = {"terminated": [0, 1, 1], "truncated": [1, 0, 1]}
    estimate = jxr.gae([1, 1, 1], [0, 0, 0], [10, 10, 10], **flags, gamma=0.5, lam=1)
    assert estimate.targets.tolist() == [6, 1, 1]


def test_a_large_reward_costs_other_sums_no_digits():
    rewards = [1, 1, 1, 1e30]
    assert jxr.discounted_returns(rewards, done=[0, 0, 0, 0], horizon=2).tolist()[:2] == [2, 2]
    assert jxr.episode_totals(rewards, done=[0, 0, 1, 0]).tolist()[:3] == [3, 3, 3]


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_is_computed_in_float32(name):
    arguments = takes(name, random_arguments(0))
    floats = {k: x for k, x in arguments.items() if np.ndim(x) and x.dtype == np.float32}
    narrow = {k: jnp.asarray(x, jnp.bfloat16) for k, x in floats.items()}
    result = call(name, arguments | narrow)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result, call(name, arguments | {k: np.float32(x) for k, x in narrow.items()}))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8, jnp.float32, bool])
def test_sums_of_narrow_types_are_float32(dtype, x64):
    result = jxr.discounted_returns(np.ones(3001, dtype), done=np.zeros(3001, bool))
    assert (result.dtype, result.weak_type, result.tolist()[0]) == (np.float32, False, 3001)
