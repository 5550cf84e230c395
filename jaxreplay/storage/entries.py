"""The store of `ItemBuffer` and `Queue`: rows of any pytree in one table, with no episodes."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import leading_shape, validate, validate_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.store import RingStore
from jaxreplay.storage.table import OrderedTable, Table


class Entries(RingStore):
    """It has one environment, so a write may have any leading axes."""

    ring: Ring
    table: Table

    room_per_step: ClassVar[int] = 1

    @classmethod
    def empty(cls, capacity: int, spec: PyTree, layout: Layout) -> Self:
        ring = Ring.empty(1, capacity)
        return cls(ring, Table.empty(ring, spec, layout))

    def spec(self) -> PyTree:
        return self.table.spec()

    def validate(self, data: PyTree, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[PyTree, jax.Array]:
        leading = leading_shape("data", data, self.spec())
        return validate("data", data, self.spec(), leading), validate_mask(mask, leading)

    def write(self, data: PyTree, mask: jax.Array) -> tuple[Self, jax.Array]:
        ring, place = self.ring.append(mask)
        return self.replace(ring=ring, table=self.table.write(place, data)), jnp.zeros_like(mask)

    def overwrite(self, place: Place, values: PyTree) -> Self:
        return self.replace(table=self.table.write(place, values))

    def read(self, place: Place) -> PyTree:
        return self.table.read(place)

    def is_full(self) -> jax.Array:
        return jnp.all(self.ring.count == self.ring.capacity)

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
