"""Ways to make XLA read an array before it writes to it. Where it cannot prove that order, it copies the array.

`docs/architecture.md` lists which versions of JAX need each of these, and the other workarounds for compilers.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.loops import varying_like
from jaxreplay.base.types import PyTree

Carry = TypeVar("Carry")
Result = TypeVar("Result")


def read_first(read: Callable[[PyTree], Result], index: Carry, inputs: PyTree) -> tuple[Result, Carry]:
    """Returns `read(index)`, and `index` again in a form that XLA cannot compute before that read.

    A write that uses the returned index then provably follows the read, so XLA need not copy the array. It is not
    enough to compute the index from what was read, since fusion repeats the read wherever its result is used. So both
    pass through one `optimization_barrier`. On a CPU, jax before 0.12.1 may drop such barriers before it fuses.
    There the read sits in a `cond` instead, whose condition is true in a way that XLA cannot see.
    """

    def in_branch(both: Any) -> Any:
        def taken() -> Any:
            return varying_like((read(both[1]), both[1]), inputs)

        return jax.lax.cond(jax.lax.optimization_barrier(np.True_), taken, lambda: jax.tree.map(jnp.zeros_like, both))

    both = varying_like((read(index), index), inputs)
    barrier = jax.lax.optimization_barrier
    result: tuple[Result, Carry] = jax.lax.platform_dependent(
        both, cpu=barrier if jax.__version_info__ >= (0, 12, 1) else in_branch, default=barrier
    )
    return result


def computed_once(tree: Carry) -> Carry:
    """The same arrays, not computed again inside each of their users. Only on a CPU: a GPU would pay a kernel."""
    once: Carry = jax.lax.platform_dependent(
        tree, cpu=lambda tree: read_first(lambda _: (), tree, ())[1], default=lambda tree: tree
    )
    return once


def finish_first(change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)`, with all its reads ordered before any later write."""
    result: Carry = jax.lax.platform_dependent(
        carry,
        cpu=lambda carry: in_hidden_loop(change, carry),
        default=lambda carry: jax.lax.optimization_barrier(change(carry)),
    )
    return result


def in_hidden_loop(change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`change(carry)` in a loop whose one trip XLA cannot count, so that it neither unrolls the loop nor fuses into it.

    It is for a CPU alone. A GPU would have to tell its host whether the loop goes on, and wait for it.
    """
    trips = jax.lax.optimization_barrier(np.int32(1))
    result: Carry = jax.lax.fori_loop(np.int32(0), trips, lambda _, carry: change(carry), carry)
    return result
