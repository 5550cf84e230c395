"""A pytree with one row for each place of a ring: the only code that knows where a row is stored."""

import math
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, static
from jaxreplay.base.scatters import or_dropped, scatter
from jaxreplay.base.types import DType, PyTree, Shape
from jaxreplay.storage.bits import bits_spec, from_bits, to_bits
from jaxreplay.storage.caches import warmed
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Place, Ring


class Table(Node):
    """Each leaf is stored as a *column*, an array with one *line* for each place.

    A line is that place's value, flattened so that it is copied in one run. One more line at the end is never written.
    A place that is not valid reads that line, and so gets zeros by a plain gather.
    No method reshapes or transposes a column: on a TPU that is a copy of it.
    """

    columns: PyTree  # leaves [slots + 1] or [slots + 1, width]
    kinds: tuple[tuple[Shape, DType], ...] = static()  # each leaf's shape and dtype, as the caller sees them
    num_envs: int = static()
    rows: int = static()
    layout: Layout = static()

    @classmethod
    def empty(cls, ring: Ring, spec: PyTree, layout: Layout) -> Self:
        kinds = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(spec))
        table = cls(spec, kinds, ring.num_envs, ring.rows, layout)
        return table.replace(columns=jax.tree.map(jnp.zeros_like, table.column_spec()))

    def column_spec(self) -> PyTree:
        """The shapes and dtypes of `columns`."""

        def column(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            bits = bits_spec(leaf)
            width = (self.layout.width(math.prod(bits.shape)),) if bits.shape else ()
            return jax.ShapeDtypeStruct((self.num_envs * self.rows + 1, *width), bits.dtype)

        return jax.tree.map(column, self.spec())

    def spec(self) -> PyTree:
        """The shapes and dtypes of one row."""
        return jax.tree.unflatten(jax.tree.structure(self.columns), [jax.ShapeDtypeStruct(*k) for k in self.kinds])

    def write(self, place: Place, values: PyTree) -> Self:
        """Writes the valid places, which must be distinct. A subtree of `values` that is None is kept."""
        line = self.line(place)
        # jax 0.7.1 to 0.10.2 turn a scatter of one row into a slice update, repeat that inside each later read, and so
        # copy the table. So a single row is written together with a second one, which is dropped.
        if line.size == 1:
            line, values = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (2,)), (line, values))
            line = or_dropped(line, jax.lax.broadcasted_iota(line.dtype, line.shape, 0) == 0, self._zero_line + 1)

        def put(value: jax.Array | None, column: PyTree, spec: PyTree) -> PyTree:
            if value is None:
                return column
            chex.assert_equal(value.dtype, spec.dtype)  # another dtype would be stored as its bits
            bits = to_bits(value)
            if column.ndim > 1:
                bits = bits.reshape(*line.shape, math.prod(bits.shape[line.ndim :]))
                bits = jnp.pad(bits, [(0, 0)] * line.ndim + [(0, column.shape[1] - bits.shape[-1])])
            return scatter(column, line, bits, unique=True)

        return self.replace(columns=jax.tree.map(put, values, self.columns, self.spec(), is_leaf=lambda x: x is None))

    def add(self, place: Place, values: jax.Array, *, distinct: bool = True) -> Self:
        """Adds to places of a table of one number a row. Unlike a read and a write, it is always in place."""
        return self.replace(columns=scatter(self.columns, self.line(place), values, how="add", unique=distinct))

    def read(self, place: Place) -> PyTree:
        line = jnp.where(place.valid, self._index(place), self._zero_line).astype(jnp.uint32)
        if any(column.ndim > 1 for column in jax.tree.leaves(self.columns)):
            line = warmed(self.columns, line, are_runs=_are_runs(place))
            line = jax.lax.optimization_barrier(line)  # or XLA redoes the index arithmetic for each element of each row

        def take(column: jax.Array, spec: jax.ShapeDtypeStruct) -> jax.Array:
            bits, shape = column.at[line].get(mode="promise_in_bounds"), bits_spec(spec).shape
            if column.ndim > 1:
                bits = bits[..., : math.prod(shape)].reshape(line.shape + shape)
            return from_bits(bits, spec.dtype)

        return jax.tree.map(take, self.columns, self.spec())

    def in_order(self, ring: Ring) -> PyTree:
        """All rows in logical order, as leaves `[rows, E, ...]`. It copies them, so it is for narrow tables."""
        return self.read(ring.in_order(0, ring.rows))

    def from_order(self, ring: Ring, values: PyTree) -> Self:
        """A table of this kind for which `in_order` gives `values`. It needs none of this one's columns."""
        return self.empty(ring, self.spec(), self.layout).write(ring.in_order(0, ring.rows), values)

    def line(self, place: Place) -> jax.Array:
        """Where each place is written. One that is not valid gets a line of its own past the end, and is dropped."""
        return or_dropped(self._index(place), place.valid, self._zero_line + 1)

    def _index(self, place: Place) -> jax.Array:
        return self.layout.index(place, self.num_envs, self.rows)

    @property
    def _zero_line(self) -> int:
        return self.num_envs * self.rows


def _are_runs(place: Place) -> bool:
    """Whether the last axis has many steps of one environment."""
    return place.env.shape[-1:] == (1,) and place.row.shape[-1] >= 8


class OrderedTable(NamedTuple):
    """A table of the user's data, and the ring that puts its rows in order."""

    table: Table
    ring: Ring
