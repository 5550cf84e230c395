"""One scatter and one gather of a workload's bytes, with no buffer around them: about the least that a step can cost.

It knows no episodes, priorities, ids or weights, and it keeps all fields of a step in one row of one table.
"""

import math

import jax
import jax.numpy as jnp

from benchmarks.network import initial_weights, learn
from benchmarks.workloads import Workload
from jaxreplay.storage.layout import for_platform

SCALAR_BYTES = 10  # of an action, a reward and two flags


def bare(w: Workload):
    """A step like that of `workloads.ours`, with the same network, and its state."""
    size, frames = math.prod(w.obs_shape), ["obs"] if w.compact else ["obs", "next_obs"]
    width = for_platform().width(size * len(frames) + math.ceil(SCALAR_BYTES / jnp.dtype(w.obs_dtype).itemsize))
    span = (w.length or w.stack) + w.compact  # without `next_obs`, it reads one more row

    def step(carry, inputs):
        (table, head), layer = carry
        new = [getattr(inputs[0], name).reshape(w.envs, size) for name in frames]
        new.append(jnp.tile(inputs[0].reward[:, None].astype(table.dtype), width - size * len(frames)))
        rows = jnp.arange(w.envs, dtype=jnp.uint32) * w.rows + head
        table = table.at[rows].set(jnp.concatenate(new, 1), unique_indices=True)
        start = jax.random.bits(inputs[1], (w.batch, 1), jnp.uint32) % (w.capacity - span)
        rows = jax.lax.optimization_barrier(start + jnp.arange(span, dtype=jnp.uint32)[None])
        batch = table.at[rows].get(mode="promise_in_bounds")
        obs, next_obs = (batch[:, :-1], batch[:, 1:]) if w.compact else (batch, batch[..., size:])
        reward = obs[:, : w.length or 1, -1].astype(jnp.float32)
        layer, _ = learn(layer, obs[..., :size], reward, next_obs[..., :size])
        return ((table, (head + 1) % w.rows), layer), batch

    return step, ((jnp.ones((w.capacity, width), w.obs_dtype), jnp.uint32(0)), initial_weights())
