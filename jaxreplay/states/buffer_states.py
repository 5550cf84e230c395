"""The states of the buffers, and how one is printed."""

import abc
from collections.abc import Callable
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.loops import over_batch
from jaxreplay.base.node import Node, describe, is_donated, is_like_array, static
from jaxreplay.base.settings import compiled, env_shape, is_concrete
from jaxreplay.base.types import Data, PyTree, Shape
from jaxreplay.items.offers import Items
from jaxreplay.samplers.base import SamplerState
from jaxreplay.storage.cells import Cells
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.steps import Steps
from jaxreplay.storage.store import RingStore, Store
from jaxreplay.storage.timeline import Timeline

FixedSettings = tuple[tuple[str, Any], ...]  # the buffer's name, then each setting that a state depends on
SPLIT = "capacity", "num_envs"  # the settings of which each shard of a `Sharded` has an equal part


class State(Node, abc.ABC):
    """What the state of any buffer has."""

    store: Store
    settings: FixedSettings = static()  # those of the buffer that made it

    @property
    def env_shape(self) -> Shape:
        """The leading axes of one step."""
        return env_shape(dict(self.settings).get("num_envs"))

    @property
    def shards(self) -> int | None:
        """Over how many devices a `Sharded` has split it, if one has."""
        return None

    @property
    def whole_settings(self) -> FixedSettings:
        """The settings with the sizes of all shards together, as the user gave them."""
        shards = self.shards or 1
        return tuple((name, value * shards if name in SPLIT and value else value) for name, value in self.settings)

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape:
        """The leading axes that `vmap` added."""

    @abc.abstractmethod
    def count_items(self) -> jax.Array:
        """How many items it holds, or how many each of a batch of states holds."""

    def row_spec(self) -> PyTree:
        """The shapes and dtypes of what an append takes for one step."""
        return self.store.row_spec()

    def records(self) -> dict[str, PyTree]:
        """All but the user's data, by name and in logical order: a few bytes a step."""
        return self.store.records()

    def with_records(self, records: dict[str, PyTree]) -> "State":
        """The inverse of `records`. It reads no leaf of this state, which only gives the structure."""
        return self.replace(store=self.store.with_records(records))

    def _describe(self) -> str:
        name, (setting, room), leaves = self.settings[0][1], self.settings[1], jax.tree.leaves(self)
        if not leaves or not all(map(is_like_array, leaves)):
            return f"{type(self).__name__}({name}, placeholders)"
        size = "size=?"
        # A process cannot read the counts on another's devices.
        readable = is_concrete(self) and all(
            leaf.is_fully_addressable if isinstance(leaf, jax.Array) else isinstance(leaf, np.ndarray | np.generic)
            for leaf in leaves
        )
        if is_donated(self):
            size = "donated"
        elif readable and is_concrete(sizes := self.count_items()):
            size = "size=" + np.array2string(np.asarray(sizes), separator=", ", threshold=8).replace("\n", "")
        return describe(self, str(name), size, f"{setting}={room}", shown=self.store.spec())


class BufferState(Generic[Data], State):
    """What a sampling buffer holds. Its fields are private, so read it through the buffer's methods.

    Printing it shows the number of items, its bytes, and the shape and dtype of each leaf of one step. In an
    annotation, `BufferState[Step]` holds data in a `Step`.
    """

    store: RingStore
    items: Items
    sampler: SamplerState

    @property
    def steps(self) -> Steps:
        """The store of a buffer of `Transition`s."""
        assert isinstance(self.store, Steps)
        return self.store

    @property
    def timeline(self) -> Timeline:
        """The store of any buffer that keeps steps in order."""
        assert isinstance(self.store, Timeline)
        return self.store

    @property
    def offered(self) -> Ring:
        return self.items.ring(self.store.ring)

    def drawable(self, ring: Ring) -> jax.Array:
        """How many of these items a draw chooses among."""
        return self.sampler.drawable(ring)

    def first_steps(self, ids: jax.Array) -> Place:
        """Where the items that `ids` name start, valid as far as they are on offer."""
        return self.items.first_step(self.offered.find(ids))

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.items.pending.shape[:-1])

    def each(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """`function(state, *arguments)` for each of a batch of states. The arguments and results have its axes."""
        return over_batch(function, len(self.batch_shape))(self, *arguments)

    @compiled
    def count_items(self) -> jax.Array:
        return jnp.sum(self.offered.count, -1, jnp.int32)

    def records(self) -> dict[str, PyTree]:
        return self.store.records() | self.items.records(self.store.ring) | self.sampler.records(self.offered)

    def with_records(self, records: dict[str, PyTree]) -> "BufferState[Data]":
        store = self.store.with_records(records)
        items = self.items.with_records(store.ring, records)
        return self.replace(
            store=store, items=items, sampler=self.sampler.with_records(items.ring(store.ring), records)
        )


class RolloutState(Generic[Data], State):
    """What a `RolloutBuffer` holds. Its fields are private: read it through the buffer's methods."""

    store: Cells

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.store.dropped.shape)

    def count_items(self) -> jax.Array:
        return jnp.sum(self.store.count, -1, jnp.int32)


class QueueState(Generic[Data], State):
    """What a `Queue` holds. Its fields are private: read it through the queue's methods."""

    store: Entries
    dropped: jax.Array  # []

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.dropped.shape)

    def count_items(self) -> jax.Array:
        return jnp.sum(self.store.ring.count, -1, jnp.int32)

    def records(self) -> dict[str, PyTree]:
        return self.store.records() | {"dropped": self.dropped}

    def with_records(self, records: dict[str, PyTree]) -> "QueueState[Data]":
        return self.replace(store=self.store.with_records(records), dropped=records["dropped"])
