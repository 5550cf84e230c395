"""The store of `RolloutBuffer`: a grid of cells, each written at most once."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import count_true, saturating_add
from jaxreplay.base.scatters import scatter
from jaxreplay.base.types import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.store import Store
from jaxreplay.storage.table import OrderedTable, Table

_COUNTERS = "count", "next_step", "dropped"


class Cells(Store):
    table: Table
    written: Table  # one flag for each cell
    count: jax.Array  # [E], written cells
    next_step: jax.Array  # [E], the step after the latest written one
    dropped: jax.Array  # []

    @classmethod
    def empty(cls, num_envs: int, num_steps: int, spec: PyTree, layout: Layout) -> Self:
        grid, flag = Ring.empty(num_envs, num_steps), jax.ShapeDtypeStruct((), bool)
        count, next_step, dropped = (jnp.zeros(shape, jnp.int32) for shape in (num_envs, num_envs, ()))
        return cls(Table.empty(grid, spec, layout), Table.empty(grid, flag, layout), count, next_step, dropped)

    @property
    def ring(self) -> Ring:
        """A ring that never turns: it only gives the cells their order and ids."""
        head, lap = jnp.zeros_like(self.count), jnp.zeros_like(self.count, jnp.uint32)
        return Ring(head, self.count, lap, self.table.num_envs, self.table.rows, 0)

    def spec(self) -> PyTree:
        return self.table.spec()

    def write(self, place: Place, data: PyTree, refused: jax.Array) -> Self:
        """Fills the valid ones of a flat list of places, which must be distinct and free."""
        return self.replace(
            table=self.table.write(place, data),
            written=self.written.write(place, place.valid),
            count=scatter(self.count, place.env, place.valid.astype(jnp.int32), how="add"),
            next_step=scatter(self.next_step, place.env, jnp.where(place.valid, place.row + 1, 0), how="max"),
            dropped=saturating_add(self.dropped, count_true(refused)),
        )

    def clear(self) -> Self:
        blank: Self = jax.tree.map(jnp.zeros_like, self.replace(table=None))
        return blank.replace(table=self.table)

    def records(self) -> dict[str, jax.Array]:
        return {"written": self.written.in_order(self.ring)} | {name: getattr(self, name) for name in _COUNTERS}

    def with_records(self, records: dict[str, jax.Array]) -> Self:
        cells = self.replace(**{name: records[name] for name in _COUNTERS})
        # Under `vmap` on an Explicit mesh, a scatter needs mapped indices if its values are mapped.
        ring = cells.ring.replace(head=0 * cells.count)
        return cells.replace(written=self.written.from_order(ring, records["written"]))

    def data(self) -> dict[str, OrderedTable]:
        return {"data": OrderedTable(self.table, self.ring)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return self.replace(table=tables["data"])
