"""The store of `ItemBuffer` and `Queue`: rows of any pytree in one table, with no episodes."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxreplay.base.node import static
from jaxreplay.base.step import check_step_axes
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import leading_shape, validate, validate_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.store import RingStore
from jaxreplay.storage.table import OrderedTable, Table


class Entries(RingStore):
    """Without time, a write may have any leading axes. With time, it has those of `add` or `extend` on a stream."""

    ring: Ring
    table: Table
    has_time: bool = static(default=False)  # pickles of earlier releases lack it

    room_per_step: ClassVar[int] = 1

    @classmethod
    def empty(cls, ring: Ring, spec: PyTree, layout: Layout, *, has_time: bool) -> Self:
        assert has_time or ring.num_envs == 1, "Leading axes of any shape cannot say which environment a row is from."
        return cls(ring, Table.empty(ring, spec, layout), has_time)

    def spec(self) -> PyTree:
        return self.table.spec()

    def validate(self, data: PyTree, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[PyTree, jax.Array]:
        leading = leading_shape("data", data, self.spec())
        if self.has_time:
            check_step_axes("data", leading, envs, many)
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

    def episode_marks(self) -> None:
        return None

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
