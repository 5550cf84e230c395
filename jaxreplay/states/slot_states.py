"""The states of the buffers that keep other entries than the newest."""

from typing import Generic

import jax
import jax.numpy as jnp

from jaxreplay.base.long_counts import LongCount
from jaxreplay.base.loops import varying_like
from jaxreplay.base.types import Data, PyTree, Shape
from jaxreplay.samplers.ranking import Ranking
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.slots import Slots
from jaxreplay.storage.store import Noted


class SlotState(Generic[Data], State):
    store: Slots
    clock: LongCount  # ticks for each entry that is offered or rescored, from 0 at `init` or `clear`

    @property
    def offered(self) -> Ring:
        """The held slots as the rows that a sampler sees."""
        return self.store.ring.replace(head=self.store.count % self.store.capacity)

    def drawable(self, ring: Ring) -> jax.Array:
        return ring.size

    @property
    def batch_shape(self) -> Shape:
        return tuple(self.clock.low.shape)

    def count_items(self) -> jax.Array:
        return jnp.sum(self.store.count, -1, jnp.int32)

    def cleared(self) -> "SlotState[Data]":
        return self.replace(store=self.store.clear(), clock=jax.tree.map(jnp.zeros_like, self.clock))

    def records(self) -> dict[str, PyTree]:
        return self.store.records() | {"clock": self.clock}

    def with_records(self, records: dict[str, PyTree]) -> "SlotState[Data]":
        return self.replace(store=self.store.with_records(records), clock=records["clock"])


class ReservoirState(SlotState[Data]):
    """What a `Reservoir` holds. Its fields are private: read it through the buffer's methods."""

    def row_spec(self) -> Noted:
        return Noted(self.store.spec(), jax.ShapeDtypeStruct((2,), jnp.uint32))


class RankedState(SlotState[Data]):
    """What a `RankedBuffer` holds. Its fields are private: read it through the buffer's methods."""

    ranking: Ranking

    def cleared(self) -> SlotState[Data]:
        empty = varying_like(Ranking.empty(self.store.capacity), self.ranking)
        return super().cleared().replace(ranking=empty)

    def records(self) -> dict[str, PyTree]:
        return super().records() | {"ranking": self.ranking}

    def with_records(self, records: dict[str, PyTree]) -> SlotState[Data]:
        return super().with_records(records).replace(ranking=records["ranking"])
