"""A pytree with one row for each slot of a ring: the only code that writes or reads stored data."""

import math
import re
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp

from jaxreplay.node import Node, static
from jaxreplay.storage.ring import Ring
from jaxreplay.validation import PyTree, Shape


class Table(Node):
    """The last row is never written, so a place that is not valid reads as zeros by a plain gather.

    It is indexed by what `Ring.index` gives.
    """

    columns: PyTree  # leaves [slots + 1] or [slots + 1, n]: a flat row is copied in one run
    kinds: tuple[tuple[Shape, Any], ...] = static()  # each leaf's shape and dtype, as the caller sees them

    @classmethod
    def empty(cls, ring: Ring, spec: PyTree) -> Self:
        def column(leaf: Any) -> jax.Array:
            flat = (math.prod(leaf.shape),) if leaf.shape else ()
            return jnp.zeros((ring.slots + 1, *flat), _held_as(leaf.dtype))

        return cls(jax.tree.map(column, spec), tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(spec)))

    def spec(self) -> PyTree:
        """The shapes and dtypes of one row."""
        return jax.tree.unflatten(jax.tree.structure(self.columns), [jax.ShapeDtypeStruct(*k) for k in self.kinds])

    def write(self, index: jax.Array, values: PyTree) -> Self:
        """Writes the valid places, which must be distinct."""
        # A value of another dtype would be stored as its bits. Leaves alone, as chex refuses custom keys.
        chex.assert_trees_all_equal_dtypes(jax.tree.leaves(values), jax.tree.leaves(self.spec()))

        def put(column: jax.Array, value: jax.Array) -> jax.Array:
            rows = _reinterpret(value, column.dtype).reshape(index.shape + column.shape[1:])
            return column.at[index].set(rows, mode="drop")

        return self.replace(columns=jax.tree.map(put, self.columns, values))

    def read(self, index: jax.Array) -> PyTree:
        # Without the barrier XLA redoes the index arithmetic for each element of each row.
        index = jax.lax.optimization_barrier(index)

        def take(column: jax.Array, spec: Any) -> jax.Array:
            return _reinterpret(column.at[index].get(mode="clip"), spec.dtype).reshape(index.shape + spec.shape)

        return jax.tree.map(take, self.columns, self.spec())


def _held_as(dtype: Any) -> Any:
    if re.match(r"(u?int|float)[1-7](_|$)", str(dtype)):
        raise TypeError(f"example: XLA cannot update {dtype} in place. Store this leaf in 8 bits or more.")
    # To scatter into a bfloat16 or float8 array, XLA on a CPU first converts all of it to a wider type.
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 and dtype != jnp.float16
    return jnp.dtype(f"uint{8 * dtype.itemsize}") if narrow else dtype


def _reinterpret(value: jax.Array, dtype: Any) -> jax.Array:
    return value if value.dtype == dtype else jax.lax.bitcast_convert_type(value, dtype)
