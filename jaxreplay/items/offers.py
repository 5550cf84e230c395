"""The items on offer, and how a write changes them.

- An item is *pending* from its first step until it is complete, and *offered* from then on.
- It is *withdrawn* when its first step is evicted, which never happens while it is pending.
- Both go in the order of first steps, so each environment's offers are one range of a ring. That is
  all that a sampler sees.
"""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from jaxreplay.base.loops import count_leading
from jaxreplay.base.node import Node, static
from jaxreplay.base.numerics import count_true, steps_since_end
from jaxreplay.base.ordering import read_first
from jaxreplay.items.candidates import settle, time_of
from jaxreplay.items.rule import Rule
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import Table


class Change(NamedTuple):
    """What a write of T steps did to the items on offer. N is the number of that write's `Candidates`."""

    before: Ring  # the ring of items before the write
    after: Ring
    withdrawn: Place | None  # the rows of the items that went; None if a new item took the row of each
    offered: Place  # [N, E], the row of each candidate, valid if it was offered; these rows start at `before.head`
    time: jax.Array | None  # [N, E], at which of the T steps each was offered; None if T is 1
    started: jax.Array  # [T, E], whether each step started an item


class Starts(Node):
    """A ring of items, for rules under which only some steps start one."""

    ring: Ring
    step_row: Table  # for each item, the row of its first step in the ring of steps

    def first_step(self, item: Place) -> Place:
        return item._replace(row=self.step_row.read(item))

    def withdraw(self, steps: Ring, evicted: jax.Array, most: int) -> tuple[Self, Place]:
        """Removes the items whose first steps are among the `evicted` oldest of `steps`, and gives their rows."""

        def count_gone(head: jax.Array) -> jax.Array:
            oldest = self.ring.replace(head=head).first(most)
            return count_true(oldest.valid & (steps.rank_of(self.first_step(oldest)) < evicted[None]))

        gone, head = read_first(count_gone, self.ring.head, (self, steps, evicted))
        ring = self.ring.replace(head=head, count=self.ring.count - gone)
        return self.replace(ring=ring), _oldest(self.ring, gone, most)

    def offer(self, first_step: Place) -> tuple[Self, Place]:
        """Appends an item for each valid one of `[N, E]` steps, and gives their rows."""
        ring, place = self.ring.append(first_step.valid)
        return type(self)(ring, self.step_row.write(place, first_step.row)), place


class Items(Node):
    phase: jax.Array  # [E], the steps of the open episode modulo the stride: at 0, the next starts an item
    pending: jax.Array  # [E]
    starts: Starts | None  # None if the rule has one item per step
    rule: Rule = static()

    @classmethod
    def empty(cls, rule: Rule, steps: Ring, layout: Layout) -> Self:
        ring, row = Ring.empty(steps.num_envs, steps.capacity), jax.ShapeDtypeStruct((), jnp.int32)
        starts = None if rule.one_per_step else Starts(ring, Table.empty(ring, row, layout))
        return cls(jnp.zeros_like(steps.head), jnp.zeros_like(steps.head), starts, rule)

    def ring(self, steps: Ring) -> Ring:
        """The items on offer."""
        if self.starts is not None:
            return self.starts.ring
        return steps.without_newest(self.pending) if self.rule.most_pending else steps

    def first_step(self, item: Place) -> Place:
        return item if self.starts is None else self.starts.first_step(item)

    def latest_started(self, steps: Ring, step: Place) -> Place:
        """For each held step, the newest item on offer that starts there or earlier, if there is one."""
        ring, rank = self.ring(steps), steps.rank_of(step)

        def started(item_rank: jax.Array) -> jax.Array:
            item = ring.at_rank(step.env, item_rank)
            return item.valid & (steps.rank_of(self.first_step(item)) <= rank)

        count = count_leading(started, ring.capacity, rank, (self, steps))
        return ring.at_rank(step.env, jnp.maximum(count - 1, 0)).only(step.valid & (count > 0))

    def advance(
        self, before: Ring, after: Ring, mask: jax.Array, ends: jax.Array, most_evicted: int
    ) -> tuple[Self, Change]:
        """Follows a write of `[T, E]` steps.

        Args:
            before: The ring of steps before the write.
            after: The ring of steps after it.
            mask: Which environments stepped.
            ends: Where an episode ended. Without `mask`, it ended at the environment's latest step.
            most_evicted: How many steps of an environment the write can have evicted.
        """
        chex.assert_equal_shape([mask, ends])
        ends = ends & (not self.rule.crosses)
        started, phase = self._started(mask, ends)
        candidates, waits = settle(self.rule, self.phase, self.pending, mask, ends, started)
        first_step = Place(before.shift(before.head[None], candidates.first), before.envs[None], candidates.offered)

        old, evicted = self.ring(before), before.count + count_true(mask) - after.count
        if self.starts is None:
            # If each new step is an item at once and takes the row of the step that it evicts, then the offered rows
            # cover the withdrawn ones, and a sampler need not clear those.
            replaced = not self.rule.most_pending and not before.lookback and most_evicted == len(mask)
            starts, offered, withdrawn = None, first_step, None if replaced else _oldest(old, evicted, most_evicted)
        else:
            starts, withdrawn = self.starts.withdraw(before, evicted, most_evicted)
            starts, offered = starts.offer(first_step)
        time = time_of(candidates.last, mask) if len(mask) > 1 else None
        items = self.replace(phase=phase, pending=count_true(waits), starts=starts)
        return items, Change(old, items.ring(after), withdrawn, offered, time, started)

    def clear(self) -> Self:
        starts = self.starts and self.starts.replace(ring=self.starts.ring.keeping(0))
        return self.replace(pending=jnp.zeros_like(self.pending), starts=starts)

    def records(self, steps: Ring) -> dict[str, jax.Array]:
        records = {"phase": self.phase, "pending": self.pending}
        if self.starts is not None:
            ring, step_row = self.starts.ring, self.starts.step_row
            records |= ring.records("items") | {"items.start": steps.index_of(step_row.in_order(ring))}
        return records

    def with_records(self, steps: Ring, records: dict[str, jax.Array]) -> Self:
        starts = self.starts
        if starts is not None:
            ring = starts.ring.with_records("items", records)
            starts = Starts(ring, starts.step_row.from_order(ring, steps.row_at(records["items.start"])))
        return self.replace(phase=records["phase"], pending=records["pending"], starts=starts)

    def _started(self, mask: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which of `[T, E]` rows start an item, and the phase after them."""
        if self.rule.stride == 1:
            return mask, self.phase
        before, after = steps_since_end(self.phase, mask, ends)
        return mask & (before % self.rule.stride == 0), after % self.rule.stride


def _oldest(ring: Ring, n: jax.Array, most: int) -> Place:
    """`[most, E]`: each environment's oldest rows, the first `n` being valid."""
    return ring.first(most).only(jnp.arange(most, dtype=jnp.int32)[:, None] < n[None])
