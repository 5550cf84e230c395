"""The library's one scatter, which leaves out a write whose index is past the end.

`checkify` must not look into it, for three reasons. Its index check flags an index past the end even with
`mode="drop"`, and staying within bounds would need a select of all values and a spare row in each array. Its NaN check
reads the whole array, and so would fire at every write once a terminal observation is NaN. And it crashes on any
scatter that `vmap` has batched.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay.base.custom_rules import unchecked, with_derivative_of
from jaxreplay.base.settings import Scalar, compiled
from jaxreplay.base.types import PyTree


@compiled
def scatter(
    array: jax.Array,
    index: jax.Array | tuple[jax.Array, ...],
    values: Scalar,
    *,
    how: Literal["set", "add", "max"] = "set",
    unique: bool = False,
) -> jax.Array:
    """`array.at[index].set(values, mode="drop")`, or `add` or `max`.

    `unique` promises that no index occurs twice, not even one past the end: see `or_dropped`. Without that promise a
    GPU writes 8 and 16 bits by a compare-and-swap loop, and under `xla_gpu_deterministic_ops` sorts the indices first.
    """

    def plain(array: jax.Array, index: PyTree, values: jax.Array) -> PyTree:
        return getattr(array.at[index], how)(values, mode="drop", unique_indices=unique)

    return with_derivative_of(plain, unchecked(plain))(array, index, jnp.asarray(values))


def or_dropped(index: jax.Array, keep: jax.Array, length: int) -> jax.Array:
    """`index` where `keep` is true. Each other entry gets an index of its own past the end of `length` rows."""
    index, keep = jnp.broadcast_arrays(index.astype(jnp.uint32), keep)
    return jnp.where(keep, index, length + jnp.arange(index.size, dtype=jnp.uint32).reshape(index.shape))
