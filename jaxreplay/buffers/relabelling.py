"""Making n-step transitions again from steps that a user's function has changed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.step import Transition, validate_steps
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.base.validation import spec_of, validate


def validate_goals(goals: PyTree, leading: Shape) -> PyTree:
    spec = spec_of("goals", goals)
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
        if leaf.shape[: len(leading)] != leading:
            raise ValueError(
                f"goals{jax.tree_util.keystr(path)}: expected the batch's leading axes {leading}, got shape "
                f"{leaf.shape}. Nothing is broadcast: for one goal in all rows, let fn close over it."
            )
    return validate("goals", goals, spec)


def check_unchanged(data: Transition, windows: Transition, axes: int) -> None:
    """Rows that are kept are put beside new ones, so the batch must still have the types that it was read with."""

    def types(step: Transition, leading: int) -> dict[str, str]:
        leaves = jax.tree_util.tree_leaves_with_path(step.replace(reward=step.reward.astype(jnp.float32)))
        return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape[leading:])}" for path, leaf in leaves}

    given, stored = types(data, axes), types(windows, axes + 1)
    for path in stored | given:
        if given.get(path) != stored.get(path):
            raise ValueError(
                f"batch.data{path}: expected rows of {stored.get(path)} as the buffer gives them, got "
                f"{given.get(path)}. With where, relabel first and change the batch after that."
            )


def changed(fn: Callable[..., Transition], windows: Transition, goals: PyTree) -> Transition:
    """`fn` on each step of `[*B, n]` windows, with each row's goal if there are any.

    It is not compiled here: a cache would keep whatever `fn` closed over at its first call, such as parameters.
    """

    def one(step: Transition, goal: PyTree) -> Transition:
        spec = spec_of("step", step.replace(reward=step.reward.astype(float_dtype(step.reward.dtype))))
        result = fn(step) if goals is None else fn(step, goal)
        checked, _ = validate_steps(result, spec, (), False, name="fn(step)", remedy=_SAME_SHAPES)
        arrays: Transition = jax.tree.map(jnp.asarray, checked)
        return arrays

    mapped = jax.vmap(one, (0, None))
    for _ in range(windows.terminated.ndim - 1):
        mapped = jax.vmap(mapped)
    return mapped(windows, goals)


_SAME_SHAPES = "fn takes one step without batch axes, and returns one of the same shapes."
