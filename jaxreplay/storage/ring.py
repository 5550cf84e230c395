"""Which rows of each environment are held, and the ids of what they hold. Nothing here knows of memory."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node, static
from jaxreplay.base.numerics import first_of_equals, running_count

MOST_SLOTS = 2**30
NO_ID = np.uint32(2**32 - 1)


def check_slots(name: str, slots: int) -> None:
    """Beyond this limit, the id of an overwritten row would soon name another."""
    if slots > MOST_SLOTS:
        raise ValueError(f"{name}: expected at most 2**30 slots, got {slots}. Shard it over several buffers.")


class Place(NamedTuple):
    """Positions in a ring. The three arrays broadcast; `row` and `env` are in range even if not valid."""

    row: jax.Array
    env: jax.Array
    valid: jax.Array

    @staticmethod
    def joined(*places: "Place", axis: int = 0) -> "Place":
        whole = (jnp.broadcast_arrays(*place) for place in places)
        return Place(*(jnp.concatenate(parts, axis) for parts in zip(*whole, strict=True)))

    def only(self, keep: jax.Array) -> "Place":
        return self._replace(valid=self.valid & keep)

    def last_of_equals(self, slot: jax.Array) -> "Place":
        """Of places with one slot only the last stays valid. A GPU would write them in any order, and mix rows."""
        slots = jnp.where(self.valid, slot, -1)
        return self.only(first_of_equals(slots.ravel()[::-1])[::-1].reshape(slots.shape)) if slots.size > 1 else self

    def widened(self, axes: int = 1) -> "Place":
        """With trailing axes of size 1, to broadcast against offsets."""
        return Place(*(part.reshape(part.shape + (1,) * axes) for part in self))


class Ring(Node):
    """For each of E environments, the `count` rows before `head` are held.

    No counter grows without bound: an id is a slot plus the lap in which it was written, and laps
    wrap where ids would pass 2^32.
    """

    head: jax.Array  # [E], the next row to write
    count: jax.Array  # [E], at most `capacity`
    lap: jax.Array  # [E], how often `head` has wrapped, modulo `laps`
    num_envs: int = static()
    capacity: int = static()
    lookback: int = static()  # so many rows before the oldest held one stay readable

    @classmethod
    def empty(cls, num_envs: int, capacity: int, lookback: int = 0) -> Self:
        head, count, lap = (jnp.zeros(num_envs, dtype) for dtype in (jnp.int32, jnp.int32, jnp.uint32))
        return cls(head, count, lap, num_envs, capacity, lookback)

    @property
    def envs(self) -> jax.Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    @property
    def rows(self) -> int:
        return self.capacity + self.lookback

    @property
    def slots(self) -> int:
        return self.rows * self.num_envs

    @property
    def laps(self) -> int:
        return int(NO_ID) // self.slots

    @property
    def size(self) -> jax.Array:
        return jnp.sum(self.count, dtype=jnp.int32)

    @property
    def oldest(self) -> jax.Array:
        return self.shift(self.head, -self.count)

    def shift(self, row: jax.Array, by: jax.Array | int) -> jax.Array:
        """`(row + by) % rows` for `|by| <= rows`, without a division or an overflow."""
        row = row + jnp.where(by > 0, by - self.rows, by)
        return jnp.where(row < 0, row + self.rows, row)

    def advance(self, by: jax.Array) -> Self:
        """The ring after `by` more rows, `[E]`, were written."""
        wrapped = by >= self.rows - self.head
        lap = jnp.where(wrapped, self._next_lap(self.lap), self.lap)
        count = jnp.minimum(self.count, self.capacity - by) + by
        return self.replace(head=self.shift(self.head, by), count=count, lap=lap)

    def without_newest(self, n: jax.Array) -> Self:
        lap = jnp.where(n > self.head, self._previous_lap(self.lap), self.lap)
        return self.replace(head=self.shift(self.head, -n), count=self.count - n, lap=lap)

    def keeping(self, n: jax.Array | int) -> Self:
        """The ring with only the newest `n` rows of each environment."""
        return self.replace(count=jnp.minimum(self.count, n))

    def append(self, mask: jax.Array, most: jax.Array | None = None) -> tuple[Self, Place]:
        """The ring after taking the rows of `[T, E]` that `mask` selects, or the first `most`, and where each goes."""
        taken = running_count(mask)
        if most is not None:
            mask, taken = mask & (taken <= most[None]), jnp.minimum(taken, most[None])
        place = Place(self.shift(self.head[None], taken - 1), self.envs[None], mask)
        return self.advance(taken[-1]), place

    def at_rank(self, env: jax.Array, rank: jax.Array) -> Place:
        """The row of `env` that has `rank` held rows before it."""
        count = self._of(self.count, env)
        return Place(self.shift(self._of(self.head, env), jnp.minimum(rank - count, 0)), env, rank < count)

    def rank_of(self, place: Place) -> jax.Array:
        """How many rows lie between the oldest held row and `place`."""
        return self.shift(place.row, -self._of(self.oldest, place.env))

    def contains(self, place: Place) -> jax.Array:
        return self.rank_of(place) < self._of(self.count, place.env)

    def first(self, n: int) -> Place:
        """`[n, E]`: the oldest `n` rows, valid as far as they are held."""
        rank, env = jnp.indices((n, self.num_envs), jnp.int32)
        return self.at_rank(env, rank)

    def moved(self, place: Place, by: jax.Array | int) -> Place:
        """The places `by` rows later, or earlier, whether or not those are held."""
        return place._replace(row=self.shift(place.row, by))

    def run(self, place: Place, length: int) -> Place:
        """The `length` rows from each place on, along a new last axis."""
        return self.moved(place.widened(), along_last_axis(place, length))

    def in_order(self, start: jax.Array | int, n: int) -> Place:
        """`[n, E]`: a span of all `rows`, held or not, in logical order. The newest is the last of them all."""
        index, env = jnp.indices((n, self.num_envs), jnp.int32)
        return Place(self.row_at(start + index), env, jnp.ones(index.shape, bool))

    def row_at(self, index: jax.Array) -> jax.Array:
        """The rows at `[n, E]` indices of the logical order."""
        return self.shift(self.head[None], index)

    def index_of(self, row: jax.Array) -> jax.Array:
        """The inverse of `row_at`."""
        return self.shift(row, -self.head[None])

    def slot(self, place: Place) -> jax.Array:
        """A number for each place, environment after environment. Ids and priorities go by it."""
        return place.env * self.rows + place.row

    def at_slot(self, slot: jax.Array) -> Place:
        env = jax.lax.div(slot, jnp.int32(self.rows))
        return Place(slot - env * self.rows, env, jnp.ones_like(slot, bool))

    def ids(self, place: Place) -> jax.Array:
        lap = self.lap[place.env]
        lap = jnp.where(place.row < self.head[place.env], lap, self._previous_lap(lap))
        ids = lap * np.uint32(self.slots) + self.slot(place).astype(jnp.uint32)
        return jnp.where(place.valid, ids, NO_ID)

    def find(self, ids: jax.Array) -> Place:
        """Where the ids point: valid only where the very row that they named is still held."""
        place = self.at_slot((ids % np.uint32(self.slots)).astype(jnp.int32))
        return place.only((self.ids(place) == ids) & self.contains(place))

    def records(self, name: str) -> dict[str, jax.Array]:
        return {f"{name}.{field}": getattr(self, field) for field in ("head", "count", "lap")}

    def with_records(self, name: str, records: dict[str, jax.Array]) -> Self:
        return self.replace(**{field: records[f"{name}.{field}"] for field in ("head", "count", "lap")})

    def _of(self, cursor: jax.Array, env: jax.Array) -> jax.Array:
        return cursor[env]

    def _next_lap(self, lap: jax.Array) -> jax.Array:
        return jnp.where(lap == np.uint32(self.laps - 1), 0, lap + 1)

    def _previous_lap(self, lap: jax.Array) -> jax.Array:
        return jnp.where(lap == 0, np.uint32(self.laps - 1), lap - 1)


class OneRing(Ring):
    """One environment of a ring, for an append to it alone. Its cursors are `[1]`, and its places the whole ring's."""

    env: jax.Array  # []

    @property
    def envs(self) -> jax.Array:
        return self.env[None]

    def first(self, n: int) -> Place:
        return self.at_rank(jnp.full((n, 1), self.env), jnp.arange(n, dtype=jnp.int32)[:, None])

    def as_ring(self) -> Ring:
        """The whole ring, once this has every environment's cursors again."""
        return Ring(self.head, self.count, self.lap, self.num_envs, self.capacity, self.lookback)

    def _of(self, cursor: jax.Array, env: jax.Array) -> jax.Array:
        return jnp.full(env.shape, cursor[0])


def along_last_axis(place: Place, length: int) -> jax.Array:
    """The offsets `0 .. length - 1`, on an axis after those of `place`."""
    return jnp.arange(length, dtype=jnp.int32).reshape((1,) * place.row.ndim + (-1,))
