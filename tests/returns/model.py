"""Plain-Python models of the return functions, and random arguments for them.

A model takes the rows of one stretch, of which only the last may end an episode, and gives the
result for the first row.
"""

import inspect
from types import SimpleNamespace

import jax
import numpy as np

import jaxreplay as jxr

SHAPE = (13, 4)


def bootstrap(row, value):
    return row.rewards if row.terminated else row.rewards + row.gamma * value


def td_error(row):
    return bootstrap(row, row.next_values) - row.values


def discounted_returns(rows):
    row, *rest = rows[: rows[0].horizon]
    return row.rewards + row.gamma * discounted_returns(rest) if rest else row.rewards


def n_step_returns(rows):
    row, *rest = rows[: rows[0].n]
    return bootstrap(row, n_step_returns(rest) if rest else row.next_values)


def lambda_returns(rows):
    row, *rest = rows
    if not rest:
        return bootstrap(row, row.next_values)
    return bootstrap(row, (1 - row.lam) * row.next_values + row.lam * lambda_returns(rest))


def retrace(rows):
    row, *rest = rows
    correction = row.lam * min(1, row.next_ratios) * (retrace(rest) - row.next_q) if rest else 0
    return bootstrap(row, row.next_values + correction)


def td_advantage(rows):
    return bootstrap(rows[0], rows[0].next_values), td_error(rows[0])


def monte_carlo_advantage(rows):
    row, *rest = rows
    target = bootstrap(row, monte_carlo_advantage(rest)[0] if rest else row.next_values)
    return target, target - row.values


def gae(rows):
    row, *rest = rows
    advantage = td_error(row) + (row.gamma * row.lam * gae(rest)[1] if rest else 0)
    return row.values + advantage, advantage


def vtrace(rows):
    row, *rest = rows
    target = row.values + min(row.rho_clip, row.ratios) * td_error(row)
    following = row.next_values
    if rest:
        next_target = vtrace(rest)[0]
        target += row.gamma * row.lam * min(1, row.ratios) * (next_target - rest[0].values)
        following = row.lam * next_target + (1 - row.lam) * rest[0].values
    return target, min(row.pg_rho_clip, row.ratios) * (bootstrap(row, following) - row.values)


ESTIMATES = {model.__name__: model for model in (gae, td_advantage, monte_carlo_advantage, vtrace)}
MODELS = ESTIMATES | {m.__name__: m for m in (lambda_returns, n_step_returns, retrace, discounted_returns)}
NAMES = [*MODELS, "episode_totals"]


def expected(name, arguments):
    """What `call` should give for `[T, E]` arguments."""
    length, width = arguments["rewards"].shape
    result = np.zeros((2 if name in ESTIMATES else 1, length, width))
    for e in range(width):
        for stretch in stretches(arguments, e):
            for i, row in enumerate(stretch):
                total = sum(other.rewards for other in stretch)
                result[:, row.t, e] = total if name == "episode_totals" else MODELS[name](stretch[i:])
    return result


def stretches(arguments, e):
    """The unmasked rows of one environment, cut at every end."""
    result = [[]]
    for t in range(len(arguments["rewards"])):
        row = SimpleNamespace(t=t, **{k: x[t, e].item() if np.ndim(x) else x for k, x in arguments.items()})
        masked = row.mask is False
        if not masked:
            result[-1].append(row)
        if masked or row.terminated or row.truncated:
            result.append([])
    return result


def random_arguments(seed, shape=SHAPE, *, per_step=True, end_rate=0.1):
    """Arguments for all nine functions. `per_step` adds a mask and makes `gamma` and `lam` arrays."""
    rng = np.random.default_rng(seed)
    data = {name: rng.normal(size=shape) for name in ("rewards", "values", "next_values", "next_q")}
    data |= {name: rng.uniform(0.1, 2, shape) for name in ("ratios", "next_ratios")}
    data |= {name: rng.uniform(0.5, 1, shape) for name in ("gamma", "lam")}
    arguments = {name: x.astype(np.float32) for name, x in data.items()}
    arguments |= {name: rng.random(shape) < end_rate for name in ("terminated", "truncated")}
    arguments |= {"mask": rng.random(shape) >= end_rate, "rho_clip": 1.5, "pg_rho_clip": 0.75}
    arguments |= {"done": arguments["terminated"] | arguments["truncated"], "n": 3, "horizon": None}
    return arguments if per_step else arguments | {"gamma": 0.875, "lam": 0.75, "mask": None}


def takes(name, arguments):
    """Those of the arguments that the function has."""
    parameters = inspect.signature(getattr(jxr, name)).parameters
    return {key: value for key, value in arguments.items() if key in parameters}


def outputs(name, arguments, **changes):
    """The function's result as a list: the targets and the advantages, or its one array."""
    return jax.tree.leaves(getattr(jxr, name)(**takes(name, {"time_axis": 0} | arguments | changes)))


def call(name, arguments, **changes):
    return np.stack(outputs(name, arguments, **changes))


def call_case(case):
    """`call` for a case of `data/returns.json`. Padding all to one length saves a compilation for each."""
    length = len(case["inputs"]["rewards"])
    inputs = {name: np.pad(x, (0, 18 - length)) for name, x in (case["inputs"] | {"mask": [True] * length}).items()}
    config = {name: float(x) if x == "inf" else x for name, x in case["config"].items()}
    return call(case["kind"], {"truncated": np.zeros(18, bool)} | inputs | config)[:, :length]


def map_arrays(function, arguments):
    return {name: function(x) if np.ndim(x) else x for name, x in arguments.items()}


def assert_close(actual, desired):
    assert np.shape(actual) == np.shape(desired)
    np.testing.assert_allclose(actual, desired, rtol=1e-4, atol=1e-5, equal_nan=False)
