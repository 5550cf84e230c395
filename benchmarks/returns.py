"""GAE beside rlax, and beside one pass over its arrays."""

import jax
import numpy as np
import rlax

import jaxreplay as jxr
from benchmarks.timing import called, micros, print_table, race, ratio

GAMMA, LAMBDA = 0.99, 0.95


@jax.jit
def ours(rewards, values, next_values, terminated, truncated):
    flags = {"terminated": terminated, "truncated": truncated}
    return jxr.gae(rewards, values, next_values, **flags, gamma=GAMMA, lam=LAMBDA, time_axis=0).advantages


@jax.jit
def theirs(rewards, values, terminated):
    """rlax reads T + 1 values and knows no truncation, so it has two arrays fewer to read."""
    estimate = jax.vmap(rlax.truncated_generalized_advantage_estimation, (1, 1, None, 1), 1)
    return estimate(rewards, GAMMA * ~terminated, LAMBDA, values)


@jax.jit
def one_pass(rewards, values, next_values, terminated, truncated):
    return rewards + next_values * (terminated | truncated) - values


def gae(rounds: int) -> None:
    def row(shape):
        rng = np.random.default_rng(0)
        rewards, values = rng.standard_normal((2, shape[0] + 1, shape[1]), np.float32)
        data = jax.device_put((rewards[:-1], values[:-1], values[1:], *(rng.random((2, *shape)) < 0.01)))
        peer = called(theirs, data[0], jax.device_put(values), data[3])
        times = race({"ours": called(ours, *data), "rlax": peer, "floor": called(one_pass, *data)}, rounds)
        return {
            "T x B": "{} x {}".format(*shape),
            "µs": f"{micros(times['ours']):.0f}",
            "rlax µs": f"{micros(times['rlax']):.0f}",
            "against rlax": f"{ratio(times['rlax'], times['ours']):.2f}x",
            "over the floor": f"{ratio(times['ours'], times['floor']):.2f}x",
        }

    print_table("GAE advantages", map(row, [(128, 4096), (1024, 1024), (2048, 8)]))
