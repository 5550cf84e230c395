"""What the stores of consecutive steps share: a mark for each step, which says where it stands in its episode."""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.node import static
from jaxreplay.base.numerics import saturating_add, steps_since_end
from jaxreplay.base.types import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import MOST_SLOTS, Place, Ring
from jaxreplay.storage.store import RingStore
from jaxreplay.storage.table import Table

_TRUNCATED, _TERMINATED, _FLAG_BITS = 1, 2, 2


class Mark(NamedTuple):
    """Where steps stand in their episodes. A place that is not valid has zeros."""

    position: jax.Array  # the steps of its episode before it, evicted ones too
    terminated: jax.Array
    truncated: jax.Array

    @classmethod
    def unpacked(cls, word: jax.Array) -> "Mark":
        return cls((word >> _FLAG_BITS).astype(jnp.int32), word & _TERMINATED > 0, word & _TRUNCATED > 0)


class EpisodeMarks(NamedTuple):
    """Where the stored steps stand in their episodes. The oldest step of each environment comes first."""

    position: jax.Array  # [capacity, E], how many steps of its episode came before each
    terminated: jax.Array  # [capacity, E]
    truncated: jax.Array  # [capacity, E]
    next_position: jax.Array  # [E], the position of the step that each environment will take next


class Timeline(RingStore):
    """Each environment's steps in order, with a `Mark` for each. A subclass adds the tables of their data.

    If there is a `limit`, an episode that runs longer is *split* after every `limit` steps. Its positions go on
    counting through a split, so a split lies wherever a position is a multiple of the limit.

    A mark has a fixed number of bits for the position. They are enough to count the rows of the ring, and no read
    looks further back than that. In a longer episode the stored position stops growing near the largest value that
    fits. It keeps its remainder by the limit, so that splits are still found.
    """

    ring: Ring
    marks: Table  # each step's `Mark`, packed so that one scatter writes it
    position: jax.Array  # [E], that of the next step: 0 unless an episode is open
    splits: jax.Array | None  # [], how often an episode has run past the limit, if there is one
    limit: int | None = static()

    @classmethod
    def around(cls, ring: Ring, layout: Layout, limit: int | None, **tables: PyTree) -> Self:
        """An empty store with the fields of its subclass."""
        # A sample reads marks at random, and more of them fit in the processor's cache if they have only two bytes.
        word = jnp.uint16 if ring.rows <= 2 ** (16 - _FLAG_BITS) else jnp.uint32
        marks = Table.empty(ring, jax.ShapeDtypeStruct((), word), layout)
        splits = None if limit is None else jnp.zeros((), jnp.int32)
        return cls(ring, marks, jnp.zeros_like(ring.head), splits, limit, **tables)

    @abc.abstractmethod
    def row_of(self, step: PyTree, terminated: PyTree, truncated: PyTree) -> PyTree:
        """What `write` takes to store again a step that was read, with these flags."""

    @abc.abstractmethod
    def without_data(self) -> Self:
        """The ring and the marks alone."""

    @abc.abstractmethod
    def resumed(self, earlier: PyTree, position: jax.Array) -> Self:
        """This empty store, made ready to take steps from the middle of an episode, starting at `position`.

        `earlier` has the `max(lookback, 1)` steps before each environment's next step, and then that step itself.
        """

    def mark(self, place: Place) -> Mark:
        return Mark.unpacked(self.marks.read(place))

    def marked(self, terminated: jax.Array, truncated: jax.Array, mask: jax.Array) -> tuple[Self, Place, jax.Array]:
        """Appends the marks of `[T, E]` steps. Also says where their data belongs, and which end an episode."""
        ends = mask & (terminated | truncated)
        # `tied` equals `mask`, since a head is never negative. It gives the updates of the ring and of the positions an
        # operand in common, so that XLA fuses them into one GPU kernel. The barrier below has their results computed
        # before any table is written. Without it, XLA would copy the old cursors for those writes to read.
        tied = mask & (self.ring.head[None] >= 0)
        positions, following = steps_since_end(self.position, tied, ends)
        ring, place = self.ring.append(tied)
        words = self._packed(Mark(positions, terminated, truncated))
        ring, row, words, following = jax.lax.optimization_barrier(
            (ring, place.row, words, self._below(MOST_SLOTS, following))
        )
        place = Place(row, place.env, mask)
        marks, splits = self.marks.write(place, words), self._count_splits(positions, mask)
        return self.replace(ring=ring, marks=marks, position=following, splits=splits), place, ends

    def episode_marks(self) -> EpisodeMarks:
        return EpisodeMarks(*self.mark(self.ring.first(self.ring.capacity)), self.position)

    def end_episodes(self, mask: jax.Array) -> Self:
        # The newest step of an open episode has no flag yet, so adding one sets it.
        newest = Place(self.ring.shift(self.ring.head, -1), self.ring.envs, mask & (self.position > 0))
        marks = self.marks.add(newest, jnp.full(mask.shape, _TRUNCATED, self.marks.spec().dtype))
        return self.replace(marks=marks, position=jnp.where(mask, 0, self.position))

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0), splits=jax.tree.map(jnp.zeros_like, self.splits))

    def records(self) -> dict[str, PyTree]:
        marks = {f"steps.{name}": x for name, x in Mark.unpacked(self.marks.in_order(self.ring))._asdict().items()}
        return self.ring.records("steps") | marks | {"position": self.position, "splits": self.splits}

    def with_records(self, records: dict[str, PyTree]) -> Self:
        ring = self.ring.with_records("steps", records)
        marks = self.marks.from_order(ring, self._packed(Mark(*(records[f"steps.{n}"] for n in Mark._fields))))
        return self.replace(ring=ring, marks=marks, position=records["position"], splits=records["splits"])

    def _packed(self, mark: Mark) -> jax.Array:
        word = self.marks.spec().dtype
        position = self._below(2 ** (8 * word.itemsize - _FLAG_BITS), mark.position)
        flags = jnp.where(mark.terminated, _TERMINATED, 0) | jnp.where(mark.truncated, _TRUNCATED, 0)
        return position.astype(word) << _FLAG_BITS | flags.astype(word)

    def _below(self, ceiling: int, position: jax.Array) -> jax.Array:
        """Caps positions below `ceiling`. With a limit, a capped position keeps its remainder by that limit."""
        if self.limit is None:
            return jnp.minimum(position, ceiling - 1)
        return jnp.where(position < ceiling, position, ceiling - self.limit + (position - ceiling) % self.limit)

    def _count_splits(self, position: jax.Array, mask: jax.Array) -> jax.Array | None:
        """Counts a split at the first step past the limit. Until then, `end_episodes` may still end it in time."""
        if self.splits is None or self.limit is None:
            return None
        goes_on = mask & (position > 0) & (position % self.limit == 0)
        return saturating_add(self.splits, jnp.sum(goes_on, dtype=jnp.int32))
