"""Scatters that leave a write out by an index past the end, in a form that `checkify` does not report.

Its index check flags any such index, even with `mode="drop"`. Indices within bounds would need a select of
all values and a spare row in each array. Its NaN check of a scatter also reads the whole array, and so would
fire at every write once a terminal observation is NaN. And it crashes on any scatter that `vmap` has batched.
"""

from typing import Literal

import jax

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
) -> jax.Array:
    """`array.at[index].set(values, mode="drop")`, or `add` or `max`."""

    def plain(array: jax.Array, index: PyTree, values: jax.Array) -> PyTree:
        return getattr(array.at[index], how)(values, mode="drop")

    return with_derivative_of(plain, unchecked(plain))(array, index, jax.numpy.asarray(values))
