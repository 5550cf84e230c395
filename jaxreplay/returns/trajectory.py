"""Brings the arguments of a return function into one time-major form, and runs its estimator on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.settings import check_choice, compiled
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.validation import as_array
from jaxreplay.returns.arguments import check_arguments, check_time_axis

Result = TypeVar("Result")


class Trajectory(Node):
    """The arguments of one call, or one row of them.

    An estimator sees each argument as a scalar, or as `[T, ...]` with the rank of `rewards`. The flags have size 1 on
    the trailing axes that they were given without. An argument that the function does not take is None.
    """

    rewards: jax.Array
    terminated: jax.Array
    truncated: Any = np.False_  # an estimator also finds it set on the last row and before each masked row
    values: Any = None
    next_values: Any = None
    next_q: Any = None
    ratios: Any = None
    gamma: Any = None
    lam: Any = None
    rho_clip: Any = None
    pg_rho_clip: Any = None
    window: Any = None  # `n` or `horizon`
    skip: Any = None

    @property
    def ends(self) -> jax.Array:
        """The rows after which a sum stops, so that nothing of the following row may be read."""
        return jnp.logical_or(self.terminated, self.truncated)

    def inside(self, x: jax.Array) -> jax.Array:
        """`x`, with 0 at the ends.

        Apply it to each factor before multiplying: 0 * NaN is NaN, and selecting from a product
        still leaves that NaN in the other factor's gradient.
        """
        return jnp.where(self.ends, 0, x)

    def bootstrap(self, value: jax.Array) -> jax.Array:
        """The reward plus the discounted `value`, which is not read behind a terminal step."""
        gamma, value = (jnp.where(self.terminated, 0, x) for x in (self.gamma, value))
        return self.rewards + gamma * value


def along_time(
    estimator: Callable[[Trajectory], Result], time_axis: int | None, stop_gradient: bool, **arguments: Any
) -> Result:
    """Checks a function's `arguments`, and runs its `estimator` on them with time as axis 0."""
    rewards = arguments["rewards"] = as_array("rewards", arguments["rewards"])
    return evaluate(estimator, check_time_axis(time_axis, rewards.shape), stop_gradient, **arguments)


def evaluate(
    estimator: Callable[[Trajectory], Result], axis: int | None, stop_gradient: bool, **arguments: Any
) -> Result:
    """`along_time` for a time axis that is already checked. With `axis=None`, each step stands alone."""
    check_choice("stop_gradient", stop_gradient, (True, False))
    fields = check_arguments(arguments, axis)
    if axis is not None and any(is_split(field, slice(axis, axis + 1)) for field in fields.values()):
        fields = gathered(fields)
    mask = fields.pop("mask", None)
    result: Result = _run(Trajectory(**fields), mask, estimator=estimator, axis=axis, stop_gradient=bool(stop_gradient))
    return result


@compiled
def _run(
    steps: Trajectory, mask: Any, *, estimator: Callable[[Trajectory], Any], axis: int | None, stop_gradient: bool
) -> Any:
    # Mapping over the axes before time transposes only the arrays that a loop reads, and not every argument.
    # `vmap` refuses arrays that are sharded differently, so sharded arguments are transposed below instead.
    if axis and not any(map(is_split, jax.tree.leaves((steps, mask)))):
        inner = functools.partial(_run, estimator=estimator, axis=axis - 1, stop_gradient=stop_gradient)
        return jax.vmap(inner, jax.tree.map(lambda x: 0 if x.ndim else None, (steps, mask)))(steps, mask)

    def arrange(x: jax.Array) -> jax.Array:
        if not x.ndim:
            return x
        return jnp.moveaxis(jnp.expand_dims(x, range(x.ndim, rank)), axis or 0, 0)

    rank = steps.rewards.ndim
    steps, mask = jax.tree.map(arrange, (steps, mask))
    if stop_gradient:
        steps = jax.lax.stop_gradient(steps)
    if mask is not None:
        # A masked row becomes a terminal step of zeros. Every estimator gives 0 for that, so none has to handle masks.
        steps = jax.tree.map(lambda x: _blank(x, mask), steps)
        steps = dataclasses.replace(steps, terminated=steps.terminated | ~mask)
    if axis is None:
        return estimator(steps)
    result = estimator(steps.replace(truncated=_truncate_where_data_stops(steps, mask)))
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), result)


def _truncate_where_data_stops(steps: Trajectory, mask: Any) -> jax.Array:
    shape = steps.terminated.shape
    early = jnp.broadcast_to(steps.truncated, shape)[:-1]
    if mask is not None:
        early |= ~mask[1:]
    # Under vmap, `.at[-1].set` and `concatenate` would transpose the flags; `pad` keeps their layout.
    return jax.lax.pad(early, True, [(0, size - have, 0) for size, have in zip(shape, early.shape, strict=True)])


def _blank(x: jax.Array, mask: jax.Array) -> jax.Array:
    is_setting = x.ndim < mask.ndim
    return x if is_setting else jnp.where(mask, x, jnp.zeros((), x.dtype))
