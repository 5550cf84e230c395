"""The checks of a call to an environment, and of what the environment returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import check_state
from jaxreplay.base.settings import env_shape, is_concrete
from jaxreplay.base.types import DType, PyTree
from jaxreplay.base.validation import check_key, spec_of, validate
from jaxreplay.base.warn import warn


def check_step(state: object, expected: type, key: jax.Array, action: PyTree, num_envs: int | None) -> None:
    """Checks the arguments of `step(state, key, action)`, whose order differs from library to library."""
    if not isinstance(state, expected):
        raise TypeError(
            f"state: expected the {expected.__name__} that reset returned, got {type(state).__name__}. "
            "Call step(state, key, action)."
        )
    check_state(state, expected)
    check_key(key)
    check_per_env("action", action, num_envs)


def check_per_env(name: str, tree: PyTree, num_envs: int | None) -> None:
    """Requires every leaf to have a row for each environment."""
    leading = env_shape(num_envs)
    for path, leaf in jax.tree_util.tree_leaves_with_path(spec_of(name, tree)):
        if leaf.shape[: len(leading)] != leading:
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)}: expected a leading axis of num_envs={num_envs}, "
                f"got shape {leaf.shape}. Pass one for each environment."
            )


def check_returned(name: str, result: Any, lengths: tuple[int, ...], expected: str) -> None:
    """Requires the tuple that the function `name` should return."""
    if not (isinstance(result, tuple | list) and len(result) in lengths):
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"{name}: expected it to return {expected}, got {got}. Wrap it in a function that does.")


def strongly_typed(name: str, tree: PyTree) -> PyTree:
    """A copy of a pytree that a loop can carry and a call can donate.

    Environments start some fields as Python numbers, which are weakly typed, and put one array in several fields.
    """
    return jax.tree.map(lambda leaf, spec: jnp.array(leaf, spec.dtype), tree, spec_of(name, tree))


def as_at_reset(name: str, tree: PyTree, like: PyTree) -> PyTree:
    """Casts what a step returned to the dtypes that the reset gave, and refuses another structure or shape."""
    try:
        return strongly_typed(name, validate(name, tree, like))
    except (TypeError, ValueError) as error:
        fault = str(error).partition(". ")[0]  # the validator's remedy is for buffers
        raise type(error)(
            f"{fault}. A step must return the structure, shapes and dtypes that the reset does, so make the reset "
            "return what the step needs: 0.0 rather than 0 for a float, and every key of a dict."
        ) from None


def warn_if_narrowed(obs: PyTree, stored: PyTree) -> None:
    """Warns if `as_at_reset` has cast a step's `obs` to the narrower dtypes of `stored`, which can round or wrap it."""
    for (path, leaf), kept in zip(jax.tree_util.tree_leaves_with_path(obs), jax.tree.leaves(stored), strict=True):
        given: Any = jax.dtypes.canonicalize_dtype(getattr(leaf, "dtype", type(leaf)), True)
        narrowed = narrows(given, kept.dtype)
        if narrowed and getattr(leaf, "weak_type", not hasattr(leaf, "dtype")):
            # A weakly typed value has no width of its own. A known one only has to be in range, and a traced one, such
            # as jnp.where(c, 300, 0), is taken to need 32 bits.
            narrowed = _overflows(leaf, kept.dtype) if is_concrete(leaf) else kept.dtype.itemsize < 4
        if narrowed:
            warn(
                f"obs{jax.tree_util.keystr(path)}: a step returns {given}, but the reset returns {kept.dtype}, to "
                f"which every observation is cast. Make the reset return {given}, or cast it in the step if "
                f"{kept.dtype} is meant."
            )


def narrows(given: DType, kept: DType) -> bool:
    """Whether a cast from `given` to `kept` drops bits, or can wrap an integer around."""
    if given == kept:
        return False
    if jnp.issubdtype(given, jnp.integer) and jnp.issubdtype(kept, jnp.integer):
        return not np.can_cast(given, kept)
    # float16 and bfloat16 have the same size, but neither holds all the values of the other.
    return given.itemsize > kept.itemsize or given.itemsize == kept.itemsize == 2


def _overflows(value: Any, dtype: DType) -> bool:
    """Whether a finite number becomes infinite in `dtype`. `validate` has refused an integer that would wrap."""
    value = np.asarray(value)
    with np.errstate(over="ignore"):
        return bool(np.any(np.isfinite(value) & ~np.isfinite(value.astype(dtype))))
