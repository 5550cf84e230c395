"""Where a step's `next_obs` is not the next row's `obs`."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.step import Transition
from jaxreplay.datasets.step_checks import Flags, named_leaves

Comparison = Callable[[NDArray[Any], NDArray[Any]], Flags]
"""Which rows of two arrays of one shape differ."""

_CHUNK = 2**18  # elements compared at once, which bounds the scratch memory
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # also for float64, whose values may have been through float32


def find_gaps(steps: Transition, differ: Comparison) -> dict[str, Flags]:
    """For each leaf of the observations that has any, the unflagged steps at which it has a gap."""
    goes_on = ~(steps.terminated | steps.truncated)
    found = {}
    for (path, obs), (_, next_obs) in zip(named_leaves("", steps.obs), named_leaves("", steps.next_obs), strict=True):
        gaps = np.zeros_like(goes_on)
        gaps[:-1] = goes_on[:-1] & in_chunks(differ, next_obs[:-1], obs[1:])
        if gaps.any():
            found[path] = gaps
    return found


def first_gap(found: dict[str, Flags]) -> tuple[str, int]:
    """The leaf's path and the row of the earliest gap."""
    return min(((path, int(gaps.argmax())) for path, gaps in found.items()), key=lambda gap: gap[1])


def in_chunks(differ: Comparison, first: NDArray[Any], second: NDArray[Any]) -> Flags:
    """`differ(first, second)`, a few rows at a time."""
    step = max(_CHUNK // max(math.prod(first.shape[1:]), 1), 1)
    rows = np.zeros(len(first), bool)
    for start in range(0, len(first), step):
        chunk = slice(start, start + step)
        rows[chunk] = differ(first[chunk], second[chunk])
    return rows


def at_all(first: NDArray[Any], second: NDArray[Any]) -> Flags:
    """The rows that differ in any value. NaN equals NaN."""
    return _any_in_row(_unequal(first, second))


def beyond_rounding(first: NDArray[Any], second: NDArray[Any]) -> Flags:
    """The rows that differ by more than rounding explains. Integers are never rounded."""
    rows = at_all(first, second)
    finfo: Any = jnp.finfo
    floats = [finfo(array.dtype) for array in (first, second) if jnp.issubdtype(array.dtype, jnp.floating)]
    if len(floats) < 2 or not rows.any():
        return rows
    relative, absolute = _ROUNDING, 0.0
    if first.dtype != second.dtype:
        coarser = max(floats, key=lambda info: float(info.eps))
        relative, absolute = max(relative, float(coarser.eps)), float(coarser.smallest_subnormal)
    first, second = (array[rows].astype(np.float64).reshape(rows.sum(), -1) for array in (first, second))
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.nan_to_num(np.maximum(abs(first), abs(second)), posinf=0)
        # A value near 0 may carry the rounding error of larger values in its row, as after a subtraction. Their size
        # counts as at most 1, so that one huge value cannot hide a real gap in the others.
        floor = _ROUNDING * np.minimum(size.max(axis=1, keepdims=True), 1) + absolute
        close = abs(first - second) <= np.maximum(relative * size, floor)
    rows[rows] = _any_in_row(_unequal(first, second) & ~close)
    return rows


def _unequal(first: NDArray[Any], second: NDArray[Any]) -> Flags:
    unequal: Flags = first != second
    if first.dtype.kind not in "biu" and unequal.any():
        unequal &= ~(np.isnan(first) & np.isnan(second))
    return unequal


def _any_in_row(flags: Flags) -> Flags:
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))
