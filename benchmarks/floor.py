"""The floor of a replay step: a bare write and gather of the same bytes."""

import jax
import jax.numpy as jnp

from benchmarks.workloads import Workload, example


def floor_step(w: Workload):
    """Writes each step to the next row, and gathers a batch from rows that cost next to nothing to choose."""
    fields = ["obs", "action", "reward", "terminated", *["next_obs"] * (w.stack == 1)]

    def step(state, inputs):
        (store, row), words = state, jax.random.key_data(inputs[1])
        slots = jnp.arange(w.envs, dtype=jnp.uint32) * w.rows + row
        store = {
            name: column.at[slots].set(getattr(inputs[0], name).reshape(w.envs, *column.shape[1:]), mode="drop")
            for name, column in store.items()
        }
        starts = jnp.arange(w.batch, dtype=jnp.uint32) * (words[0] | 1) + words[1]
        starts = (starts ^ starts >> 15) * 0x2C1B3C6D >> 8

        def gather(name, start, count):
            slots = (starts[:, None] + start + jnp.arange(count, dtype=jnp.uint32)) % w.capacity
            return store[name].at[jax.lax.optimization_barrier(slots.ravel())].get(mode="clip")

        batch = {name: gather(name, 0, w.length or (w.stack if name == "obs" else 1)) for name in fields}
        if w.stack > 1:
            batch["next_obs"] = gather("obs", w.n_step, w.stack)
        return (store, (row + 1) % w.rows), batch

    leaves = {name: getattr(example(w), name) for name in fields}
    store = {name: jnp.ones((w.capacity + 1, *[x.size] * bool(x.ndim)), x.dtype) for name, x in leaves.items()}
    return step, (store, jnp.uint32(0))
