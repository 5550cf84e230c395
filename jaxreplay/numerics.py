"""Small array operations that buffers, returns and transforms share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def float_dtype(*dtypes: Any) -> Any:
    """The dtype to do arithmetic on these in: float64 if one of them is, and float32 otherwise."""
    return jnp.dtype(jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32)


def default_float() -> Any:
    """float64 when JAX has 64-bit types on, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(float)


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


def widen(flags: jax.Array, leaf: jax.Array) -> jax.Array:
    """Adds trailing axes of size 1, so that an array over a leaf's leading axes broadcasts against it."""
    return flags.reshape(flags.shape + (1,) * (leaf.ndim - flags.ndim))


def select(flags: jax.Array, true: Any, false: Any) -> Any:
    """Chooses between two pytrees by `flags`, which has the leading axes of their leaves."""
    return jax.tree.map(lambda a, b: jnp.where(widen(flags, a), a, b), true, false)
