"""The store of `TrajectoryBuffer`: each environment's steps of any pytree, in one table."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.step import check_step_axes
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import leading_shape, validate, validate_flags, validate_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.store import Noted
from jaxreplay.storage.table import OrderedTable, Table
from jaxreplay.storage.timeline import Timeline


class Trajectories(Timeline):
    """A row that is written is `Noted` with its `done`. The marks keep that as `truncated`."""

    table: Table

    room_per_step: ClassVar[int] = 1

    @classmethod
    def empty(cls, ring: Ring, spec: PyTree, layout: Layout) -> Self:
        return cls.around(ring, layout, None, table=Table.empty(ring, spec, layout))

    def spec(self) -> PyTree:
        return self.table.spec()

    def row_spec(self) -> Noted:
        return Noted(self.spec(), jax.ShapeDtypeStruct((), bool))

    def validate(self, data: Noted, mask: ArrayLike | None, envs: Shape, many: bool) -> tuple[Noted, jax.Array]:
        leading = leading_shape("data", data.data, self.spec())
        check_step_axes("data", leading, envs, many)
        steps = validate("data", data.data, self.spec(), leading)
        done = np.zeros(leading, bool) if data.note is None else validate_flags("done", data.note, leading)
        return Noted(steps, done), validate_mask(mask, leading)

    def write(self, data: Noted, mask: jax.Array) -> tuple[Self, jax.Array]:
        store, place, ends = self.marked(jnp.zeros_like(mask), data.note, mask)
        return store.overwrite(place, data.data), ends

    def overwrite(self, place: Place, values: PyTree) -> Self:
        return self.replace(table=self.table.write(place, values))

    def read(self, place: Place) -> PyTree:
        return self.table.read(place)

    def row_of(self, step: PyTree, terminated: PyTree, truncated: PyTree) -> Noted:
        return Noted(step, terminated | truncated)

    def without_data(self) -> Self:
        return self.replace(table=None)

    def resumed(self, earlier: PyTree, position: jax.Array) -> Self:
        return self.replace(position=position)

    def is_full(self) -> jax.Array:
        return jnp.all(self.ring.count == self.ring.capacity)

    def data(self) -> dict[str, OrderedTable]:
        return {"data": OrderedTable(self.table, self.ring)}

    def with_data(self, tables: dict[str, Table]) -> Self:
        return self.replace(table=tables["data"])
