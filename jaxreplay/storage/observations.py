"""Two ways to keep a step's `obs` and `next_obs`: side by side, or shared with the neighbouring steps."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import running_count, running_max_from, widen
from jaxreplay.base.ordering import read_first
from jaxreplay.base.types import PyTree
from jaxreplay.storage.bits import differ
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import OrderedTable, Table


class Pairs(Node):
    """Both observations of every step, in the rows of the ring of steps."""

    obs: Table
    next_obs: Table

    room_per_step: ClassVar[int] = 1

    @classmethod
    def empty(cls, steps: Ring, spec: PyTree, layout: Layout) -> Self:
        return cls(Table.empty(steps, spec, layout), Table.empty(steps, spec, layout))

    def write(self, steps: Ring, place: Place, obs: PyTree, next_obs: PyTree) -> tuple[Self, Ring]:
        """Stores the steps that `steps` has just taken. Returns that ring too, less any that no longer fit."""
        return type(self)(self.obs.write(place, obs), self.next_obs.write(place, next_obs)), steps

    def read_obs(self, step: Place) -> PyTree:
        return self.obs.read(step)

    def read_next_obs(self, step: Place) -> PyTree:
        return self.next_obs.read(step)

    def read_next_stack(self, earlier: Place, last: Place) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the places' last axis."""
        parts = self.obs.read(earlier), self.next_obs.read(last)
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, last.row.ndim - 1), *parts)

    def is_full(self, steps: Ring) -> jax.Array:
        return steps.count == steps.capacity

    def clear(self, but: int = 0) -> Self:
        return self

    def records(self, steps: Ring) -> dict[str, PyTree]:
        return {}

    def with_records(self, steps: Ring, records: dict[str, PyTree]) -> Self:
        return self

    def data(self, steps: Ring) -> dict[str, OrderedTable]:
        return {"data.obs": OrderedTable(self.obs, steps), "data.next_obs": OrderedTable(self.next_obs, steps)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return type(self)(tables["data.obs"], tables["data.next_obs"])


class Frames(Node):
    """A ring of single observations. A step appends its `next_obs`, after its `obs` if that is *fresh*.

    - A step's `obs` is always the frame just before its `next_obs`.
    - An `obs` is fresh unless it is, bit for bit, the newest frame held.
    - A step is held while all that it appended is among the newest `capacity` frames.
    """

    ring: Ring
    obs: Table  # by frame
    next_frame: Table  # by step: the row of its `next_obs`
    first_step: Table  # by frame: the row of the oldest step that appended nothing before this frame
    # A second copy of each environment's newest frame, with leaves [E, ...]. A write compares its `obs` with that
    # frame, and reading it from the table just before writing there would make XLA copy the table.
    newest: PyTree

    room_per_step: ClassVar[int] = 2

    @classmethod
    def empty(cls, steps: Ring, spec: PyTree, layout: Layout) -> Self:
        # The oldest step's `obs` may be an evicted frame, and each step that a read looks back to took up to two.
        ring = Ring.empty(steps.num_envs, steps.capacity, lookback=max(1, cls.room_per_step * steps.lookback))
        row = jax.ShapeDtypeStruct((), jnp.int32)
        newest = jax.tree.map(lambda leaf: jnp.zeros((steps.num_envs, *leaf.shape), leaf.dtype), spec)
        pointers = Table.empty(steps, row, layout), Table.empty(ring, row, layout)
        return cls(ring, Table.empty(ring, spec, layout), *pointers, newest)

    def write(self, steps: Ring, place: Place, obs: PyTree, next_obs: PyTree) -> tuple[Self, Ring]:
        """Stores the steps that `steps` has just taken. Returns that ring too, less any that no longer fit."""
        fresh, newest = self._find_fresh(place.valid, obs, next_obs)
        ring, at_obs, at_next = self._append(place, fresh)
        # The step that appended a fresh `obs` has appended something before its `next_obs`. So that frame's entry in
        # `first_step` is the following step.
        rows = jnp.concatenate([place.row, jnp.where(fresh, steps.shift(place.row, 1), place.row)])
        first_step = self.first_step.write(Place.joined(at_obs, at_next), rows)
        ring, oldest_step = _oldest_whole_step(ring, first_step)
        frames = self.replace(
            ring=ring,
            obs=self.obs.write(at_obs, obs).write(at_next, next_obs),
            next_frame=self.next_frame.write(place, at_next.row),
            first_step=first_step,
            newest=newest,
        )
        newest_step = steps.shift(steps.head, -1)
        return frames, steps.keeping(steps.shift(newest_step, -oldest_step) + 1)

    def read_obs(self, step: Place) -> PyTree:
        return self.obs.read(self.ring.moved(self._next_frame(step), -1))

    def read_next_obs(self, step: Place) -> PyTree:
        return self.obs.read(self._next_frame(step))

    def read_next_stack(self, earlier: Place, last: Place) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the places' last axis."""
        frames = self.ring.moved(self._next_frame(earlier), -1), self._next_frame(last)
        return self.obs.read(Place.joined(*frames, axis=-1))

    def is_full(self, steps: Ring) -> jax.Array:
        return self.ring.count + self.room_per_step > self.ring.capacity

    def clear(self, but: int = 0) -> Self:
        return self.replace(ring=self.ring.keeping(but))

    def records(self, steps: Ring) -> dict[str, PyTree]:
        return self.ring.records("frames") | {
            "frames.of_step": self.ring.index_of(self.next_frame.in_order(steps)),
            "frames.first_step": steps.index_of(self.first_step.in_order(self.ring)),
            "frames.newest": self.newest,
        }

    def with_records(self, steps: Ring, records: dict[str, PyTree]) -> Self:
        ring = self.ring.with_records("frames", records)
        return self.replace(
            ring=ring,
            next_frame=self.next_frame.from_order(steps, ring.row_at(records["frames.of_step"])),
            first_step=self.first_step.from_order(ring, steps.row_at(records["frames.first_step"])),
            newest=records["frames.newest"],
        )

    def data(self, steps: Ring) -> dict[str, OrderedTable]:
        return {"frames.data": OrderedTable(self.obs, self.ring)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return self.replace(obs=tables["frames.data"])

    def _next_frame(self, step: Place) -> Place:
        return step._replace(row=self.next_frame.read(step))

    def _find_fresh(self, mask: jax.Array, obs: PyTree, next_obs: PyTree) -> tuple[jax.Array, PyTree]:
        """Which of `[T, E]` steps have a fresh `obs`, and each environment's newest frame after them all."""
        time, column = jnp.indices(mask.shape, jnp.int32)[0], jnp.arange(mask.shape[1], dtype=jnp.int32)
        # For each row, and once more for the end of the write, `latest` has the time of the last step before it.
        # It is [T + 1, E], and -1 stands for a step of an earlier write.
        latest = running_max_from(jnp.full_like(self.ring.head, -1), jnp.where(mask, time, -1))

        def next_obs_at(times: jax.Array) -> PyTree:
            def pick(newest: jax.Array, leaf: jax.Array) -> jax.Array:
                taken = leaf if len(leaf) == 1 else leaf[jnp.maximum(times, 0), column[None]]
                return jnp.where(widen(times < 0, leaf), newest[None], taken)

            return jax.tree.map(pick, self.newest, next_obs)

        none_held = (latest[:-1] < 0) & (self.ring.count == 0)[None]
        fresh = mask & (none_held | differ(obs, next_obs_at(latest[:-1]), mask))
        return fresh, jax.tree.map(lambda leaf: leaf[0], next_obs_at(latest[-1:]))

    def _append(self, step: Place, fresh: jax.Array) -> tuple[Ring, Place, Place]:
        """The ring after these steps, where each fresh `obs` goes, and where each `next_obs` does."""
        appended = running_count(step.valid) + running_count(fresh)
        at_next = step._replace(row=self.ring.shift(self.ring.head[None], appended - 1))
        return self.ring.advance(appended[-1]), self.ring.moved(at_next, -1).only(fresh), at_next


def _oldest_whole_step(frames: Ring, first_step: Table) -> tuple[Ring, jax.Array]:
    """Returns the ring, and the row of each environment's oldest step that still has all its frames.

    The returned ring depends on this read, so XLA puts the next write after it and need not copy the table.
    """

    def read(head: jax.Array) -> PyTree:
        return first_step.read(Place(frames.shift(head, -frames.count), frames.envs, frames.count > 0))

    row, head = read_first(read, frames.head, (frames, first_step))
    return frames.replace(head=head), row
