"""The compiled side of the buffer protocol: writing and reading, for arguments that were checked."""

import abc
import math
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.buffers.batch import Batch, assemble
from jaxreplay.buffers.state import BufferState, FixedSettings
from jaxreplay.loops import repeat
from jaxreplay.samplers.base import Sampler
from jaxreplay.settings import Scalar, Settings, compiled
from jaxreplay.storage.items import Items, Rule
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.validation import PyTree, Shape

BatchT = TypeVar("BatchT", bound=Batch, covariant=True)


class Core(Settings, abc.ABC, Generic[BatchT], leaves=("sampler", "min_size")):
    """Each method takes the buffer as a pytree, so it compiles once for all values of traceable settings."""

    capacity: int
    sampler: Sampler
    min_size: int | jax.Array

    @property
    @abc.abstractmethod
    def _rule(self) -> Rule:
        """Which items the steps make."""

    @property
    def _env_shape(self) -> Shape:
        return ()

    @property
    def _room_per_step(self) -> int:
        """The most of an environment's capacity that one step can take."""
        return 1

    def _no_splits(self) -> jax.Array | None:
        """The initial count of splits, for a buffer that limits the length of episodes."""
        return None

    @abc.abstractmethod
    def _empty_store(self, spec: PyTree) -> Any: ...

    @abc.abstractmethod
    def _store(self, state: BufferState, data: PyTree, mask: jax.Array) -> tuple[BufferState, jax.Array]:
        """Writes `[T, E]` steps to the store alone. Also returns where episodes end."""

    @abc.abstractmethod
    def _complete(self, state: BufferState, first_step: Place, batch: Batch) -> BatchT:
        """Fills in the data of the items that start at these steps, and whatever else the batch has."""

    @property
    def _envs(self) -> int:
        return math.prod(self._env_shape)

    @property
    def _rows(self) -> int:
        """The capacity of one environment."""
        return -(-self.capacity // self._envs)

    @property
    def _fixed_settings(self) -> FixedSettings:
        sampler = ("sampler", type(self.sampler).__name__), *self.sampler._static()
        return ("buffer", type(self).__name__), *self._static(), *sampler

    @compiled
    def _init(self, *, structure: Any, leaves: tuple[jax.ShapeDtypeStruct, ...]) -> BufferState:
        store = self._empty_store(jax.tree.unflatten(structure, leaves))
        items = Items.empty(self._rule, store.ring)
        sampler = self.sampler._init(items.ring(store.ring), self._rule.most_pending)
        return BufferState(store, items, sampler, self._no_splits(), self._fixed_settings)

    @compiled
    def _write(self, state: BufferState, data: PyTree, mask: jax.Array, priorities: jax.Array) -> BufferState:
        """Adds steps with the leading axes of `mask`, in as few vectorized writes as the capacity allows."""
        steps = mask.size // self._envs
        inputs = data, mask, jax.lax.stop_gradient(priorities)
        inputs = jax.tree.map(lambda leaf: leaf.reshape(steps, self._envs, *leaf.shape[mask.ndim :]), inputs)
        # One write must not evict its own steps, nor those of the items that it completes.
        most = self._rows // self._room_per_step - self._rule.length + 1 if self.sampler._follows_in_bulk() else 1
        if steps <= most:
            return self._write_chunk(state, *inputs) if steps else state
        chunks = -(-steps // most)
        size = -(-steps // chunks)

        def write(i: jax.Array, state: BufferState) -> BufferState:
            start = jnp.minimum(i * size, steps - size)  # the last chunk overlaps the one before
            data, mask, priorities = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), inputs)
            new = start + jnp.arange(size, dtype=jnp.int32) >= i * size
            return self._write_chunk(state, data, mask & new[:, None], priorities)

        return repeat(chunks, write, state, inputs)

    def _write_chunk(self, state: BufferState, data: PyTree, mask: jax.Array, priorities: jax.Array) -> BufferState:
        written, ends = self._store(state, data, mask)
        return self._offer(written, state.store.ring, mask, ends, priorities)

    def _offer(
        self, state: BufferState, before: Ring, mask: jax.Array, ends: jax.Array, priorities: jax.Array
    ) -> BufferState:
        """Brings the items and the sampler up to date with the store, whose ring was `before`."""
        items, change = state.items.advance(before, state.store.ring, mask, ends, len(mask) * self._room_per_step)
        return state.replace(items=items, sampler=self.sampler._follow(state.sampler, change, priorities))

    @compiled
    def _update(self, state: BufferState, ids: jax.Array, priorities: jax.Array) -> BufferState:
        if not ids.size:
            return state
        place, priorities = state.offered.find(ids), jax.lax.stop_gradient(priorities)
        return state.replace(sampler=self.sampler._update(state.sampler, state.offered, place, priorities))

    @compiled
    def _clear(self, state: BufferState) -> BufferState:
        return state.replace(
            store=state.store.clear(),
            items=state.items.clear(),
            sampler=self.sampler._clear(state.sampler),
            splits=jax.tree.map(jnp.zeros_like, state.splits),
        )

    @compiled
    def _has_min_size(self, state: BufferState) -> jax.Array:
        return state.offered.size >= jnp.asarray(self.min_size, jnp.int32)

    @compiled
    def _supply(self, state: BufferState, recent: int | jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """How many items there are, and how many of them a draw chooses among."""
        return state.offered.size, self.sampler._drawable(state.sampler, newest_only(state.offered, recent))

    @compiled
    def _sample(
        self,
        state: BufferState,
        key: jax.Array,
        beta: Scalar | None,
        recent: int | jax.Array | None,
        *,
        shape: Shape,
        replace: bool,
        axis_name: Any,
    ) -> BatchT:
        ring = newest_only(state.offered, recent)
        drawable = self.sampler._drawable(state.sampler, ring)
        enough = self._has_min_size(state) & (drawable >= (1 if replace else shape[-1]))
        place = self.sampler._draw(state.sampler, ring, key, shape, replace).only(enough)
        chances = self.sampler._chances(state.sampler, ring, place)
        batch = assemble(None, ring, chances, self.sampler._beta(beta), -1, axis_name)
        return self._complete(state, state.items.first_step(chances.place), batch)

    @compiled
    def _get(self, state: BufferState, ids: jax.Array) -> BatchT:
        return self._read(state, state.offered.find(ids))

    @compiled
    def _newest(self, state: BufferState, *, n: int) -> BatchT:
        return self._read(state, self._by_env(state.offered.keeping(n).first(n)))

    def _read(self, state: BufferState, place: Place) -> BatchT:
        batch, place = self._describe(state, place)
        return self._complete(state, state.items.first_step(place), batch)

    def _describe(self, state: BufferState, place: Place) -> tuple[Batch, Place]:
        """A batch of these items without their data, and the place as `Chances` gives it."""
        chances = self.sampler._chances(state.sampler, state.offered, place)
        return assemble(None, state.offered, chances, self.sampler._beta(None), None), chances.place

    def _by_env(self, rows: PyTree) -> PyTree:
        """Drops the second axis of `[n, E]` leaves for a buffer without `num_envs`."""
        return rows if self._env_shape else jax.tree.map(lambda leaf: leaf[:, 0], rows)


def newest_only(ring: Ring, recent: int | jax.Array | None) -> Ring:
    return ring if recent is None else ring.keeping(jnp.maximum(jnp.asarray(recent, jnp.int32), 0))
