"""The user's data in a state, in logical order and a span of rows at a time.

With `State.records`, this is all of a state's content, and none of it depends on the layout in memory.
"""

from typing import Self

import jax

from jaxreplay.base.node import Node
from jaxreplay.base.types import PyTree
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import bits_spec
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.table import OrderedTable, Table


class Column(Node):
    """A view of one leaf as `[rows, E, ...]`, the newest row last. Keys and narrow floats are their bits."""

    table: Table  # of this leaf alone
    ring: Ring

    def lines(self, start: jax.Array | int, n: int) -> jax.Array:
        """`[n, E]`: where a span lies in the table's array."""
        return self.table.line(self.ring.in_order(start, n))

    def read(self, start: jax.Array | int, n: int) -> jax.Array:
        rows: jax.Array = self.table.read(self.ring.in_order(start, n))
        return rows

    def write(self, start: jax.Array | int, rows: jax.Array) -> Self:
        return self.replace(table=self.table.write(self.ring.in_order(start, len(rows)), rows))


def columns_of(state: State) -> dict[str, PyTree]:
    """By name, each table of data as a pytree of `Column`s. It copies nothing, and suits a batch of states."""

    def views(held: OrderedTable) -> PyTree:
        def view(array: jax.Array, leaf: jax.ShapeDtypeStruct) -> Column:
            bits = bits_spec(leaf)
            return Column(held.table.replace(columns=array, kinds=((bits.shape, bits.dtype),)), held.ring)

        return jax.tree.map(view, held.table.columns, held.table.spec())

    return {name: views(held) for name, held in state.store.data().items()}


def with_columns(state: State, columns: dict[str, PyTree]) -> State:
    """The inverse of `columns_of`."""

    def joined(table: Table, views: PyTree) -> Table:
        return table.replace(columns=jax.tree.map(lambda _, view: view.table.columns, table.columns, views))

    tables = {name: joined(held.table, columns[name]) for name, held in state.store.data().items()}
    return state.replace(store=state.store.with_data(tables))
