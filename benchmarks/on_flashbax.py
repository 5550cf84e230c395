"""The same steps on flashbax, with the glue that it leaves to its user.

The faster of its two layouts counts, but `compact` is compared only with the one that stores no `next_obs`. Its
sequences cross episode ends, so ours use `boundary="cross"`. The trajectories are those of a `TrajectoryBuffer`, and
there neither side stores `next_obs`.
"""

import functools
import warnings

import flashbax
import jax
import jax.numpy as jnp

from benchmarks.network import initial_weights, learn
from benchmarks.workloads import ALPHA, BETA, EPSILON, GAMMA, QUEUE, Workload, example, fill


def make_flashbax(w: Workload, span: int):
    settings = {
        "add_batch_size": w.envs,
        "sample_batch_size": w.batch,
        "sample_sequence_length": span,
        "period": 1,
    }
    settings |= {"min_length_time_axis": span, "max_length_time_axis": w.rows}
    with warnings.catch_warnings(action="ignore"):
        if w.prioritized:
            device = w.peer_device or jax.default_backend()
            return flashbax.make_prioritised_trajectory_buffer(**settings, priority_exponent=ALPHA, device=device)
        return flashbax.make_trajectory_buffer(**settings)


def flashbax_step(w: Workload, *, keep_next_obs: bool, learner=learn):
    """The step of `workloads.ours`, with glue for the same batch.

    Without `keep_next_obs` the successor is the next step's `obs`, as flashbax's own flat buffer has it.
    That stores half as much, and is wrong at a truncation.
    """
    fields = ["obs", "action", "reward", "terminated", "truncated", *["next_obs"] * keep_next_obs]
    span = (w.length or w.n_step + w.stack - 1) + (not keep_next_obs)
    buffer = make_flashbax(w, span)

    def extend(state, steps):
        return buffer.add(state, {name: getattr(steps, name).swapaxes(0, 1) for name in fields})

    def step(carry, inputs):
        state = extend(carry[0], jax.tree.map(lambda leaf: leaf[None], inputs[0]))
        sample = buffer.sample(state, inputs[1])
        batch = (sequences if w.length else transitions)(w, sample.experience)
        if w.prioritized:
            batch |= {"ids": sample.indices, "weights": weights(sample.probabilities)}
        layer, errors = learner(carry[1], batch["obs"], batch["reward"], batch["next_obs"], batch.get("weights", 1.0))
        if w.prioritized:
            state = buffer.set_priorities(state, sample.indices, jnp.abs(errors) + EPSILON)
        return (state, layer), batch

    state = buffer.init({name: getattr(example(w), name) for name in fields})
    return step, (fill(extend, jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), state), w), initial_weights())


def flashbax_layouts(w: Workload) -> dict:
    """By name, a function that gives `flashbax_step` for each layout that stores no more than ours does."""
    keeps = {"successor": False} | ({} if w.compact or w.any_pytree else {"pairs": True})
    return {name: functools.partial(flashbax_step, w, keep_next_obs=keep) for name, keep in keeps.items()}


def flashbax_queue(w: Workload = QUEUE):
    queue = flashbax.make_trajectory_queue(w.capacity, 1, w.batch, w.batch)

    def step(state, inputs):
        return queue.sample(queue.add(state, jax.tree.map(lambda leaf: leaf[None], inputs[0])))

    return step, queue.init(example(w))


def weights(probabilities, beta=BETA):
    """flashbax can return rows of probability 0, which must not count."""
    raw = jnp.where(probabilities > 0, probabilities**-beta, 0)
    return raw / jnp.maximum(raw.max(), 1)


def sequences(w: Workload, window):
    if "next_obs" in window:
        return dict(window)
    return {name: leaf[:, :-1] for name, leaf in window.items()} | {"next_obs": window["obs"][:, 1:]}


def transitions(w: Workload, window):
    """N-step sums and frame stacks from windows of `[B, span]` that start `stack - 1` steps early."""
    first, n, rows = w.stack - 1, w.n_step, jnp.arange(w.batch)
    ended = window["terminated"] | window["truncated"]
    offsets = jnp.arange(n)
    taken = jnp.where(ended[:, first : first + n], offsets, n - 1).min(1)  # steps after the first

    def at_last(leaf, later=0):
        return leaf[:, first + later] if n == 1 else leaf[rows, first + later + taken]

    powers = GAMMA ** jnp.arange(n + 1)
    rewards = jnp.where(offsets <= taken[:, None], window["reward"][:, first : first + n] * powers[:n], 0)
    batch = {name: at_last(window[name]) for name in ("terminated", "truncated")}
    batch |= {"action": window["action"][:, first], "reward": rewards.sum(1)}
    batch["discount"] = jnp.where(batch["terminated"], 0, powers[taken + 1])
    if w.stack == 1:
        next_obs = at_last(window["next_obs"]) if "next_obs" in window else at_last(window["obs"], 1)
        return batch | {"obs": window["obs"][:, 0], "next_obs": next_obs}

    began = jnp.where(ended[:, :first], jnp.arange(1, w.stack), 0).max(1)[:, None]
    now = jnp.arange(w.stack)[None]
    later = now + taken[:, None] + 1
    shape = (w.batch, w.stack) + (1,) * len(w.obs_shape)
    return batch | {
        "obs": jnp.where((now >= began).reshape(shape), window["obs"][:, : w.stack], 0),
        "next_obs": jnp.where((later >= began).reshape(shape), window["obs"][rows[:, None], later], 0),
    }
