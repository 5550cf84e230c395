"""Tables with one cell for each state or state-action pair: their shapes, and indices into them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node, static
from jaxreplay.base.scatters import scatter
from jaxreplay.base.settings import check_size, is_concrete
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.base.validation import as_array

Index = Any
"""A tuple of one int or int array for each axis. A table of one axis needs no tuple."""


def as_shape(shape: int | Sequence[int]) -> Shape:
    """A `shape` setting as a tuple of Python ints."""
    sizes: Sequence[Any] = shape if isinstance(shape, tuple | list) else (shape,)
    for size in sizes:
        check_size("shape", size)
    return tuple(map(int, sizes))


class Cells(Node):
    """The cells of a table that some visits name. A traced index may lie outside the table, and is then left out."""

    index: tuple[jax.Array, ...]  # for each axis, [] or [*V]
    table_shape: Shape = static()

    @classmethod
    def validate(cls, index: Index, table_shape: Shape) -> "Cells":
        """Checks the user's `index`: its rank, dtypes and shapes and, if concrete, its range."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) != len(table_shape):
            raise ValueError(
                f"index: expected {len(table_shape)} indices for shape {table_shape}, got {len(parts)}. "
                "Pass a tuple with one int or int array for each axis."
            )
        parts = tuple(_validate_axis(f"index[{i}]", part, table_shape[i]) for i, part in enumerate(parts))
        if len({part.shape for part in parts} - {()}) > 1:
            raise ValueError(
                f"index: expected arrays of one shape, got shapes {[part.shape for part in parts]}. "
                "Nothing is broadcast: pass one entry for each visit, or an int for all."
            )
        return cls(parts, table_shape)

    @property
    def shape(self) -> Shape:
        """`V`, the axes of the visits."""
        return max((part.shape for part in self.index), default=())

    @property
    def inside(self) -> jax.Array:
        """`[*V]`, whether each visit is in the table."""
        inside = jnp.ones(self.shape, bool)
        for part, size in zip(self._safe_index, self.table_shape, strict=True):
            inside &= part < size
        return inside

    def padded(self) -> "Cells":
        """The same visits along one axis, `[prod(V) + 1]`, after a first one that is outside the table."""
        parts = (jnp.broadcast_to(part, self.shape).ravel() for part in self._safe_index)
        return Cells(tuple(jnp.pad(part, (1, 0), constant_values=-1) for part in parts), self.table_shape)

    def get(self, tables: PyTree) -> PyTree:
        """Reads the visited cells. A visit outside the table reads an arbitrary cell."""
        nearest = tuple(jnp.minimum(i, size - 1) for i, size in zip(self._safe_index, self.table_shape, strict=True))
        return jax.tree.map(lambda table: table[nearest], tables)

    def set(self, tables: PyTree, values: PyTree) -> PyTree:
        """Writes the visited cells. Visits to one cell must bring equal values, as the order of writes is undefined."""
        return jax.tree.map(lambda table, new: scatter(table, self._safe_index, new), tables, values)

    def count(self, table: jax.Array) -> jax.Array:
        """Adds 1 for each visit."""
        return scatter(table, self._safe_index, 1, how="add")

    @property
    def _safe_index(self) -> tuple[jax.Array, ...]:
        # Indexing would wrap a negative or very wide index into the table, so those go just past its end.
        parts = zip((jnp.asarray(part, int) for part in self.index), self.table_shape, strict=True)
        return tuple(jnp.where((part >= 0) & (part < size), part, size) for part, size in parts)


def _validate_axis(name: str, part: Any, size: int) -> Any:
    part = gathered(as_array(name, part))
    if not jnp.issubdtype(part.dtype, jnp.integer):
        raise TypeError(f"{name}: expected integers, got dtype {part.dtype}. Cast it with .astype(int).")
    if is_concrete(part):
        values = np.asarray(part)
        if (outside := values[(values < 0) | (values >= size)]).size:
            raise ValueError(f"{name}: expected 0 to {size - 1}, got {outside[0]}. Check `shape` and the axes' order.")
    return part
