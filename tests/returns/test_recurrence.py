"""Each form of the recurrence, run on the CPU whatever platform it is meant for."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay.returns import recurrence
from jaxreplay.returns.trajectory import along_time
from tests.returns.model import assert_close, expected, map_arrays, outputs, random_arguments, takes

FORMS = {"scan": recurrence.by_scan, "in_place": recurrence.in_place, "doubling": recurrence.by_doubling}
FORMS["terms_first"] = recurrence.terms_first


def terms(row):
    return row.bootstrap(jnp.where(row.ends, row.next_values, 0)), row.inside(row.gamma)


ESTIMATORS = {name: functools.partial(form, terms) for name, form in FORMS.items()}


def monte_carlo_targets(form, arguments):
    names = ("rewards", "next_values", "terminated", "truncated", "gamma", "mask")
    return along_time(ESTIMATORS[form], 0, False, **{name: arguments[name] for name in names})


@pytest.mark.parametrize(("form", "length"), [*itertools.product(FORMS, [2, 17]), ("doubling", 16)])
def test_form_matches_plain_loops(form, length):
    for seed, end_rate in enumerate([0, 0.05, 0.3]):
        arguments = random_arguments(seed, (length, 4), end_rate=end_rate)
        assert_close(monte_carlo_targets(form, arguments), expected("monte_carlo_advantage", arguments)[0])


@pytest.mark.parametrize("form", FORMS)
def test_form_keeps_nan_inside_its_episode(form):
    arguments = random_arguments(0, (17, 4), end_rate=0)
    arguments["truncated"][[3, 8]] = True
    arguments["rewards"][8] = arguments["gamma"][6] = np.nan
    assert np.flatnonzero(np.isnan(monte_carlo_targets(form, arguments))[:, 0]).tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("form", ["doubling", "terms_first"])
def test_form_has_the_gradient_of_the_scan_with_trailing_axes_and_nan(form):
    arguments = random_arguments(0, (17, 4))
    floats = {name: np.stack([arguments[name]] * 2, -1) for name in ("rewards", "next_values")}
    floats["gamma"] = arguments["gamma"]
    arguments["truncated"][8] = True
    floats["rewards"][9:] = floats["gamma"][9:] = np.nan

    def gradient(form):
        return jax.jit(jax.grad(lambda x: monte_carlo_targets(form, arguments | x)[:9].sum()))(floats)

    jax.tree.map(lambda a, b: assert_close(np.asarray(a)[:9], np.asarray(b)[:9]), gradient(form), gradient("scan"))


@pytest.mark.parametrize("form", ["scan", "in_place"])
def test_the_loop_does_not_copy_its_output(form):
    # A copy in each trip would make the cost quadratic in T.
    arguments = random_arguments(0, (1024, 8), per_step=False)
    compiled = jax.jit(functools.partial(monte_carlo_targets, form)).lower(arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < arguments["rewards"].nbytes


def test_a_rollout_that_outgrows_the_cache_under_shard_map_and_grad():
    small = random_arguments(0)
    large = map_arrays(lambda x: np.tile(x, (1, 2**14)), small)  # each of two shards takes `in_place`
    arrays = takes("lambda_returns", large)
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], ("i",)), jax.sharding.PartitionSpec(None, "i")

    def run(x):
        return outputs("lambda_returns", x, stop_gradient=False)[0]

    def gradient(function, x):
        return jax.jit(jax.grad(lambda lam, x: function(x | {"lam": lam}).sum()))(x["lam"], x)

    sharded = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(np.asarray(jax.jit(sharded)(arrays))[:, -4:], expected("lambda_returns", small)[0])
    assert_close(np.asarray(gradient(sharded, arrays))[:, -4:], gradient(run, takes("lambda_returns", small)))
