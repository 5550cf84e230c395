"""Checks the arguments of a return function, and names the likely cause of a wrong one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import check_axis, check_count, check_number, is_concrete
from jaxreplay.base.sharding import is_split
from jaxreplay.base.types import DType, Shape
from jaxreplay.base.validation import as_array, validate_array, validate_flags

_DATA = ("rewards", "values", "next_values", "next_q", "ratios", "next_ratios")
_LIKE_FLAGS = ("terminated", "done", "truncated", "mask", "skip", "gamma", "lam", "ratios", "next_ratios")


def check_time_axis(time_axis: int | None, shape: Shape) -> int:
    """Requires a time axis of rewards of this shape, and counts it from the front."""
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


def check_arguments(arguments: dict[str, Any], axis: int | None) -> dict[str, Any]:
    """The arguments as arrays of one float dtype, bool or int32, under their names in `Trajectory`."""
    data = {name: as_array(name, arguments[name]) for name in _DATA if name in arguments}
    dtype = float_dtype(*(jax.dtypes.canonicalize_dtype(x.dtype) for x in data.values()))
    shape = data["rewards"].shape
    end = "done" if "done" in arguments else "terminated"
    chance = _chance_of_ending(end, arguments[end], dtype) if "gamma" in arguments else None
    flags = _flag_shape(arguments, shape, axis)

    fields = {}
    for name, value in (arguments | data).items():
        match name:
            case "truncated" | "mask" | "skip" | "horizon" if value is None:
                pass
            case "terminated" | "done" if value is None:
                fields["terminated"] = _never(data["rewards"], flags)
            case "terminated" | "done":
                fields["terminated"] = _validate_flags(name, value, flags)
            case "truncated" | "mask" | "skip":
                fields[name] = _validate_flags(name, value, flags)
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
                fields[name] = validate_array(name, value, shape, dtype, _remedy_for_values(value.shape, shape, axis))
    if chance is not None:
        fields |= {"terminated": fields["terminated"] & (chance == 0), "gamma": fields["gamma"] * (1 - chance)}
    return fields


def _chance_of_ending(name: str, flags: Any, dtype: DType) -> jax.Array | None:
    """Finds the values strictly between 0 and 1 in a float flag, which are a model's chances that an episode ends.

    A concrete chance is refused. A traced one cannot be, and reading it as true would end every episode at once. So the
    result holds the chances of a traced float flag, for the caller to move into the discount, and is otherwise None.
    """
    if flags is None or not jnp.issubdtype((flags := as_array(name, flags)).dtype, jnp.floating):
        return None
    if not is_concrete(flags):
        return jnp.where((flags > 0) & (flags < 1), flags, 0).astype(dtype)
    _refuse_chance(
        name,
        flags,
        f"A chance of ending belongs in the discount: pass {name}=None and gamma=gamma * (1 - chance). "
        "If it is the chance of going on, pass gamma=gamma * chance.",
    )
    return None


def _validate_flags(name: str, value: Any, shape: Shape) -> Any:
    """`validate_flags`, whose advice to pass `x > 0` would turn every chance into a certainty."""
    _refuse_chance(
        name,
        as_array(name, value),
        "It cannot be a chance or a weight. Draw flags with jax.random.bernoulli(key, chance), or multiply the "
        "result by your weights. Where a function has a gamma, a chance of ending belongs in that.",
    )
    return validate_flags(name, value, shape)


def _refuse_chance(name: str, flags: Any, remedy: str) -> None:
    if jnp.issubdtype(flags.dtype, jnp.floating) and is_concrete(flags):
        flags = np.asarray(flags)
        if (chances := flags[(flags > 0) & (flags < 1)]).size:
            raise ValueError(f"{name}: expected only 0 or 1, got {chances[0]!s}. {remedy}")


def _flag_shape(arguments: dict[str, Any], rewards: Shape, axis: int | None) -> Shape:
    """The shape of `terminated` or `done`. If that is None, the first other argument that is shaped like it decides."""
    for name in _LIKE_FLAGS:
        if arguments.get(name) is None:
            continue
        shape: Shape = as_array(name, arguments[name]).shape
        if name in ("gamma", "lam") and not shape:
            continue
        if shape != rewards[: len(shape)] or (axis is not None and len(shape) <= axis):
            raise ValueError(
                f"{name}: expected the shape of rewards, {rewards}, got shape {shape}. It may lack trailing axes of "
                "rewards, but not the time axis. Nothing is broadcast: reshape it, or pass None for a flag that is "
                "never set."
            )
        return shape
    return rewards


def _never(rewards: Any, shape: Shape) -> Any:
    """Flags that are all false. On a mesh's `Explicit` axes, JAX requires them to be sharded as the rewards are."""
    if not is_split(rewards):
        return np.zeros(shape, bool)
    return jnp.zeros_like(rewards, bool).any(tuple(range(len(shape), rewards.ndim)))


def _remedy_for_values(values: Shape, rewards: Shape, axis: int | None) -> str:
    """Advice for values that do not have the shape of the rewards, by the most likely cause."""
    if len(values) == len(rewards):
        differing = [index for index, size in enumerate(values) if size != rewards[index]]
        if sorted(values) == sorted(rewards):
            return "Its axes seem to be in another order than those of the rewards. Transpose one of the two."
        if differing != [axis or 0]:
            return (
                "Each reward needs a value of its own. If the values are an ensemble's, reduce that axis first, as in "
                "x.min(-1, keepdims=True), or map this function over it with jax.vmap."
            )
        return (
            "Each reward needs its own entry: values are those of each step's obs, and next_values those of its true "
            "next_obs. Shifting one array by a row gives the wrong one after an auto-reset."
        )
    if values == (*rewards, 1):
        return "Drop the critic's last axis of size 1, with x[..., 0]."
    if rewards == (*values, 1):
        return "Drop the last axis of size 1 from the rewards, with rewards[..., 0]."
    if len(values) < len(rewards):
        return "Each reward needs a value of its own, also where a step has several rewards."
    return (
        "It has more axes than rewards, as the values of an ensemble or of all actions do. Reduce that axis first, as "
        "in x.min(-1). For a target for each member, map this function over that axis with jax.vmap."
    )
