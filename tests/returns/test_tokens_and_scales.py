"""Skipped rows, groups, priorities of sequences, and the functions that squash values."""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay.returns import recurrence

T, B = 14, 12


def folded(rows):
    """The agent's steps of one stream, each with its index and the run after it."""
    steps, open_step = [], None
    for t, row in enumerate(rows):
        row = row | {"truncated": row["truncated"] or t + 1 == len(rows) or not rows[t + 1]["mask"]}
        if row["mask"] and not row["skip"]:
            steps.append(open_step := row | {"t": t})
        elif row["mask"] and open_step:
            open_step["rewards"] += row["rewards"]
            open_step |= {name: row[name] for name in ("next_values", "terminated", "truncated")}
        if not row["mask"] or row["terminated"] or row["truncated"]:
            open_step = None
    return steps


def by_hand(rows, horizon):
    """The advantages, targets and returns."""
    results, steps = np.zeros((3, len(rows))), folded(rows)
    for i, first in enumerate(steps):
        trace = discount = 1
        for k, step in enumerate(steps[i:]):
            bootstrap = 0 if step["terminated"] else step["gamma"] * step["next_values"]
            results[:2, first["t"]] += trace * (step["rewards"] + bootstrap - step["values"])
            results[2, first["t"]] += discount * step["rewards"] * (k < (horizon or T))
            if step["terminated"] or step["truncated"]:
                break
            trace, discount = trace * step["gamma"] * step["lam"], discount * step["gamma"]
        results[1, first["t"]] += first["values"]
    return results


@pytest.mark.parametrize(("horizon", "settings"), [(None, "scalar"), (None, "by-row"), (2, "by-row"), (3, "doubling")])
def test_skipped_rows_are_folded_into_their_step(horizon, settings, monkeypatch):
    rng = np.random.default_rng([horizon or 0, len(settings)])
    length = T - (settings == "doubling")  # another shape, so that it is traced anew
    if settings == "doubling":
        monkeypatch.setattr(recurrence, "terms_first", recurrence.by_doubling)
    data = {name: rng.normal(size=(B, length)) for name in ("rewards", "values", "next_values")}
    chances = {"terminated": 0.1, "truncated": 0.1, "skip": 0.5, "mask": 0.9}
    data |= {name: rng.random((B, length)) < chance for name, chance in chances.items()}
    data |= {name: rng.random((B, length) if settings == "by-row" else ()) for name in ("gamma", "lam")}
    data["values"][data["skip"]] = np.nan
    data["next_values"][:, :-1][(data["skip"] & data["mask"])[:, 1:] & ~data["truncated"][:, :-1]] = np.nan

    estimate = jxr.gae(**data, time_axis=1)
    shared = {name: data[name] for name in ("gamma", "mask", "skip")} | {"done": data["terminated"] | data["truncated"]}
    returns = jxr.discounted_returns(np.stack([data["rewards"]] * 2, -1), **shared, horizon=horizon, time_axis=1)
    found = np.stack([estimate.advantages, estimate.targets, np.asarray(returns)[..., 1]], 1)
    for b in range(B):
        rows = [{name: np.broadcast_to(x, (B, length))[b, t] for name, x in data.items()} for t in range(length)]
        np.testing.assert_allclose(found[b], by_hand(rows, horizon), atol=1e-5, equal_nan=False)


def test_a_tools_tokens_do_not_cut_the_credit():
    def advantages(values):
        flags = {"terminated": [0, 0, 0, 0, 1], "truncated": None, "skip": [0, 1, 1, 0, 0], "stop_gradient": False}
        return jxr.gae([0, 0, 0, 0, 8], values, jnp.roll(values, -1), **flags, gamma=1, lam=0.5).advantages

    assert advantages(np.float32([1, 50, 50, 2, 4])).tolist() == [3, 0, 0, 4, 4]
    gradient = jax.jit(jax.grad(lambda v: advantages(v)[0]))
    assert gradient(np.float32([1, np.nan, np.nan, 2, 4])).tolist() == [-1, 0, 0, 0.5, 0.25]
    with pytest.raises(ValueError, match="skip: expected shape"):
        jxr.discounted_returns([1, 2], done=[0, 0], skip=True)


@pytest.mark.parametrize(("baseline", "normalize"), list(itertools.product(["mean", "leave_one_out"], [True, False])))
def test_group_advantages_match_their_definition(baseline, normalize):
    rng = np.random.default_rng(0)
    mask = rng.random((4, 30)) < 0.6
    rewards = np.where(mask, rng.normal(size=mask.shape), np.nan)
    found = jxr.group_advantages(rewards, axis=0, baseline=baseline, normalize=normalize, epsilon=0.1, mask=mask)
    assert set(mask.sum(0)) == {0, 1, 2, 3, 4}
    for i, column in np.ndindex(mask.shape):
        group, expected = rewards[mask[:, column], column].tolist(), 0
        if mask[i, column] and len(group) > 1:
            compared = [r for r in group if baseline == "mean" or r != rewards[i, column]]
            expected = (rewards[i, column] - statistics.mean(compared)) / (statistics.stdev(group) + 0.1) ** normalize
        assert np.asarray(found)[i, column] == pytest.approx(expected, abs=1e-5)


def test_equal_rewards_give_exactly_zero_and_a_finite_gradient():
    rewards = np.tile(np.float32([[0.1], [0.7], [1e4 / 3], [-1e30]]), 7)
    assert not np.asarray(jxr.group_advantages(rewards, axis=-1, epsilon=0)).any()
    assert np.isfinite(jax.jit(jax.grad(lambda r: jxr.group_advantages(r, axis=1)[:, 0].sum()))(rewards)).all()
    np.testing.assert_allclose(
        jxr.group_advantages([1, 0, 0, 0], axis=0).tolist()[:2], [1.499997, -0.499999], atol=3e-7
    )


def test_sequence_priorities():
    errors, mask = [[1, -2, 6, np.nan], [np.nan] * 4], [[1, 1, 1, 0], [0] * 4]
    np.testing.assert_allclose(jxr.sequence_priorities(errors, mask=mask), [5.7, 0], rtol=1e-6)
    assert jax.jit(jxr.sequence_priorities)(jnp.bfloat16([1, -3]), mask=None, eta=0.0) == 2


PAIRS = [
    (jxr.symlog, jxr.symexp, {1: 0.693147, -10: -2.397895, 1000: 6.908755}, 1),
    (jxr.signed_hyperbolic, jxr.signed_parabolic, {3: 1.003, -8: -2.008, 99: 9.099}, 0.501),
    (lambda x: jxr.signed_hyperbolic(x, 0), lambda x: jxr.signed_parabolic(x, 0), {3: 1, -8: -2}, 0.5),
]


@pytest.mark.parametrize(("squash", "expand", "values", "slope"), PAIRS)
def test_an_inverse_pair(squash, expand, values, slope):
    x = np.outer([-1, 1], [0, *np.geomspace(1e-6, 1e6, 2000), np.inf]).astype(np.float32)
    known = np.asarray(squash(np.resize(np.float32(list(values)), x.shape)))[0, : len(values)]
    np.testing.assert_allclose(known, list(values.values()), rtol=1e-6)
    np.testing.assert_allclose(expand(squash(x)), x, rtol=1e-5, equal_nan=False)
    slopes = jax.jit(lambda x: (jax.grad(squash)(x), jax.grad(expand)(x)))(0.0)
    assert jax.device_get(slopes) == pytest.approx((slope, 1 / slope))
    assert jax.eval_shape(squash, np.ones((), jnp.bfloat16)).dtype == jnp.float32


def test_wrong_calls_say_why():
    for call, message in [
        (lambda: jxr.group_advantages([1, 2], axis=1), "axis: expected less than 1"),
        (lambda: jxr.group_advantages([1, 2], axis=0, baseline="median"), "baseline: expected one of"),
        (lambda: jxr.group_advantages([[1, 2]], axis=1, mask=[1, 1]), "mask: expected shape"),
        (lambda: jxr.sequence_priorities(1.0, mask=None), "last axis is time"),
        (lambda: jxr.sequence_priorities([1.0], mask=None, eta=2), "eta: expected a number"),
        (lambda: jxr.signed_parabolic(1.0, -1), "eps: expected a number"),
        (lambda: jxr.symlog(1j), "x: expected dtype float32"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
