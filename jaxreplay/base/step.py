"""One step of an environment, and the checks of steps that a user gives."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import TypeVar

from jaxreplay.base.node import Node
from jaxreplay.base.types import PyTree, Shape
from jaxreplay.base.validation import CHECK_EXAMPLE, as_array, spec_of, validate, validate_flags

_ONE_OR_MANY = "add takes one step of each environment, and extend many along a leading time axis."


class Transition(Node):
    """A step as the environment produced it, or many with leading axes.

    Write `Transition(obs, action, reward, next_obs, terminated=..., truncated=...)`: both flags are
    required, by name. `step.replace(extras=...)` gives a changed copy.

    Every leaf starts with the same axes: none for one step, `[num_envs]` for one of each environment, and
    `[T, num_envs]` for many. The flags have only those axes, and the other fields may have more of their own.

    Attributes:
        obs: What the agent saw: any pytree.
        action: What it did: any pytree.
        reward: One array, which may have trailing axes for agents or objectives.
        next_obs: The true successor of `obs`, also at an episode's end: never an auto-reset observation.
        terminated: The episode and its value end here. It wins if both flags are set.
        truncated: The episode ends here but its value goes on, as at a time limit. None means never.
        extras: Any pytree that describes the step itself, such as a log-probability or recurrent state.
            What a target needs of the successor, such as an action mask, belongs in the observations.

    Examples:
        >>> import jaxreplay as jxr
        >>> jxr.Transition(obs=0.0, action=1, reward=0.5, next_obs=1.0, terminated=False, truncated=None).reward
        0.5
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    next_obs: PyTree
    _: dataclasses.KW_ONLY
    terminated: PyTree
    truncated: PyTree
    extras: PyTree = None


Step = TypeVar("Step", covariant=True, default=Transition)
"""One step of a buffer that keeps them in order. Only a `TrajectoryBuffer` has another than a `Transition`."""


def step_spec(example: Transition) -> Transition:
    """The shapes and dtypes in which to store steps like `example`."""
    _check_transition("example", example)
    spec: Transition = spec_of("example", example)
    for name in ("terminated", "truncated"):
        flag = getattr(spec, name)
        if (flag is not None or name == "terminated") and getattr(flag, "shape", None) != ():
            raise ValueError(
                f"example.{name}: expected one flag of shape (), got {flag}. init takes one step "
                "of one environment, without batch axes, and agents share their episode's flags."
            )
    if spec.reward is None:
        raise TypeError("example.reward: expected one array, got None. If there is no reward, pass 0.0 at each step.")
    if not isinstance(spec.reward, jax.ShapeDtypeStruct):
        raise TypeError(f"example.reward: expected one array, got {spec.reward}. Stack several on a last axis.")
    jax.eval_shape(lambda next_obs: validate("example.next_obs", next_obs, spec.obs), spec.next_obs)
    floating = jnp.issubdtype(spec.reward.dtype, jnp.floating)
    return spec if floating else spec.replace(reward=jax.ShapeDtypeStruct(spec.reward.shape, jnp.float32))


def validate_steps(
    data: Transition, spec: Transition, envs: Shape, many: bool, *, name: str = "data", remedy: str | None = None
) -> tuple[Transition, Shape]:
    """One step of each environment, or `many` along a time axis, in the dtypes of `spec`; and their leading axes."""
    _check_transition(name, data)
    leading = as_array(f"{name}.terminated", data.terminated).shape
    check_step_axes(f"{name}.terminated", leading, envs, many, remedy or _ONE_OR_MANY)
    never, given = np.zeros(leading, bool), vars(data) | {"reward": as_array(f"{name}.reward", data.reward)}
    fields = {
        field: validate(f"{name}.{field}", given[field], getattr(spec, field), leading, remedy or CHECK_EXAMPLE)
        for field in ("obs", "action", "next_obs", "extras", "reward")
    }
    return Transition(
        terminated=validate_flags(f"{name}.terminated", data.terminated, leading),
        truncated=validate_flags(f"{name}.truncated", never if data.truncated is None else data.truncated, leading),
        **fields,
    ), leading


def check_step_axes(name: str, leading: Shape, envs: Shape, many: bool, remedy: str = _ONE_OR_MANY) -> None:
    """Requires the leading axes of one step of each environment, or with `many` a time axis before those."""
    if leading[many:] != envs or len(leading) < many:
        expected = ", ".join(["T"] * many + [str(n) for n in envs])
        num_envs = envs[0] if envs else None
        raise ValueError(f"{name}: expected shape [{expected}] for num_envs={num_envs}, got shape {leading}. {remedy}")


def check_first_steps(data: PyTree, envs: Shape, many: bool) -> None:
    """Checks steps from which an example is to be taken, or `init` would blame an example that the user never gave."""
    if isinstance(getattr(data, "transition", None), Transition) and not isinstance(data, Transition):
        raise TypeError(
            f"data: expected a Transition, got {type(data).__name__}. Call add(step.transition, mask=step.mask)."
        )
    if not isinstance(data, Transition):
        return
    shape = () if isinstance(data.terminated, bool) else getattr(data.terminated, "shape", None)
    if shape is not None:
        remedy = "Give the buffer the num_envs of a vector environment, also if that is 1, and none for a single one."
        check_step_axes("data.terminated", shape, envs, many, f"{remedy} {_ONE_OR_MANY}")


def _check_transition(name: str, value: object) -> None:
    if isinstance(value, Transition):
        return
    remedy = "Build one with jaxreplay.Transition(obs, action, reward, ...). For any other pytree, use an "
    remedy += "ItemBuffer or a TrajectoryBuffer."
    if isinstance(value, tuple | list) and any(isinstance(part, Transition) for part in value):
        remedy = "Pass only the Transition that is in it."
    raise TypeError(f"{name}: expected a Transition, got {type(value).__name__}. {remedy}")
