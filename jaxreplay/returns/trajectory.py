"""Checks the arguments of a return function and brings them into one time-major form."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import check_axis, check_choice, check_count, check_number, compiled
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.types import Shape
from jaxreplay.base.validation import as_array, validate_array, validate_flags

Result = TypeVar("Result")

_DATA = ("rewards", "values", "next_values", "next_q", "ratios", "next_ratios")
_ONE_A_STEP = (
    "Each reward needs its own entry: values are those of each step's obs, and next_values those of its true "
    "next_obs. Shifting one array by a row gives the wrong one after an auto-reset."
)


class Trajectory(Node):
    """The arguments of one call, or one row of them.

    An estimator sees each as a scalar or as `[T, ...]` with the rank of `rewards`, flags having
    size 1 on the axes that they lack. Those that its function does not take are None.
    """

    rewards: jax.Array
    terminated: jax.Array
    truncated: Any = np.False_  # for an estimator, also the last row and those before masked ones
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
        """Where nothing of the following row may be read."""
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
    return evaluate(estimator, _check_time_axis(time_axis, rewards.shape), stop_gradient, **arguments)


def evaluate(
    estimator: Callable[[Trajectory], Result], axis: int | None, stop_gradient: bool, **arguments: Any
) -> Result:
    """`along_time` for a checked `axis`, or None where the steps stand alone."""
    check_choice("stop_gradient", stop_gradient, (True, False))
    fields = _check_arguments(arguments, axis)
    if axis is not None and any(is_split(field, slice(axis, axis + 1)) for field in fields.values()):
        fields = gathered(fields)
    mask = fields.pop("mask", None)
    result: Result = _run(Trajectory(**fields), mask, estimator=estimator, axis=axis, stop_gradient=bool(stop_gradient))
    return result


@compiled
def _run(
    steps: Trajectory, mask: Any, *, estimator: Callable[[Trajectory], Any], axis: int | None, stop_gradient: bool
) -> Any:
    # Under `vmap` only what a loop reads is transposed. It needs all arrays to be sharded alike.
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
        # A terminal step of zeros gives 0 in every estimator, so none of them knows about masks.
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


def _check_time_axis(time_axis: int | None, shape: Shape) -> int:
    if not shape:
        raise ValueError("rewards: expected an array with a time axis, got a scalar. Pass one reward a step.")
    if time_axis is None:
        if len(shape) > 1:
            raise ValueError(
                f"time_axis: required for rewards of shape {shape}. Pass time_axis=0 for a rollout "
                "[T, E], or time_axis=1 for sampled sequences [B, L]."
            )
        return 0
    return check_axis("time_axis", time_axis, shape)


def _check_arguments(arguments: dict[str, Any], axis: int | None) -> dict[str, Any]:
    """The arguments as arrays of one float dtype, bool or int32, under their names in `Trajectory`."""
    data = {name: as_array(name, arguments[name]) for name in _DATA if name in arguments}
    dtype = float_dtype(*(jax.dtypes.canonicalize_dtype(x.dtype) for x in data.values()))
    shape = data["rewards"].shape
    flag = "done" if "done" in arguments else "terminated"
    flags = _flag_shape(flag, arguments[flag], shape, axis)

    fields = {}
    for name, value in (arguments | data).items():
        match name:
            case "truncated" | "mask" | "skip" | "horizon" if value is None:
                pass
            case "terminated" | "done":
                fields["terminated"] = validate_flags(name, value, flags)
            case "truncated" | "mask" | "skip":
                fields[name] = validate_flags(name, value, flags)
            case "n" | "horizon":
                check_count(name, value)
                fields["window"] = validate_array(name, value, (), np.int32)
            case "gamma" | "lam" if as_array(name, value).ndim:
                fields[name] = validate_array(name, value, flags, dtype)
            case "gamma" | "lam" | "rho_clip" | "pg_rho_clip":
                check_number(name, value, -1 if name == "gamma" else 0, math.inf if name.endswith("clip") else 1)
                fields[name] = validate_array(name, value, (), dtype)
            case "ratios" | "next_ratios":
                fields["ratios"] = validate_array(name, value, flags if value.ndim == len(flags) else shape, dtype)
            case _:
                fields[name] = validate_array(name, value, shape, dtype, _ONE_A_STEP)
    return fields


def _flag_shape(name: str, flags: Any, rewards: Shape, axis: int | None) -> Shape:
    shape: Shape = as_array(name, flags).shape
    if shape != rewards[: len(shape)] or (axis is not None and len(shape) <= axis):
        raise ValueError(
            f"{name}: expected the shape of rewards, {rewards}, got shape {shape}. Flags may lack trailing "
            "axes of rewards, but not the time axis, and nothing is broadcast: reshape them."
        )
    return shape
