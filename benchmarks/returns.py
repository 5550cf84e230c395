"""GAE's advantages and targets, beside the same from `rlax.lambda_returns`."""

import functools

import jax
import numpy as np

import jaxreplay as jxr
from benchmarks.timing import called, micros, print_table, race, ratio

GAMMA, LAMBDA = 0.99, 0.95
CASES = [
    ("time-major", (128, 4096)),
    ("time-major", (1024, 1024)),
    ("time-major", (2048, 8)),
    ("batch-major", (256, 64)),
    ("batch-major", (1024, 1024)),
    ("vmap", (4096, 128)),
]


def ours(rewards, values, next_values, terminated, truncated, *, time_axis):
    flags = {"terminated": terminated, "truncated": truncated}
    estimate = jxr.gae(rewards, values, next_values, **flags, gamma=GAMMA, lam=LAMBDA, time_axis=time_axis)
    return estimate.targets, estimate.advantages


def theirs(rewards, values, next_values, terminated, truncated, *, time_axis):
    """rlax knows no truncation, so it has one array fewer to read."""
    import rlax  # here, since `make accelerator` does without it

    batch = 1 - time_axis
    returns = jax.vmap(rlax.lambda_returns, (batch, batch, batch, None), batch)
    targets = returns(rewards, GAMMA * ~terminated, next_values, LAMBDA)
    return targets, targets - values


def bare(rewards, values, next_values, terminated, truncated):
    """One pass that reads and writes the same bytes, with no recurrence."""
    targets = rewards + GAMMA * next_values * ~(terminated | truncated)
    return targets, targets - values


def contenders(form: str, shape: tuple[int, int], names=("ours", "rlax")) -> dict:
    rng, time_axis = np.random.default_rng(0), int(form != "time-major")
    data = jax.device_put((*rng.standard_normal((3, *shape), np.float32), *(rng.random((2, *shape)) < 0.01)))
    mine, peer = (functools.partial(function, time_axis=time_axis) for function in (ours, theirs))
    if form == "vmap":
        mine = jax.vmap(functools.partial(ours, time_axis=0))
    functions = {"ours": mine, "rlax": peer, "bare": bare}
    return {name: called(jax.jit(functions[name]), *data) for name in names}


def gae(rounds: int) -> None:
    def row(form, shape):
        times = race(contenders(form, shape), rounds)
        return {
            "arrays": "{}, {} x {}".format(form, *shape),
            "µs": f"{micros(times['ours']):.0f}",
            "rlax µs": f"{micros(times['rlax']):.0f}",
            "against rlax": f"{ratio(times['rlax'], times['ours']):.2f}x",
        }

    print_table("GAE with targets", (row(*case) for case in CASES))
