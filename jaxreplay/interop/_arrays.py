"""Values that follow a Gymnasium space, and our own copies of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxreplay.base.types import PyTree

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

    A leaf keeps its dtype if that holds the new rows exactly, and is widened otherwise.
    """

    def merge(path: str, _: Any, batch: Any, *values: Any) -> Any:
        batch = batch.copy()
        for row, value in zip(rows, values, strict=True):
            value = copy_array(path, value)
            if value.shape != batch[row].shape:
                raise ValueError(
                    f"{path}: expected shape {batch[row].shape}, got shape {value.shape}. "
                    "A wrapper that changes observations must change this one too."
                )
            batch = batch.astype(_dtype_for(value, batch.dtype), copy=False)
            batch[row] = value
        return _read_only(batch)

    return map_space(merge, name, space, obs, *rows.values())


def same_obs(space: Any, first: Any, second: Any) -> bool:
    """Whether two observations are equal, but for the rounding of `second` to the dtype of the space.

    A vector environment rounds its observations so, and not the reports in `info`. The result is false if `second` does
    not have the parts of the space.
    """

    def compare(_: str, leaf_space: Any, ours: Any, theirs: Any) -> None:
        dtype = np.promote_types(ours.dtype, leaf_space.dtype)
        same.append(np.array_equal(ours, np.asarray(theirs, dtype if dtype.kind == "f" else None), equal_nan=True))

    same: list[bool] = []
    try:
        map_space(compare, "obs", space, first, second)
    except (TypeError, ValueError):
        return False
    return all(same)


def _dtype_for(value: Any, preferred: Any) -> Any:
    """`preferred` if it holds `value` exactly, or else a dtype that holds both."""
    with np.errstate(invalid="ignore", over="ignore"):
        fits = value.dtype == preferred or np.array_equal(value.astype(preferred), value, equal_nan=True)
    return preferred if fits else np.promote_types(preferred, value.dtype)


def _has_masked_entry(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_masked_entry, value))
    return isinstance(value, np.ma.MaskedArray) and bool(np.any(value.mask))


def _read_only(array: Any) -> Any:
    """Locks an observation. The caller gets the array that the next transition holds, so an edit would be stored."""
    array.flags.writeable = False
    return array
