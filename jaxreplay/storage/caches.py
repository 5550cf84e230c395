"""Bringing scattered rows into a CPU's cache before they are copied.

XLA copies a row one element at a time, so the processor sees only a row or two ahead, and waits for memory at
each. A first pass that reads one element of each cache line is short enough for many such waits to overlap.
"""

import functools

import jax
import jax.numpy as jnp

from jaxreplay.base.ordering import computed_once
from jaxreplay.base.types import PyTree

_CACHE_LINE = 64  # bytes
_LEAST_TABLE = 2**23  # bytes; a smaller column is in some cache already
_LEAST_ELEMENTS = 8  # of a row; a narrower one is its own first pass
_MOST_BYTES = 1024  # of a row; the processor streams a wider one
_LEAST_ROWS = 16


def warmed(columns: PyTree, line: jax.Array, *, are_runs: bool) -> jax.Array:
    """The same lines, which a CPU has only once those rows of the columns are in its cache.

    With `are_runs`, the lines along the last axis follow each other.
    """
    # The processor streams a single run by itself. Several gain nothing on jax 0.10.2.
    if are_runs and (line.ndim == 1 or jax.__version_info__ < (0, 12)):
        return line
    leaves = [jax.lax.stop_gradient(column) for column in jax.tree.leaves(columns) if _row_bytes(column)]
    if not (cold := list(filter(_gains, leaves))) or line.size < _LEAST_ROWS:
        return line

    def of_runs(column: jax.Array, line: jax.Array) -> jax.Array:
        """`_touched` with one flag for each run. It goes across the runs, and skips rows in one cache line."""
        rows = line[..., :: max(_CACHE_LINE // _row_bytes(column), 1)]
        return _touched(column, jnp.moveaxis(rows, -1, 0)).any(0)[..., None]

    def after_touching(line: jax.Array) -> jax.Array:
        touch, chosen = (of_runs, [x for x in leaves if _row_bytes(x) <= _MOST_BYTES]) if are_runs else (_touched, cold)
        seen = functools.reduce(jnp.logical_xor, (touch(column, line) for column in chosen))
        # No line is beyond this bound, which only keeps the reads alive.
        return computed_once(jnp.minimum(line, len(cold[0]) + seen.astype(line.dtype)))

    result: jax.Array = jax.lax.platform_dependent(line, cpu=after_touching, default=lambda line: line)
    return result


def _touched(column: jax.Array, line: jax.Array) -> jax.Array:
    """A flag that depends on one element in each cache line of these rows. XLA reads none of the other elements."""
    rows = column.at[line].get(mode="promise_in_bounds").reshape(*line.shape, -1)
    width, step = rows.shape[-1], _CACHE_LINE // column.dtype.itemsize
    # An array starts at a cache line, so only some widths let the end of a row run into one more.
    elements = {*range(0, width, step), width - 1 if width % step and step % width else 0}
    return functools.reduce(jnp.logical_xor, (rows[..., element].astype(bool) for element in sorted(elements)))


def _gains(column: jax.Array) -> bool:
    size = _row_bytes(column)
    return size * len(column) >= _LEAST_TABLE and _LEAST_ELEMENTS * column.dtype.itemsize <= size <= _MOST_BYTES


def _row_bytes(column: jax.Array) -> int:
    return column.size // len(column) * column.dtype.itemsize
