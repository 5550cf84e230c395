"""The store of `ItemBuffer`: rows of any pytree, with no notion of time."""

from typing import Self

import jax

from jaxreplay.node import Node
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import Table
from jaxreplay.validation import PyTree


class Entries(Node):
    ring: Ring
    table: Table

    @classmethod
    def empty(cls, capacity: int, spec: PyTree) -> Self:
        ring = Ring.empty(1, capacity)
        return cls(ring, Table.empty(ring, spec))

    def spec(self) -> PyTree:
        return self.table.spec()

    def write(self, data: PyTree, mask: jax.Array) -> Self:
        ring, place = self.ring.append(mask)
        return self.replace(ring=ring, table=self.table.write(ring.index(place), data))

    def read(self, place: Place) -> PyTree:
        return self.table.read(self.ring.index(place))

    def is_full(self) -> jax.Array:
        return self.ring.size == self.ring.capacity

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0))
