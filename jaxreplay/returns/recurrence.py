"""The backward recurrence under every estimator, and its form for windows of a few steps.

    x[t] = offset[t] + (0 if ends[t] else factor[t] * x[t + 1])

Ends are selected on, never multiplied by, so that not even NaN crosses one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.custom_rules import with_derivative_of
from jaxreplay.base.loops import repeat, varying_like
from jaxreplay.returns.trajectory import Trajectory

Terms = Callable[[Trajectory], tuple[jax.Array, jax.Array]]
"""Gives `offset` and a `factor` that is 0 at the ends. Elementwise: it takes one row or all."""


def accumulate(terms: Terms, steps: Trajectory) -> jax.Array:
    """Solves the recurrence, in the form that suits the platform."""
    length, size = len(steps.rewards), steps.rewards.size
    if length < 2:
        return terms(steps)[0]
    on_cpu: Callable[[Trajectory], jax.Array] = functools.partial(by_scan, terms)
    if size <= 16 * length:
        on_cpu = functools.partial(terms_first, terms)
    # With wide rows that outgrow its cache, a CPU waits for memory rather than for the previous row.
    elif size >= max(2**18, 128 * length):
        on_cpu = with_derivative_of(on_cpu, functools.partial(in_place, terms))
    result: jax.Array = jax.lax.platform_dependent(steps, cpu=on_cpu, default=functools.partial(by_doubling, terms))
    return result


def discounted_sum(steps: Trajectory) -> jax.Array:
    """The recurrence of rewards alone."""
    return accumulate(lambda row: (row.rewards, row.inside(row.gamma)), steps)


def by_scan(terms: Terms, steps: Trajectory) -> jax.Array:
    """One trip a row, with all the arithmetic inside it, so that no intermediate array is written."""

    def step(following: jax.Array, sliced: Trajectory) -> tuple[jax.Array, jax.Array]:
        row = jax.tree.map(lambda whole, part: whole if part is None else part, steps, sliced)
        offset, factor = terms(row)
        x = offset + factor * row.inside(following)
        return x, x

    zeros = varying_like(jnp.zeros_like(steps.rewards[0]), steps)
    arrays = jax.tree.map(lambda x: x if x.ndim else None, steps)
    return jax.lax.scan(step, zeros, arrays, reverse=True)[1]


def terms_first(terms: Terms, steps: Trajectory) -> jax.Array:
    """Leaves two arrays to the loop, which suits narrow rows. So does `vmap`, which transposes what a loop reads."""
    offset, factor = terms(steps)
    end = np.finfo(factor.dtype).min  # stands in a factor for the flag

    def step(following: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        factor, following = (jnp.where(row[1] == end, 0, x) for x in (row[1], following))
        x = row[0] + factor * following
        return x, x

    zeros = varying_like(jnp.zeros_like(offset[0]), steps)
    return jax.lax.scan(step, zeros, (offset, jnp.where(steps.ends, end, factor)), reverse=True)[1]


def in_place(terms: Terms, steps: Trajectory) -> jax.Array:
    """Writes all offsets in one forward pass, then adds each row to the one before it.

    That leaves few arrays to the loop, which walks against the direction of prefetching. It does
    not suit reverse mode, where each read of a row would cost a pass over its whole array.
    """

    def step(trip: jax.Array, x: jax.Array) -> jax.Array:
        t = len(x) - 2 - trip
        row = jax.tree.map(lambda leaf: _row(leaf, t) if leaf.ndim else leaf, steps)
        value = _row(x, t) + terms(row)[1] * row.inside(_row(x, t + 1))
        x = jax.lax.dynamic_update_index_in_dim(x, value, t, 0, allow_negative_indices=False)
        return x

    return repeat(len(steps.rewards) - 1, step, terms(steps)[0], steps)


def by_doubling(terms: Terms, steps: Trajectory) -> jax.Array:
    """log2(T) trips over the whole array, for accelerators, where a trip costs more than its work.

    It is a loop because `lax.associative_scan` unrolls, and so compiles for longer as T grows.
    """

    def step(spans: _Spans, trip: jax.Array) -> tuple[_Spans, None]:
        return spans.doubled(1 << trip), None

    spans = varying_like(_Spans(*terms(steps), steps.ends), steps)
    return jax.lax.scan(step, spans, _doublings(len(steps.rewards)))[0].offset


def accumulate_window(steps: Trajectory, last: jax.Array) -> jax.Array:
    """The discounted sum of `steps.window - 1` rewards and then `last`, which an end brings forward.

    Spans of 1, 2, 4, ... steps are built by doubling, and one is put in front of `last` for each
    bit of that count. Unlike a difference of two running sums, this cancels no digits.
    """
    length = len(last)
    if length < 2:
        return last
    count = jnp.clip(steps.window, 1, length) - 1
    spans = _Spans(jnp.where(steps.ends, last, steps.rewards), steps.inside(steps.gamma), steps.ends)

    def step(trip: jax.Array, carry: _Window) -> _Window:
        (spans, x, count), span = carry, 1 << trip
        return spans.doubled(span), jnp.where(count & span != 0, spans.before(x, span), x), count

    def to_highest_bit(start: _Window) -> jax.Array:
        x: jax.Array = jax.lax.fori_loop(jnp.int32(0), 32 - jax.lax.clz(start[2]), step, start)[1]
        return x

    def all_bits(start: _Window) -> jax.Array:
        return jax.lax.scan(lambda carry, trip: (step(trip, carry), None), start, _doublings(length))[0][1]

    # Reverse mode needs a number of trips that is known while tracing, and without one a GPU waits for its host.
    start = varying_like((spans, last, count), steps)
    on_cpu = with_derivative_of(all_bits, to_highest_bit)
    result: jax.Array = jax.lax.platform_dependent(start, cpu=on_cpu, default=all_bits)
    return result


class _Spans(NamedTuple):
    """The recurrence over `span` rows at once: x[t] = offset[t] + factor[t] * x[t + span], or an end."""

    offset: jax.Array
    factor: jax.Array
    ends: jax.Array

    def ahead(self, x: jax.Array, span: jax.Array) -> jax.Array:
        # The last row is an end, so whatever wraps around is dropped.
        return jnp.where(self.ends, 0, jnp.roll(x, -span, axis=0))

    def before(self, x: jax.Array, span: jax.Array) -> jax.Array:
        return self.offset + self.factor * self.ahead(x, span)

    def doubled(self, span: jax.Array) -> "_Spans":
        ends = self.ends | jnp.roll(self.ends, -span, axis=0)
        return _Spans(self.before(self.offset, span), self.factor * self.ahead(self.factor, span), ends)


_Window = tuple[_Spans, jax.Array, jax.Array]  # the spans, the sums so far, and how many rewards to add


def _doublings(length: int) -> jax.Array:
    return jnp.arange((length - 1).bit_length(), dtype=jnp.int32)


def _row(x: jax.Array, t: jax.Array) -> jax.Array:
    row: jax.Array = jax.lax.dynamic_index_in_dim(x, t, keepdims=False, allow_negative_indices=False)
    return row
