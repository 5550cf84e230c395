"""Small array operations that buffers, returns and transforms share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.scatters import scatter
from jaxreplay.base.types import DType, PyTree


def float_dtype(*dtypes: DType) -> DType:
    """The dtype to do arithmetic on these in: float64 if one of them is, and float32 otherwise."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def default_float() -> DType:
    """float64 when JAX has 64-bit types on, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def count_true(flags: jax.Array, axis: int = 0) -> jax.Array:
    return jnp.sum(flags, axis, dtype=jnp.int32)


def saturating_add(count: jax.Array, more: jax.Array | int) -> jax.Array:
    """The sum of two counts, stopping at the dtype's largest value rather than wrapping."""
    return jnp.minimum(count, np.iinfo(count.dtype).max - more) + more


def running_count(flags: jax.Array, axis: int = 0) -> jax.Array:
    """How many flags are set up to and including each."""
    return jnp.cumsum(flags, axis, dtype=jnp.int32)


def running_max_from(start: jax.Array, values: jax.Array) -> jax.Array:
    """`[T + 1, ...]`: the largest of `start` and the rows of `values` before each row, then of all."""
    return jnp.concatenate([start[None], jnp.maximum(start[None], jax.lax.cummax(values))])


def steps_since_end(start: jax.Array, mask: jax.Array, ends: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many steps there have been since the latest end: before each of `[T, ...]` rows, and after the last.

    `start` is that count so far. A row is a step where `mask` is true. An end on any other row falls on the
    step before it.
    """
    taken = running_count(mask)
    if len(mask) == 1:  # the same in fewer kernels, for `add`
        return start[None], jnp.where(ends[0], 0, start + taken[0])
    latest_end = running_max_from(-start, jnp.where(ends, taken, np.iinfo(np.int32).min))
    return taken - mask.astype(jnp.int32) - latest_end[:-1], taken[-1] - latest_end[-1]


def first_of_equals(values: jax.Array) -> jax.Array:
    """For each entry of a vector, whether no earlier one equals it."""
    order = jnp.argsort(values, stable=True)
    repeated = (values[order] == jnp.roll(values[order], 1)) & (jnp.arange(len(values)) > 0)
    return scatter(jnp.zeros_like(repeated), order, ~repeated, unique=True)


def widen(flags: jax.Array, leaf: jax.Array) -> jax.Array:
    """Adds trailing axes of size 1, so that an array over a leaf's leading axes broadcasts against it."""
    return flags.reshape(flags.shape + (1,) * (leaf.ndim - flags.ndim))


def select(flags: jax.Array, true: PyTree, false: PyTree) -> PyTree:
    """Chooses between two pytrees by `flags`, which has the leading axes of their leaves."""
    return jax.tree.map(lambda a, b: jnp.where(widen(flags, a), a, b), true, false)
