"""The store of `ItemBuffer`: rows of any pytree, with no notion of time."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.types import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.table import OrderedTable, Table


class Entries(Node):
    ring: Ring
    table: Table

    room_per_step: ClassVar[int] = 1

    @classmethod
    def empty(cls, capacity: int, spec: PyTree, layout: Layout) -> Self:
        ring = Ring.empty(1, capacity)
        return cls(ring, Table.empty(ring, spec, layout))

    def spec(self) -> PyTree:
        return self.table.spec()

    def write(self, data: PyTree, mask: jax.Array) -> tuple[Self, jax.Array]:
        """Like `Steps.write`, in a stream that never ends."""
        ring, place = self.ring.append(mask)
        return self.replace(ring=ring, table=self.table.write(place, data)), jnp.zeros_like(mask)

    def is_full(self) -> jax.Array:
        return self.ring.size == self.ring.capacity

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0))

    def records(self) -> dict[str, jax.Array]:
        return self.ring.records("steps")

    def with_records(self, records: dict[str, jax.Array]) -> Self:
        return self.replace(ring=self.ring.with_records("steps", records))

    def data(self) -> dict[str, OrderedTable]:
        return {"data": OrderedTable(self.table, self.ring)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return self.replace(table=tables["data"])
