"""Loops and running sums in forms that suit `shard_map` and XLA's in-place analysis."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.validation import PyTree

Carry = TypeVar("Carry")


def varying_like(carry: Carry, inputs: PyTree) -> Carry:
    """Under `shard_map`, marks a loop's carry as differing between shards wherever any input does.

    A carry must have its final type from the start. XLA removes the selects.
    """
    true = jnp.bool_(True)
    for leaf in jax.tree.leaves((carry, inputs)):
        true &= jnp.ones_like(leaf, bool, shape=())
    marked: Carry = jax.tree.map(lambda leaf: jax.lax.select(true, leaf, leaf), carry)
    return marked


def repeat(trips: int, body: Callable[[jax.Array, Carry], Carry], carry: Carry, inputs: PyTree) -> Carry:
    """A `fori_loop` with an int32 index, whose body reads `inputs` besides its carry."""
    result: Carry = jax.lax.fori_loop(jnp.int32(0), jnp.int32(trips), body, varying_like(carry, inputs))
    return result
