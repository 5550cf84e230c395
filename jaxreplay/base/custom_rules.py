"""Functions that compute what they did before, but that `grad` or `checkify` treats in another way."""

from collections.abc import Callable
from typing import TypeVar

import jax

from jaxreplay.base.types import PyTree

Result = TypeVar("Result")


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
