"""Loops whose carries have the types that `shard_map` asks for."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.base.types import PyTree

Carry = TypeVar("Carry")


def varying_like(carry: Carry, inputs: PyTree) -> Carry:
    """Under `shard_map`, marks a loop's carry as differing between shards wherever any input does.

    A carry must have its final type from the start. XLA removes the selects.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return carry
    true = jnp.bool_(True)
    for leaf in jax.tree.leaves((carry, inputs)):
        true &= jnp.ones_like(leaf, bool, shape=())
    marked: Carry = jax.tree.map(lambda leaf: jax.lax.select(true, leaf, leaf), carry)
    return marked


def repeat(trips: int, body: Callable[[jax.Array, Carry], Carry], carry: Carry, inputs: PyTree) -> Carry:
    """A `fori_loop` with an int32 index, whose body reads `inputs` besides its carry."""

    def trip(i: jax.Array | int, carry: Carry) -> Carry:
        return body(jnp.asarray(i, jnp.int32), carry)  # `disable_jit` counts in Python

    result: Carry = jax.lax.fori_loop(jnp.int32(0), jnp.int32(trips), trip, varying_like(carry, inputs))
    return result


def repeat_briefly(trips: int, body: Callable[[jax.Array, Carry], Carry], carry: Carry, inputs: PyTree) -> Carry:
    """`repeat` for a few cheap trips. An accelerator pays for each trip, so there they are unrolled and fuse."""

    def loop(carry: Carry, unroll: bool) -> Carry:
        indices = jnp.arange(trips, dtype=jnp.int32)
        return jax.lax.scan(lambda carry, i: (body(i, carry), None), carry, indices, unroll=unroll)[0]

    result: Carry = jax.lax.platform_dependent(
        varying_like(carry, inputs), cpu=lambda carry: loop(carry, False), default=lambda carry: loop(carry, True)
    )
    return result


def over_batch(function: Callable[..., PyTree], axes: int) -> Callable[..., PyTree]:
    """`vmap` over so many leading axes."""
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(axes), function)


def count_leading(test: Callable[[jax.Array], jax.Array], most: int, like: jax.Array, inputs: PyTree) -> jax.Array:
    """By bisection, for how many of the indices `0 .. most - 1` a `test` is true, for each entry of `like`.

    The test must be true up to some index and false from there on.
    """
    bits = most.bit_length()

    def halve(i: jax.Array, count: jax.Array) -> jax.Array:
        guess = jnp.minimum(count + (jnp.int32(1 << bits >> 1) >> i), most)
        return jnp.where(test(guess - 1), guess, count)

    start = jnp.zeros_like(like, jnp.int32)
    return repeat_briefly(bits, halve, start, inputs) if most else start
