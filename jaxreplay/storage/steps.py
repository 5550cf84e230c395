"""The store of the stream buffers: each environment's steps in order, and where each stands in its episode."""

import operator
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import static
from jaxreplay.base.numerics import saturating_add, steps_since_end
from jaxreplay.base.settings import is_concrete, is_tracing
from jaxreplay.base.step import Transition, validate_steps
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import validate_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import MOST_SLOTS, Place, Ring
from jaxreplay.storage.store import EpisodeMarks, RingStore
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


class Steps(RingStore):
    """Each environment's `Transition`s, with a `Mark` for each.

    If there is a `limit`, an episode that runs longer is *split* after every `limit` steps. Its positions go on
    counting through a split, so a split lies wherever a position is a multiple of the limit.

    A mark has a fixed number of bits for the position. They are enough to count the rows of the ring, and no read
    looks further back than that. In a longer episode the stored position stops growing near the largest value that
    fits. It keeps its remainder by the limit, so that splits are still found.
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

    has_time: ClassVar[bool] = True

    @classmethod
    def empty(cls, ring: Ring, spec: Transition, layout: Layout, *, compact: bool, limit: int | None) -> Self:
        # A sample reads marks at random, and more of them fit in the processor's cache if they have only two bytes.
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
        return self.observations.room_per_step

    def spec(self) -> Transition:
        obs, flag = self.observations.obs.spec(), jax.ShapeDtypeStruct((), bool)
        fields = {name: getattr(self, name).spec() for name in _FIELDS}
        return Transition(obs=obs, next_obs=obs, terminated=flag, truncated=flag, **fields)

    def mark(self, place: Place) -> Mark:
        return Mark.unpacked(self.marks.read(place))

    def validate(self, data: PyTree, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[Transition, jax.Array]:
        data, leading = validate_steps(data, self.spec(), envs, many)
        stepped = validate_mask(mask, leading)
        if self.limit is not None:
            _refuse_splits(self.position, self.limit, data, stepped)
        return data, stepped

    def write(self, data: Transition, mask: jax.Array) -> tuple[Self, jax.Array]:
        ends = mask & (data.terminated | data.truncated)
        # `tied` equals `mask`, since a head is never negative. It gives the updates of the ring and of the positions an
        # operand in common, so that XLA fuses them into one GPU kernel. The barrier below has their results computed
        # before any table is written. Without it, XLA would copy the old cursors for those writes to read.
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

    def overwrite(self, place: Place, values: dict[str, PyTree]) -> Self:
        """`values` has any of the actions, rewards and extras, by their names in a `Transition`."""
        return self.replace(**{name: getattr(self, name).write(place, value) for name, value in values.items()})

    def read(self, place: Place) -> Transition:
        obs, next_obs, mark = (
            self.observations.read_obs(place),
            self.observations.read_next_obs(place),
            self.mark(place),
        )
        fields = {name: getattr(self, name).read(place) for name in _FIELDS}
        return Transition(obs=obs, next_obs=next_obs, terminated=mark.terminated, truncated=mark.truncated, **fields)

    def episode_marks(self) -> EpisodeMarks:
        return EpisodeMarks(*self.mark(self.ring.first(self.ring.capacity)), self.position)

    def resumed(self, frames: PyTree, position: jax.Array) -> Self:
        """This empty store, made ready to take steps from the middle of an episode, starting at `position`.

        The frame stacks of those steps reach back to earlier ones. So `frames` has the `obs` of the `max(lookback, 1)`
        steps before each environment's next step, and then the `obs` of that step itself.
        """
        earlier, later = (jax.tree.map(operator.itemgetter(part), frames) for part in (slice(-1), slice(1, None)))
        ring, place = self.ring.append(jnp.ones((max(self.ring.lookback, 1), self.ring.num_envs), bool))
        observations, ring = self.observations.write(ring, place, earlier, later)
        # A compact store keeps the last frame, which is the next step's `obs`, so that it is not stored twice.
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


def _refuse_splits(position: jax.Array, limit: int, data: Transition, mask: jax.Array) -> None:
    """Refuses concrete steps that make an episode too long. It uses NumPy, so a new length compiles nothing."""
    inputs = position, mask, data.terminated, data.truncated
    if not mask.size or not is_concrete(inputs) or is_tracing():
        return
    start, stepped, terminated, truncated = (np.asarray(part).reshape(-1, len(position)) for part in inputs)
    taken = start + np.cumsum(stepped, 0)
    at_end = np.maximum.accumulate(np.where(stepped & (terminated | truncated), taken, 0))
    taken[1:] -= at_end[:-1]
    if (stepped & (taken > limit)).any():
        raise ValueError(
            f"max_length: an episode has more than {limit} steps. Raise max_length, set "
            "truncated at the time limit, or call end_episodes after a reset."
        )
