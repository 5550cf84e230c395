"""The store of the stream buffers: each environment's steps in order, and where each stands in its episode."""

import operator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, static
from jaxreplay.base.numerics import saturating_add, steps_since_end
from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import MOST_SLOTS, Place, Ring
from jaxreplay.storage.table import OrderedTable, Table

_TRUNCATED, _TERMINATED, _FLAG_BITS = 1, 2, 2
_FIELDS = "action", "reward", "extras"


class Mark(NamedTuple):
    """Where steps stand in their episodes. A place that is not valid has zeros."""

    position: jax.Array  # the steps of its episode before it, evicted ones too
    terminated: jax.Array
    truncated: jax.Array

    @classmethod
    def unpacked(cls, word: jax.Array) -> "Mark":
        return cls((word >> _FLAG_BITS).astype(jnp.int32), word & _TERMINATED > 0, word & _TRUNCATED > 0)


class Steps(Node):
    """With a `limit`, an episode is *split* after every so many steps. Positions run on through a split.

    A mark's position has enough bits to reach across the ring, which is as far as any read looks. Beyond
    them it stands still, but for its remainder by the limit.
    """

    ring: Ring
    observations: Pairs | Frames
    action: Table
    reward: Table
    extras: Table
    marks: Table  # each step's `Mark`, packed so that one scatter writes it
    position: jax.Array  # [E], that of the next step: 0 unless an episode is open
    splits: jax.Array | None  # [], how often an episode has run past the limit, if there is one
    limit: int | None = static()

    @classmethod
    def empty(cls, ring: Ring, spec: Transition, layout: Layout, *, compact: bool, limit: int | None) -> Self:
        # Two bytes where they are enough, since a sample waits for each mark that is not in the cache.
        word = jnp.uint16 if ring.rows <= 2 ** (16 - _FLAG_BITS) else jnp.uint32
        return cls(
            ring=ring,
            observations=(Frames if compact else Pairs).empty(ring, spec.obs, layout),
            **{name: Table.empty(ring, getattr(spec, name), layout) for name in _FIELDS},
            marks=Table.empty(ring, jax.ShapeDtypeStruct((), word), layout),
            position=jnp.zeros_like(ring.head),
            splits=None if limit is None else jnp.zeros((), jnp.int32),
            limit=limit,
        )

    @property
    def room_per_step(self) -> int:
        """The most of an environment's capacity that one step can take."""
        return self.observations.room_per_step

    def spec(self) -> Transition:
        obs, flag = self.observations.obs.spec(), jax.ShapeDtypeStruct((), bool)
        fields = {name: getattr(self, name).spec() for name in _FIELDS}
        return Transition(obs=obs, next_obs=obs, terminated=flag, truncated=flag, **fields)

    def mark(self, place: Place) -> Mark:
        return Mark.unpacked(self.marks.read(place))

    def write(self, data: Transition, mask: jax.Array) -> tuple[Self, jax.Array]:
        """Appends the steps of `[T, E]` that `mask` selects, which must fit together. Also returns their ends."""
        ends = mask & (data.terminated | data.truncated)
        # The same mask. A GPU moves all cursors in one kernel if they share an operand; the barrier saves it copies.
        tied = mask & (self.ring.head[None] >= 0)
        positions, following = steps_since_end(self.position, tied, ends)
        ring, place = self.ring.append(tied)
        words = self._packed(Mark(positions, data.terminated, data.truncated))
        ring, row, words, following = jax.lax.optimization_barrier(
            (ring, place.row, words, self._below(MOST_SLOTS, following))
        )
        place = Place(row, place.env, mask)
        observations, ring = self.observations.write(ring, place, data.obs, data.next_obs)
        steps = self.replace(
            ring=ring,
            observations=observations,
            **{name: getattr(self, name).write(place, getattr(data, name)) for name in _FIELDS},
            marks=self.marks.write(place, words),
            position=following,
            splits=self._count_splits(positions, mask),
        )
        return steps, ends

    def resumed(self, frames: PyTree, position: jax.Array) -> Self:
        """An empty store whose next steps are at `position`, in an episode that went before.

        `frames` has the `obs` of the `max(lookback, 1)` steps before each environment's next one, and then its own.
        """
        earlier, later = (jax.tree.map(operator.itemgetter(part), frames) for part in (slice(-1), slice(1, None)))
        ring, place = self.ring.append(jnp.ones((max(self.ring.lookback, 1), self.ring.num_envs), bool))
        observations, ring = self.observations.write(ring, place, earlier, later)
        # The last frame stays, so that the first step takes no more room than it did before.
        return self.replace(ring=ring.keeping(0), observations=observations.clear(but=1), position=position)

    def end_episodes(self, mask: jax.Array) -> Self:
        # The newest step of an open episode has no flag yet, so adding one sets it.
        newest = Place(self.ring.shift(self.ring.head, -1), self.ring.envs, mask & (self.position > 0))
        marks = self.marks.add(newest, jnp.full(mask.shape, _TRUNCATED, self.marks.spec().dtype))
        return self.replace(marks=marks, position=jnp.where(mask, 0, self.position))

    def is_full(self) -> jax.Array:
        return jnp.all(self.observations.is_full(self.ring))

    def clear(self) -> Self:
        splits = jax.tree.map(jnp.zeros_like, self.splits)
        return self.replace(ring=self.ring.keeping(0), observations=self.observations.clear(), splits=splits)

    def records(self) -> dict[str, PyTree]:
        marks = {f"steps.{name}": x for name, x in Mark.unpacked(self.marks.in_order(self.ring))._asdict().items()}
        counters = {"position": self.position, "splits": self.splits}
        return self.ring.records("steps") | marks | counters | self.observations.records(self.ring)

    def with_records(self, records: dict[str, PyTree]) -> Self:
        ring = self.ring.with_records("steps", records)
        return self.replace(
            ring=ring,
            observations=self.observations.with_records(ring, records),
            marks=self.marks.from_order(ring, self._packed(Mark(*(records[f"steps.{n}"] for n in Mark._fields)))),
            position=records["position"],
            splits=records["splits"],
        )

    def data(self) -> dict[str, OrderedTable]:
        fields = {f"data.{name}": OrderedTable(getattr(self, name), self.ring) for name in _FIELDS}
        return self.observations.data(self.ring) | fields

    def with_data(self, tables: dict[str, Table]) -> Self:
        fields = {name: tables[f"data.{name}"] for name in _FIELDS}
        return self.replace(observations=self.observations.with_data(tables), **fields)

    def _packed(self, mark: Mark) -> jax.Array:
        word = self.marks.spec().dtype
        position = self._below(2 ** (8 * word.itemsize - _FLAG_BITS), mark.position)
        flags = jnp.where(mark.terminated, _TERMINATED, 0) | jnp.where(mark.truncated, _TRUNCATED, 0)
        return position.astype(word) << _FLAG_BITS | flags.astype(word)

    def _below(self, ceiling: int, position: jax.Array) -> jax.Array:
        """A position from the ceiling on becomes the largest below it with the same remainder by the limit."""
        if self.limit is None:
            return jnp.minimum(position, ceiling - 1)
        return jnp.where(position < ceiling, position, ceiling - self.limit + (position - ceiling) % self.limit)

    def _count_splits(self, position: jax.Array, mask: jax.Array) -> jax.Array | None:
        """A split counts once the episode does go on, since `end_episodes` may yet end it at the limit."""
        if self.splits is None or self.limit is None:
            return None
        goes_on = mask & (position > 0) & (position % self.limit == 0)
        return saturating_add(self.splits, jnp.sum(goes_on, dtype=jnp.int32))
