"""Loops in forms that suit `shard_map` and XLA's in-place analysis."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.types import PyTree

Carry = TypeVar("Carry")
Result = TypeVar("Result")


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


def read_first(read: Callable[[PyTree], Result], index: Carry, inputs: PyTree) -> tuple[Result, Carry]:
    """Returns `read(index)`, and `index` again in a form that XLA cannot compute before that read.

    XLA copies an array when it cannot prove that a read of it precedes a write. It can for a write
    that depends on the returned index. A plain data dependence does not last, as fusion repeats the
    read in each consumer. Older compilers for the CPU drop `optimization_barrier` before they fuse, so
    there the read sits in a branch whose being taken is hidden from them.
    """

    def in_branch(both: Any) -> Any:
        def taken() -> Any:
            return varying_like((read(both[1]), both[1]), inputs)

        return jax.lax.cond(jax.lax.optimization_barrier(np.True_), taken, lambda: jax.tree.map(jnp.zeros_like, both))

    both = varying_like((read(index), index), inputs)
    result: tuple[Result, Carry] = jax.lax.platform_dependent(both, cpu=in_branch, default=jax.lax.optimization_barrier)
    return result


def computed_once(tree: Carry) -> Carry:
    """The same arrays, not computed again inside each of their users. Only on a CPU: a GPU would pay a kernel."""
    once: Carry = jax.lax.platform_dependent(
        tree, cpu=lambda tree: read_first(lambda _: (), tree, ())[1], default=lambda tree: tree
    )
    return once


def finish_first(change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)`, with all its reads ordered before any later write: a loop whose one trip is hidden from XLA."""
    trips = jax.lax.optimization_barrier(np.int32(1))
    result: Carry = jax.lax.fori_loop(np.int32(0), trips, lambda _, carry: change(carry), carry)
    return result


def count_leading(holds: Callable[[jax.Array], jax.Array], most: int, like: jax.Array, inputs: PyTree) -> jax.Array:
    """By bisection, for how many of the indices `0 .. most - 1` a test `holds`, for each entry of `like`.

    The test must be true up to some index and false from there on.
    """
    bits = most.bit_length()

    def halve(i: jax.Array, count: jax.Array) -> jax.Array:
        guess = jnp.minimum(count + (jnp.int32(1 << bits >> 1) >> i), most)
        return jnp.where(holds(guess - 1), guess, count)

    start = jnp.zeros_like(like, jnp.int32)
    return repeat_briefly(bits, halve, start, inputs) if most else start


def with_derivative_of(plain: Callable[..., Result], fast: Callable[..., Result]) -> Callable[..., Result]:
    """Runs `fast`, but under differentiation `plain`, which computes the same."""
    function = jax.custom_jvp(lambda *arguments: fast(*arguments))
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def unchecked(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The same function, which `checkify` does not look into. It takes no `grad`, and costs nothing once compiled.

    `checkify` has no rule for `custom_vmap`. It refuses a `while_loop` that `vmap` has batched, and see `scatters`.
    """

    def mapped(_: int, batched: PyTree, *arguments: PyTree) -> tuple[jax.Array, bool]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        return unchecked(jax.vmap(function, axes))(*arguments), True

    wrapped = jax.custom_batching.custom_vmap(function)
    wrapped.def_vmap(mapped)
    return wrapped
