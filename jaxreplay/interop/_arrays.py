"""Values that follow a Gymnasium space, and our own copies of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxreplay.base.types import PyTree
from jaxreplay.base.warn import warn
from jaxreplay.envs.call_checks import narrows

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def map_space(function: Callable[..., Any], name: str, space: Any, *values: Any) -> PyTree:
    """`function(path, space, *values)` for each array of a space, in plain dicts and tuples.

    Following the space gives one pytree structure, whichever mappings and sequences the values come in.
    """
    if isinstance(space, _ARRAY_SPACES):
        return function(name, space, *values)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise TypeError(
            f"{name}: expected a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of them, "
            f"got {space}. Wrap the environment to leave it out or encode it as an array of fixed shape."
        )
    is_dict = isinstance(space, spaces.Dict)
    keys: list[Any] = list(space.spaces) if is_dict else list(range(len(space)))
    for value in values:
        if isinstance(value, Mapping) != is_dict or set(value if is_dict else range(len(value))) != set(keys):
            raise ValueError(f"{name}: expected the parts {keys} of a {type(space).__name__} space, got {value!r}.")
    parts = [map_space(function, f"{name}[{key!r}]", space[key], *(value[key] for value in values)) for key in keys]
    return dict(zip(keys, parts, strict=True)) if is_dict else tuple(parts)


def copy_array(name: str, value: Any, dtype: Any = None) -> Any:
    """Copies a value into a NumPy array. It refuses masked entries, whose hidden values `np.array` would expose."""
    if _has_masked_entry(value):
        raise TypeError(
            f"{name}: expected a value in every entry, got a masked array with masked entries. "
            "Choose their values with .filled(value)."
        )
    return np.array(value, dtype)


def copy_obs(space: Any, obs: Any, name: str = "obs") -> PyTree:
    """A read-only copy of one observation or a batch."""
    return map_space(lambda path, _, leaf: _read_only(copy_array(path, leaf)), name, space, obs)


def with_rows(space: Any, obs: PyTree, rows: dict[Any, Any], name: str) -> PyTree:
    """A copy of `obs` with `rows` in place of some environments' observations. A single one's row is `()`.

    A leaf keeps its dtype if that holds the new rows exactly. `_dtype_for` says what happens otherwise.
    """

    def merge(path: str, leaf_space: Any, batch: Any, *values: Any) -> Any:
        batch = batch.copy()
        for row, value in zip(rows, values, strict=True):
            value = copy_array(path, value)
            if value.shape != batch[row].shape:
                raise ValueError(
                    f"{path}: expected shape {batch[row].shape}, got shape {value.shape}. "
                    "A wrapper that changes observations must change this one too."
                )
            batch = batch.astype(_dtype_for(path, value, batch.dtype, leaf_space), copy=False)
            batch[row] = _cast(value, batch.dtype)
        return _read_only(batch)

    return map_space(merge, name, space, obs, *rows.values())


def warn_if_wider(name: str, space: Any, obs: Any) -> None:
    """Warns if a buffer that takes its dtypes from the space would narrow this array of an observation."""
    is_usual = isinstance(space, spaces.Discrete) or (obs.dtype == np.float64 and space.dtype == np.float32)
    if not is_usual and narrows(obs.dtype, space.dtype):
        warn(
            f"{name}: the environment returns {obs.dtype}, but its space declares {space.dtype}, to which a buffer "
            f"made from example() casts it. Declare {obs.dtype} in the space, or return {space.dtype} if that is meant."
        )


def same_obs(space: Any, first: Any, second: Any) -> bool:
    """Whether two observations are equal once `second` is cast to a dtype that holds both `first` and the space.

    The cast is needed because a vector environment casts its observations to the dtype of the space, but leaves those
    in `info` as they came. The result is false if `second` does not have the parts of the space.
    """

    def compare(_: str, leaf_space: Any, ours: Any, theirs: Any) -> None:
        theirs = _cast(theirs, np.promote_types(ours.dtype, leaf_space.dtype))
        same.append(np.array_equal(ours, theirs, equal_nan=True))

    same: list[bool] = []
    try:
        map_space(compare, "obs", space, first, second)
    except (TypeError, ValueError):
        return False
    return all(same)


def _dtype_for(name: str, value: Any, usual: Any, space: Any) -> Any:
    """The dtype in which to keep `value` beside observations of the dtype `usual`.

    It is wider if it must be, but only where the space or `usual` is a float: a buffer of integers would refuse it.
    """
    if value.dtype == usual or np.array_equal(_cast(value, usual), value, equal_nan=True):
        return usual
    if "f" in (usual.kind, space.dtype.kind) and (wider := np.promote_types(usual, value.dtype)).kind == "f":
        return wider
    warn(
        f"{name}: it came as {value.dtype}, and the cast to the {usual} of the other observations changes its values. "
        f"Make the environment return {usual}, or give its space and all its observations a dtype that holds them."
    )
    return usual


def _cast(value: Any, dtype: Any) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(value).astype(dtype, copy=False)


def _has_masked_entry(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_masked_entry, value))
    return isinstance(value, np.ma.MaskedArray) and bool(np.any(value.mask))


def _read_only(array: Any) -> Any:
    """Locks an observation. The caller gets the array that the next transition holds, so an edit would be stored."""
    array.flags.writeable = False
    return array
