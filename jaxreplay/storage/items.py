"""Which items the held steps make: when one starts, when it is offered and when it is withdrawn.

Every buffer is one `Rule`. Items are offered and withdrawn in the order of their first steps, so
those on offer are one contiguous range of a ring for each environment. That is all a sampler sees.
"""

from typing import Literal, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from jaxreplay.loops import count_leading, read_first
from jaxreplay.node import Node, static
from jaxreplay.numerics import count_true, running_count, running_max_from
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import Table

_NEVER = 2**31 - 1


class Rule(NamedTuple):
    """An item starts at every `stride`-th step of an episode and is complete after `length` steps.

    An episode's end shortens the incomplete ones ("pad"), drops them ("inside"), or is ignored, so
    that the stream counts as one episode ("cross").
    """

    length: int
    stride: int
    boundary: Literal["pad", "inside", "cross"]

    @property
    def most_pending(self) -> int:
        """How many items of an environment can have started and not be complete."""
        return -(-(self.length - 1) // self.stride)

    def most_offered(self, steps: int) -> int:
        """How many items so many consecutive steps can make, with the episodes that suit the rule best."""
        if self.boundary == "pad":
            return steps
        gap = self.stride if self.boundary == "cross" else min(self.stride, self.length)
        return (steps - self.length) // gap + 1

    @property
    def one_per_step(self) -> bool:
        """Whether every step starts an item, so that the ring of steps serves as the ring of items."""
        return self.stride == 1 and (self.boundary != "inside" or self.length == 1)


class Change(NamedTuple):
    """What T steps did to the items on offer.

    There are P + T candidates in each environment: P = `most_pending` for the items that were
    pending, the newest last, and one for each step.
    """

    before: Ring  # of the items
    withdrawn: Place | None  # the oldest rows; None if each was replaced in its row by an offered one
    offered: Place  # [N, E], the first N candidates, as no later one can be; the valid rows follow `before.head`
    time: jax.Array | None  # [N, E], at which of the T steps each was offered; None if T is 1
    started: jax.Array  # [T, E], whether each step started an item


class Starts(Node):
    """A ring of items, for rules under which only some steps start one."""

    ring: Ring
    step_row: Table  # of each item's first step


class Items(Node):
    position: jax.Array  # [E], steps of the open episode, less whole strides after the first
    pending: jax.Array  # [E], items that have started and are not complete
    starts: Starts | None  # None if the rule has one item per step
    rule: Rule = static()

    @classmethod
    def empty(cls, rule: Rule, steps: Ring) -> Self:
        ring = Ring.empty(len(steps.head), steps.capacity)
        row = jax.ShapeDtypeStruct((), jnp.int32)
        starts = None if rule.one_per_step else Starts(ring, Table.empty(ring, row))
        return cls(jnp.zeros_like(steps.head), jnp.zeros_like(steps.head), starts, rule)

    def ring(self, steps: Ring) -> Ring:
        """The items on offer."""
        if self.starts is not None:
            return self.starts.ring
        return steps.without_newest(self.pending) if self.rule.most_pending else steps

    def first_step(self, item: Place) -> Place:
        if self.starts is None:
            return item
        return item._replace(row=self.starts.step_row.read(self.starts.ring.index(item)))

    def latest_started(self, steps: Ring, step: Place) -> Place:
        """For each held step, the newest item on offer that starts there or earlier, if there is one."""
        ring, rank = self.ring(steps), steps.rank_of(step)

        def started(item_rank: jax.Array) -> jax.Array:
            item = ring.at_rank(step.env, item_rank)
            return item.valid & (steps.rank_of(self.first_step(item)) <= rank)

        count = count_leading(started, ring.capacity, rank, (self, steps))
        return ring.at_rank(step.env, jnp.maximum(count - 1, 0)).only(step.valid & (count > 0))

    def positions(self, mask: jax.Array, ends: jax.Array) -> jax.Array:
        """`[T + 1, E]`: `position` before each of T steps and after the last, strides not taken off."""
        taken = running_count(mask)
        ends = ends & (self.rule.boundary != "cross")
        began = running_max_from(-self.position, jnp.where(ends, taken, -_NEVER))
        return jnp.concatenate([jnp.zeros_like(taken[:1]), taken]) - began

    def advance(
        self, before: Ring, after: Ring, mask: jax.Array, ends: jax.Array, most_evicted: int
    ) -> tuple[Self, Change]:
        """Follows a write of `[T, E]` steps, during which no step of a pending item was evicted.

        Args:
            before: The ring of steps before the write.
            after: The ring of steps after it.
            mask: Which environments stepped.
            ends: Where an episode ended. Without `mask`, it ended at the environment's latest step.
            most_evicted: How many steps of an environment the write can have evicted.
        """
        chex.assert_equal_shape([mask, ends])
        stride, most = self.rule.stride, self.rule.most_pending
        positions, taken = self.positions(mask, ends), running_count(mask)
        started = mask & (positions[:-1] % stride == 0)
        start, last, offered, waits = self._candidates(started, taken, ends)
        if self.rule.boundary != "pad" and len(mask) < self.rule.length:
            # No end hastens an item, so only the oldest pending ones can complete.
            start, last, offered = (x[: -(-len(mask) // stride)] for x in (start, last, offered))
        old = self.ring(before)
        step_row = before.shift(before.head[None], start)
        evicted = before.count + taken[-1] - after.count
        if self.starts is None:
            starts, new = None, Place(step_row, old.envs[None], offered)
            replaced = not most and old.rows == old.capacity and most_evicted == len(mask)
            withdrawn = None if replaced else _fewer(old.first(most_evicted), evicted)
        else:
            withdrawn, ring = self._withdraw(self.starts.ring, before, evicted, most_evicted)
            ring, new = ring.append(offered)
            starts = Starts(ring, self.starts.step_row.write(ring.index(new), step_row))
        position = jnp.where(positions[-1] < stride, positions[-1], stride + positions[-1] % stride)
        items = self.replace(position=position, pending=count_true(waits), starts=starts)
        return items, Change(old, withdrawn, new, _time_of(last, mask) if len(mask) > 1 else None, started)

    def clear(self) -> Self:
        starts = self.starts and self.starts.replace(ring=self.starts.ring.keeping(0))
        return self.replace(pending=jnp.zeros_like(self.pending), starts=starts)

    def _candidates(
        self, started: jax.Array, taken: jax.Array, ends: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """For each candidate: its first and last step, whether it is offered, and whether it still waits.

        Steps are counted in each environment, from 0 for the first that this write takes.
        """
        length, stride, boundary = self.rule
        age = jnp.arange(self.rule.most_pending, dtype=jnp.int32)[::-1, None]
        earlier = -1 - (self.position[None] - 1) % stride - age * stride
        start = jnp.concatenate([earlier, taken - 1])
        exists = jnp.concatenate([age < self.pending[None], started])

        end = jax.lax.cummin(jnp.where(ends & (boundary != "cross"), taken - 1, _NEVER), reverse=True)
        end = jnp.concatenate([jnp.broadcast_to(end[:1], earlier.shape), end])
        last = jnp.minimum(start + length - 1, end)
        settled = last < taken[-1:]
        kept = (last == start + length - 1) | (boundary != "inside")
        return start, last, exists & settled & kept, exists & ~settled

    def _withdraw(self, ring: Ring, steps: Ring, evicted: jax.Array, most: int) -> tuple[Place, Ring]:
        """The items whose first steps are among the `evicted` oldest of `steps`, and the ring without them."""

        def count_gone(head: jax.Array) -> jax.Array:
            oldest = ring.replace(head=head).first(most)
            return count_true(oldest.valid & (steps.rank_of(self.first_step(oldest)) < evicted[None]))

        gone, head = read_first(count_gone, ring.head, (self, steps, evicted))
        return _fewer(ring.first(most), gone), ring.replace(head=head, count=ring.count - gone)


def _fewer(rows: Place, n: jax.Array) -> Place:
    """The first `n` of each environment's rows."""
    return rows.only(jnp.indices(rows.row.shape, jnp.int32)[0] < n[None])


def _time_of(step: jax.Array, mask: jax.Array) -> jax.Array:
    """The row of `mask` at which each environment took its given step."""
    time, env = jnp.indices(mask.shape, jnp.int32)
    at = jnp.where(mask, running_count(mask) - 1, len(mask))
    times = jnp.zeros_like(time).at[at, env].set(time, mode="drop")
    return times[jnp.clip(step, 0, len(mask) - 1), env[:1]]
