"""A pytree with one row for each slot of a ring: the only code that writes or reads stored data."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxreplay.node import Node, static
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.validation import PyTree


class Table(Node):
    """The last row is never written, so a place that is not valid reads as zeros by a plain gather."""

    columns: PyTree  # leaves [slots + 1, ...]
    dtypes: tuple[Any, ...] = static()  # of the leaves, as the caller sees them

    @classmethod
    def empty(cls, ring: Ring, spec: PyTree) -> Self:
        columns = jax.tree.map(lambda leaf: jnp.zeros((ring.slots + 1, *leaf.shape), _held_as(leaf.dtype)), spec)
        return cls(columns, tuple(leaf.dtype for leaf in jax.tree.leaves(spec)))

    def spec(self, leading_axes: int = 0) -> PyTree:
        """The shapes and dtypes of one row. `leading_axes` counts those that `vmap` added to the state."""
        return self._map(lambda column, dtype: jax.ShapeDtypeStruct(column.shape[leading_axes + 1 :], dtype))

    def write(self, ring: Ring, place: Place, values: PyTree) -> Self:
        """Writes the valid places, which must be distinct."""
        slot = jnp.where(place.valid, ring.slot(place), ring.slots + 1).astype(jnp.uint32)

        def put(column: jax.Array, value: jax.Array) -> jax.Array:
            return column.at[slot].set(_reinterpret(value, column.dtype), mode="drop")

        return self.replace(columns=jax.tree.map(put, self.columns, values))

    def read(self, ring: Ring, place: Place) -> PyTree:
        slot = jnp.where(place.valid, ring.slot(place), ring.slots).astype(jnp.uint32)
        # Without the barrier XLA redoes the index arithmetic for each element of each row.
        slot = jax.lax.optimization_barrier(slot)
        return self._map(lambda column, dtype: _reinterpret(column.at[slot].get(mode="promise_in_bounds"), dtype))

    def _map(self, function: Any) -> PyTree:
        columns, structure = jax.tree.flatten(self.columns)
        return jax.tree.unflatten(structure, map(function, columns, self.dtypes))


def _held_as(dtype: Any) -> Any:
    # To scatter into a bfloat16 or float8 array, XLA on a CPU first converts all of it to a wider type.
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and dtype != jnp.float16
    return jnp.dtype(f"uint{8 * dtype.itemsize}") if narrow else dtype


def _reinterpret(value: jax.Array, dtype: Any) -> jax.Array:
    return value if value.dtype == dtype else jax.lax.bitcast_convert_type(value, dtype)
