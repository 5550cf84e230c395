"""What all transforms share: a typed `jit`, the choice of float dtype and checks of states."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from jaxreplay.settings import Settings

Function = TypeVar("Function", bound=Callable[..., Any])
SomeSettings = TypeVar("SomeSettings", bound=Settings)


def compiled(function: Function) -> Function:
    """`jax.jit` that keeps the signature for type checkers. An `axis_name` argument is static."""
    code = function.__code__
    pools = "axis_name" in code.co_varnames[: code.co_argcount]
    return cast(Function, jax.jit(function, static_argnames=("axis_name",) if pools else ()))


def float_dtype(*dtypes: Any) -> Any:
    """The dtype to do arithmetic on these in: float64 if one of them is, and float32 otherwise."""
    return jnp.dtype(jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32)


def default_float() -> Any:
    """float64 when JAX has 64-bit types on, and float32 otherwise."""
    return jax.dtypes.canonicalize_dtype(float)


def in_dtype(settings: SomeSettings, dtype: Any) -> SomeSettings:
    """The settings with every leaf cast, so that none of them can promote a state."""
    return cast(SomeSettings, jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), settings))


def check_state(state: Any, expected: type) -> None:
    """Catches another transform's state, and data in the state's place."""
    if not isinstance(state, expected):
        raise TypeError(
            f"state: expected the {expected.__name__} that init returned, got {type(state).__name__}. "
            "The state is the first argument."
        )


def check_made_with(name: str, made: Any, setting: Any) -> None:
    """Requires a setting that fixes a shape to be the one that the state shows."""
    if made != setting:
        raise ValueError(
            f"{name}: the state was made with {made}, got {setting}. "
            "Pass what this object's init made, and use jax.vmap for several states."
        )


def allow_large_count(settings: Settings, name: str) -> None:
    """Stores an integer setting as a float if it is beyond int32, which `jit` would refuse or wrap."""
    value = getattr(settings, name)
    if isinstance(value, numbers.Integral) and int(value) >= 2**31:
        object.__setattr__(settings, name, float(value))
