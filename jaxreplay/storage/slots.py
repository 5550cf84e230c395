"""The store of `Reservoir` and `RankedBuffer`: slots that fill from the first, and of which any may be replaced."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.numerics import count_true, running_count
from jaxreplay.base.types import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import NO_ID, Place, Ring
from jaxreplay.storage.store import Store
from jaxreplay.storage.table import OrderedTable, Table


class Slots(Store):
    """An id is a slot and its *generation*, which counts the writes to it, and wraps where ids would pass 2^32."""

    table: Table
    generations: Table
    count: jax.Array  # [1], so many of the first slots are held

    @classmethod
    def empty(cls, capacity: int, spec: PyTree, layout: Layout) -> Self:
        grid, word = Ring.empty(1, capacity), jax.ShapeDtypeStruct((), jnp.uint32)
        return cls(Table.empty(grid, spec, layout), Table.empty(grid, word, layout), grid.count)

    @property
    def capacity(self) -> int:
        return self.table.rows

    @property
    def ring(self) -> Ring:
        """A ring that never turns: it only gives the slots their order."""
        return Ring(jnp.zeros_like(self.count), self.count, jnp.zeros_like(self.count, jnp.uint32), 1, self.capacity, 0)

    def at(self, slot: jax.Array) -> Place:
        """Slots below the capacity, valid where they are held."""
        return Place(slot, jnp.zeros_like(slot), slot < self.count[0])

    def ids(self, place: Place) -> jax.Array:
        generation = self.generations.read(place) % np.uint32(self.ring.laps)
        return jnp.where(place.valid, generation * np.uint32(self.capacity) + place.row.astype(jnp.uint32), NO_ID)

    def find(self, ids: jax.Array) -> Place:
        """Where the ids point: valid only where the very entry that they named is still held."""
        place = self.at((ids % np.uint32(self.capacity)).astype(jnp.int32))
        return place.only(self.ids(place) == ids)

    def free_slots(self, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slot for each of `[N]` entries while there is room, and which of them get one."""
        slot = self.count[0] + running_count(mask) - 1
        return slot, mask & (slot < self.capacity)

    def write(self, slot: jax.Array, kept: jax.Array, data: PyTree) -> Self:
        """Stores the `kept` ones of `[N]` entries, as if one after another. They must leave no gap of free slots."""
        slot = jnp.where(kept, slot, 0)
        place = Place(slot, jnp.zeros_like(slot), kept)
        return self.replace(
            table=self.table.write(place.last_of_equals(slot), data),
            generations=self.generations.add(place, jnp.ones_like(slot, jnp.uint32), distinct=False),
            count=jnp.minimum(self.count + count_true(kept), self.capacity),
        )

    def spec(self) -> PyTree:
        return self.table.spec()

    def is_full(self) -> jax.Array:
        return self.count[0] == self.capacity

    def clear(self) -> Self:
        return self.replace(count=jnp.zeros_like(self.count))

    def records(self) -> dict[str, PyTree]:
        return {"count": self.count, "generations": self.generations.in_order(self.ring)}

    def with_records(self, records: dict[str, PyTree]) -> Self:
        slots = self.replace(count=records["count"])
        # Under `vmap` on an Explicit mesh, a scatter needs mapped indices if its values are mapped.
        ring = slots.ring.replace(head=0 * slots.count)
        return slots.replace(generations=self.generations.from_order(ring, records["generations"]))

    def data(self) -> dict[str, OrderedTable]:
        return {"data": OrderedTable(self.table, self.ring)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return self.replace(table=tables["data"])
