"""Bringing scattered rows into a CPU's cache before they are copied.

XLA copies a row one element at a time, so the processor sees only a row or two ahead, and waits for memory at
each. A first pass that reads one element of each cache line is short enough for many such waits to overlap.
"""

import jax
import jax.numpy as jnp

from jaxreplay.base.ordering import computed_once
from jaxreplay.base.types import PyTree

_CACHE_LINE = 64  # bytes
_LEAST_TABLE = 2**23  # bytes; a smaller column is in some cache already
_LEAST_ELEMENTS = 8  # of a row; a narrower one is its own first pass
_MOST_BYTES = 1024  # of a row; the processor streams a wider one
_LEAST_ROWS = 16


def warmed(columns: PyTree, line: jax.Array) -> jax.Array:
    """The same lines, which a CPU has only once those rows of the columns are in its cache."""
    cold = [jax.lax.stop_gradient(column) for column in jax.tree.leaves(columns) if _gains(column)]
    if not cold or line.size < _LEAST_ROWS:
        return line

    def after_touching(line: jax.Array) -> jax.Array:
        seen = jnp.zeros_like(line, bool)
        for column in cold:
            width = column.shape[1]
            for element in (*range(0, width - 1, _CACHE_LINE // column.dtype.itemsize), width - 1):
                seen ^= column.at[line, element].get(mode="promise_in_bounds").astype(bool)
        # No line is beyond this bound, which only keeps the reads alive.
        line = jnp.minimum(line, len(cold[0]) + seen.astype(line.dtype))
        return computed_once(line)

    result: jax.Array = jax.lax.platform_dependent(line, cpu=after_touching, default=lambda line: line)
    return result


def _gains(column: jax.Array) -> bool:
    width, size = column.size // len(column), column.dtype.itemsize
    return column.size * size >= _LEAST_TABLE and width >= _LEAST_ELEMENTS and width * size <= _MOST_BYTES
