"""The base of every buffer, sampler and transform, and the checks of their settings."""

import dataclasses
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxreplay.base.types import DType, PyTree

Scalar = float | jax.Array
"""A setting that fixes no shape, and so may be traced."""

Function = TypeVar("Function", bound=Callable[..., Any])

# JAX has moved both of these since the oldest version that we support.
_current_trace = getattr(jax.extend.core, "get_opaque_trace_state", None) or jax.core.get_opaque_trace_state
_untraced: object = None
enable_x64: Any = (jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")).enable_x64


class Settings:
    """Makes a frozen dataclass a pytree whose leaves are the fields named in `leaves`.

    The other fields are static. Passing the object to an inner `jit` then lets the leaves be
    tracers, and compiles once for all their values. Of the static fields, those named in `free`
    act only when reading, so a state does not depend on them.
    """

    _leaves: ClassVar[tuple[str, ...]] = ()
    _free: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, leaves: tuple[str, ...] = (), free: tuple[str, ...] = ()) -> None:
        super().__init_subclass__()
        cls._leaves, cls._free = (*cls._leaves, *leaves), (*cls._free, *free)
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def _drop_numpy_scalars(self) -> None:
        """Makes the static settings Python values, on which arithmetic cannot overflow."""
        vars(self).update((name, value.item()) for name, value in self._static() if isinstance(value, np.generic))

    def _allow_large_count(self, name: str) -> None:
        """Stores an integer setting as a float if it is beyond int32, which `jit` would refuse or wrap."""
        value = getattr(self, name)
        if isinstance(value, numbers.Integral) and int(value) >= 2**31:
            vars(self)[name] = float(value)

    def _in_dtype(self, dtype: DType) -> Self:
        """These settings with every leaf cast, so that none of them can promote a state."""
        return cast(Self, jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self))

    def _static(self) -> tuple[tuple[str, Any], ...]:
        names = (field.name for field in dataclasses.fields(self))  # type: ignore[arg-type]
        return tuple((name, getattr(self, name)) for name in names if name not in self._leaves)

    def _fixed(self) -> tuple[tuple[str, object], ...]:
        """The static settings that a state depends on."""
        return tuple((name, value) for name, value in self._static() if name not in self._free)

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in self._leaves]
        return leaves, self._static()

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, Any], ...], leaves: Iterable[Any]) -> Self:
        # JAX rebuilds pytrees around placeholders and batched leaves, which __post_init__ would refuse.
        self = object.__new__(cls)
        vars(self).update(static, **dict(zip(cls._leaves, leaves, strict=True)))
        return self


def compiled(function: Function) -> Function:
    """`jax.jit` with the keyword-only arguments static. It keeps the signature for type checkers."""
    return cast(Function, jax.jit(function, static_argnames=inspect.getfullargspec(function).kwonlyargs))


class Static(NamedTuple):
    """A pytree of hashable leaves, such as `ShapeDtypeStruct`s, as a static argument of `compiled`."""

    leaves: tuple[Hashable, ...]
    structure: Hashable

    @classmethod
    def of(cls, tree: PyTree) -> "Static":
        return cls(tuple(jax.tree.leaves(tree)), jax.tree.structure(tree))

    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)


def is_concrete(*values: PyTree) -> bool:
    """Whether every leaf has a value that Python can read now."""
    abstract = (jax.core.Tracer, jax.ShapeDtypeStruct)
    return not any(isinstance(leaf, abstract) for leaf in jax.tree.leaves(values))


def is_x64() -> bool:
    return bool(cast(Any, jax.config).jax_enable_x64)


def is_tracing() -> bool:
    """Whether an operation on concrete values would be staged, as under `jit`."""
    global _untraced
    if (trace := _current_trace()) == _untraced:
        return False
    if isinstance(checkpoint_name(False, "probe"), jax.core.Tracer):  # an operation that runs nothing
        return True
    _untraced = trace
    return False


def check_size(name: str, value: object, minimum: int = 1) -> None:
    """Requires a Python or NumPy integer of at least `minimum`: a setting that fixes a shape."""
    if type(value) is int and value >= minimum:  # a Python loop comes here at every step
        return
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name}: expected an int, got a traced value. It fixes a shape, so close over it, "
            "or name it in jax.jit's static_argnames."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}: expected an int, got {value!r}. It fixes a shape, so pass a Python int.")
    if int(value) < minimum:
        raise ValueError(f"{name}: expected at least {minimum}, got {value}.")


def check_axis(name: str, axis: int, shape: tuple[int, ...]) -> int:
    """Requires an axis of `rewards` of this shape, and counts it from the front."""
    check_size(name, axis, minimum=-len(shape))
    if axis >= len(shape):
        raise ValueError(f"{name}: expected less than {len(shape)} for rewards of shape {shape}, got {axis}.")
    return int(axis) % len(shape)


def env_shape(num_envs: Any) -> tuple[int, ...]:
    """Checks a `num_envs` setting, and gives the leading axes that it puts on one step."""
    if num_envs is None:
        return ()
    check_size("num_envs", num_envs)
    return (int(num_envs),)


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Requires an integer of at least `minimum`, which may be traced."""
    _check_scalar(name, value, "an integer", jnp.integer)
    if is_concrete(value) and not minimum <= int(value) < 2**31:
        raise ValueError(f"{name}: expected at least {minimum} and less than 2**31, got {value}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, ends: str = "[]") -> None:
    """Requires a real scalar, which may be traced, between `low` and `high`.

    `ends` says which bounds belong to the interval: "[]", "[)", "(]" or "()". NaN never passes.
    """
    _check_scalar(name, value, "a number", jnp.integer, jnp.floating)
    if not is_concrete(value):
        return
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        raise ValueError(f"{name}: expected a number in {ends[0]}{low}, {high}{ends[1]}, got {value}.")


def check_choice(name: str, value: object, choices: tuple[str | bool, ...]) -> None:
    """Requires one of a few strings or bools."""
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}.")


def _check_scalar(name: str, value: Any, expected: str, *kinds: Any) -> None:
    numeric = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    dtype = getattr(value, "dtype", type(value))
    if not (numeric and any(jnp.issubdtype(dtype, kind) for kind in kinds)):
        raise TypeError(f"{name}: expected {expected}, got {value!r}.")
    if np.shape(value):
        raise ValueError(f"{name}: expected a scalar, got shape {np.shape(value)}. Sweep several values with jax.vmap.")
