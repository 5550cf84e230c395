"""A scatter and a gather of a workload's bytes, with no buffer around them: about the least that a step can cost.

It knows no episodes, priorities, ids or weights, and it draws rows whether or not they were written.
"""

import math

import jax
import jax.numpy as jnp

from benchmarks.network import initial_weights, learn
from benchmarks.workloads import Workload, example


def bare(w: Workload):
    """A step like that of `workloads.ours`, with the same network, and its state."""
    names = ["obs", "action", "reward", "terminated", "truncated", *["next_obs"] * (not w.compact)]
    one = {name: getattr(example(w), name) for name in names}

    def flat(leaf, like):
        return leaf.reshape(-1, math.prod(like.shape)) if like.ndim else leaf.reshape(-1)

    def step(carry, inputs):
        (tables, head), layer = carry
        rows = jnp.arange(w.envs, dtype=jnp.uint32) * w.rows + head
        added = {name: flat(getattr(inputs[0], name), one[name]) for name in names}
        tables = jax.tree.map(lambda table, new: table.at[rows].set(new, unique_indices=True), tables, added)
        start = jax.random.bits(inputs[1], (w.batch, 1), jnp.uint32) % (w.capacity - (w.length or w.stack))

        def read(name, later=0):
            span = w.length or (w.stack if "obs" in name else 1)
            return tables[name].at[start + later + jnp.arange(span, dtype=jnp.uint32)].get(mode="promise_in_bounds")

        batch = {name: read(name) for name in names} | ({"next_obs": read("obs", 1)} if w.compact else {})
        layer, _ = learn(layer, batch["obs"], batch["reward"], batch["next_obs"])
        return ((tables, (head + 1) % w.rows), layer), batch

    tables = {name: jnp.ones((w.capacity, *flat(leaf, leaf).shape[1:]), leaf.dtype) for name, leaf in one.items()}
    return step, ((tables, jnp.uint32(0)), initial_weights())
