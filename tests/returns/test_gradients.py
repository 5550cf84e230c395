"""Derivatives, and what must stay out of both them and the values."""

import functools

import jax
import numpy as np
import pytest

from tests.returns.model import NAMES, SHAPE, assert_close, call, expected, outputs, random_arguments, takes

FLOATS = ("rewards", "values", "next_values", "next_q", "ratios", "next_ratios", "gamma", "lam")
VARIANTS = [(name, None) for name in NAMES] + [("discounted_returns", 6)]
each_variant = pytest.mark.parametrize(("name", "horizon"), VARIANTS)


@functools.partial(jax.jit, static_argnums=0)
def _gradients(name, arguments, weights):
    floats = takes(name, {key: arguments[key] for key in FLOATS})
    result, pull_back = jax.vjp(lambda x: outputs(name, arguments | x, stop_gradient=False), floats)
    return result, pull_back([weights] * len(result))[0]


def gradients(name, arguments, weights=None):
    """The result, and the gradient of its weighted sum. `n` and `horizon` are traced."""
    weights = np.ones(SHAPE) if weights is None else weights
    return jax.device_get(_gradients(name, arguments, weights.astype(np.float32)))


def with_nan(arguments, where, names):
    return arguments | {name: np.where(where, np.float32("nan"), arguments[name]) for name in names}


@each_variant
def test_gradients_match_differences_of_the_plain_loops(name, horizon):
    rng = np.random.default_rng(0)
    arguments, weights = random_arguments(1) | {"horizon": horizon}, rng.normal(size=SHAPE)
    result, grads = gradients(name, arguments, weights)
    assert_close(result, expected(name, arguments))
    for key, grad in grads.items():
        step = 1e-6 * rng.normal(size=SHAPE)
        up, down = (expected(name, arguments | {key: arguments[key] + s}) for s in (step, -step))
        assert np.sum(grad * step) == pytest.approx(np.sum(weights * (up - down)) / 2, rel=1e-3, abs=1e-11)


@each_variant
def test_nan_that_is_never_read_changes_nothing(name, horizon):
    clean = random_arguments(2, end_rate=0.2) | {"horizon": horizon}
    ends = clean["done"] | ~np.roll(clean["mask"], -1, axis=0)
    ends[-1] = True
    dirty = with_nan(clean, ~clean["mask"], FLOATS)
    dirty = with_nan(dirty, clean["terminated"], ["next_values", "gamma"])
    dirty = with_nan(dirty, ends, ["next_q", "next_ratios", "lam"])
    assert_close(call(name, dirty), expected(name, clean))
    jax.tree.map(assert_close, gradients(name, dirty), gradients(name, clean))


@each_variant
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_nan_does_not_leave_its_episode(name, horizon, flag):
    clean = random_arguments(3, end_rate=0) | {"horizon": horizon}
    for key in (flag, "done"):
        clean[key][[3, 8]] = True
    middle = np.zeros(SHAPE, bool)
    middle[4:9] = True
    dirty = with_nan(clean, middle, FLOATS)
    assert_close(call(name, dirty)[:, ~middle], expected(name, clean)[:, ~middle])
    jax.tree.map(lambda a, b: assert_close(a[~middle], b[~middle]), gradients(name, dirty), gradients(name, clean))


def test_nan_behind_a_terminal_stays_out_of_the_gradient_of_a_scalar_gamma():
    clean = random_arguments(4, per_step=False)
    dirty = with_nan(clean, clean["terminated"], ["next_values"])
    jax.tree.map(assert_close, gradients("lambda_returns", dirty), gradients("lambda_returns", clean))


def test_nan_stays_inside_the_windows_that_hold_it():
    arguments = random_arguments(5, end_rate=0)
    arguments["rewards"][7] = np.nan
    result = call("n_step_returns", arguments, n=3)
    assert np.flatnonzero(np.isnan(result[0, :, 0])).tolist() == [5, 6, 7]


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, {"stop_gradient": True})])
def test_the_gradient_is_stopped_by_default(name):
    arguments = random_arguments(0)
    floats = {key: arguments[key] for key in FLOATS}
    tangents = jax.jit(lambda at: jax.jvp(lambda x: outputs(name, arguments | x), (at,), (at,))[1])(floats)
    assert not np.any(tangents)


@pytest.mark.parametrize("name", ["lambda_returns", "n_step_returns"])
def test_second_derivative(name):
    arguments = {"rewards": [1, 2, 4], "next_values": [0, 0, 8], "terminated": [0, 0, 0], "truncated": None}

    def first(gamma):  # 1 + 2 gamma + 4 gamma^2 + 8 gamma^3
        return outputs(name, arguments, gamma=gamma, lam=1, n=3, stop_gradient=False)[0][0]

    assert jax.jit(jax.grad(jax.grad(first)))(0.5) == 32
