"""What a write of T steps does to the items that it may complete.

Each environment has P + T *candidates*, in the order of their first steps: P = `most_pending` for the
items that were pending, the newest last, and one for each row of the write. Steps are numbered in
each environment from 0 for the first that the write takes, so those before it are negative.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import running_count
from jaxreplay.base.scatters import or_dropped, scatter
from jaxreplay.items.rule import Rule

_NEVER = 2**31 - 1


class Candidates(NamedTuple):
    """The first N candidates, where N is as many as this write could complete. Each field is `[N, E]`."""

    first: jax.Array  # the number of its first step
    last: jax.Array  # the number of its last step
    offered: jax.Array  # whether this write completes it and offers it


def settle(
    rule: Rule, phase: jax.Array, pending: jax.Array, mask: jax.Array, ends: jax.Array, started: jax.Array
) -> tuple[Candidates, jax.Array]:
    """Returns the `Candidates`, and `[P + T, E]` flags for those that are still pending after the write.

    Args:
        rule: What an item is.
        phase: `[E]`, as in `Items` before the write.
        pending: `[E]`, likewise.
        mask: `[T, E]`, which rows are steps.
        ends: `[T, E]`, where an episode ends. All are false if the rule crosses ends.
        started: `[T, E]`, which steps start an item.
    """
    step = running_count(mask) - 1  # a row that is no step has the number of the one before it
    # Under `vmap` on an Explicit mesh, JAX cannot concatenate a mapped array with one that is not mapped. Adding zeros
    # that come from the state makes both mapped, and XLA removes the addition.
    zeros = 0 * pending[None]
    step, started = step + zeros, started & (zeros == 0)
    earlier, was_pending = pending_starts(rule, phase, pending)
    first, exists = jnp.concatenate([earlier, step]), jnp.concatenate([was_pending, started])

    # An item that was pending belongs to the episode that was open, which stops at the first end in this write.
    next_end = jax.lax.cummin(jnp.where(ends, step, _NEVER), reverse=True)
    next_end = jnp.concatenate([jnp.broadcast_to(next_end[:1], earlier.shape), next_end])
    last = jnp.minimum(first + rule.length - 1, next_end)

    settled = last <= step[-1:]
    kept = (last == first + rule.length - 1) | (rule.boundary != "inside")
    n = _most_settled(rule, len(mask))
    return Candidates(first[:n], last[:n], (exists & settled & kept)[:n]), exists & ~settled


def time_of(step: jax.Array, mask: jax.Array) -> jax.Array:
    """The row of `mask` at which each environment took the step of a given number."""
    time, env = jnp.indices(mask.shape, jnp.int32)
    number = or_dropped(running_count(mask) - 1, mask, len(mask))
    times = scatter(jnp.zeros_like(time), (number, env.astype(number.dtype)), time, unique=True)
    return times[jnp.clip(step, 0, len(mask) - 1), env[:1]]


def pending_starts(rule: Rule, phase: jax.Array, pending: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[P, E]`: the first steps of the latest P items, a stride apart, and which of those are pending."""
    newer_items = jnp.arange(rule.most_pending, dtype=jnp.int32)[::-1, None]
    newest_start = -1 - (phase[None] - 1) % rule.stride
    return newest_start - newer_items * rule.stride, newer_items < pending[None]


def _most_settled(rule: Rule, steps: int) -> int:
    """How many candidates a write of so many steps can complete.

    With "pad", an episode's end completes all of them at once. Otherwise an item needs its whole length, so a short
    write can complete only the oldest pending ones.
    """
    if rule.boundary == "pad" or steps >= rule.length:
        return rule.most_pending + steps
    return -(-steps // rule.stride)
