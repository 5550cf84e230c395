"""The checks of steps, and of the columns that they are made from."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.step import Transition
from jaxreplay.base.types import PyTree
from jaxreplay.base.validation import as_array

Flags = NDArray[np.bool_]


def check_steps(steps: Transition) -> Transition:
    """Requires steps `[N]` whose last one is flagged. Returns them in NumPy, uncopied, with both flags as bool."""
    if not isinstance(steps, Transition):
        raise TypeError(
            f"steps: expected a Transition of arrays [N], got {type(steps).__name__}. "
            "Make one with jaxreplay.datasets.from_arrays or from_episodes."
        )
    steps = check_columns(steps, "steps.")
    check_successors(steps.obs, steps.next_obs, "steps.")
    if (size := len(steps.terminated)) and not (steps.terminated[-1] or steps.truncated[-1]):
        raise ValueError(
            f"steps.truncated: expected a flag on the last step, got neither at row {size - 1}. Set truncated there "
            "if the episode was cut short, as jaxreplay.datasets.from_arrays does."
        )
    return steps


def check_columns(steps: Transition, prefix: str = "") -> Transition:
    """Requires arrays with one leading axis, and returns them as `check_steps` does. `next_obs` may be None."""
    terminated = as_flags(f"{prefix}terminated", steps.terminated)
    size = len(terminated)
    truncated = np.zeros(size, bool) if steps.truncated is None else as_flags(f"{prefix}truncated", steps.truncated)
    if isinstance(steps.reward, dict):
        raise TypeError(f"{prefix}reward: expected one array, got a dict. Stack several on a last axis.")
    given = vars(steps) | {"reward": as_numpy(f"{prefix}reward", steps.reward), "truncated": truncated}
    names = ("obs", "action", "reward", "next_obs", "truncated", "extras")
    why = f"one for each flag in {prefix}terminated"
    return Transition(terminated=terminated, **{name: as_rows(prefix + name, given[name], size, why) for name in names})


def check_successors(obs: PyTree, next_obs: PyTree, prefix: str = "") -> None:
    """Requires `next_obs` to have the structure and shapes of `obs`."""
    expected, got = jax.tree.structure(obs), jax.tree.structure(next_obs)
    if expected != got:  # type: ignore[operator]
        raise ValueError(
            f"{prefix}next_obs: expected the structure of {prefix}obs, {expected}, got {got}. "
            "Give each part of an observation its successor."
        )
    for (name, leaf), like in zip(named_leaves(f"{prefix}next_obs", next_obs), jax.tree.leaves(obs), strict=True):
        if leaf.shape != like.shape:
            raise ValueError(f"{name}: expected shape {like.shape}, as in obs, got shape {leaf.shape}. Reshape it.")


def as_rows(name: str, tree: PyTree, size: int, why: str) -> PyTree:
    """A pytree with NumPy leaves of `size` rows each. The error says `why` so many are expected."""

    def column(path: tuple[object, ...], leaf: Any) -> NDArray[Any]:
        array = as_numpy(where := name + jax.tree_util.keystr(path), leaf)
        if not array.ndim:
            raise ValueError(
                f"{where}: expected an array of {size} rows, {why}, got a scalar. "
                "Nothing is broadcast: stack the rows in one array."
            )
        if len(array) != size:
            raise ValueError(
                f"{where}: expected {size} rows, {why}, got shape {array.shape}. Put time on the leading axis. "
                "from_episodes takes episodes with their final observations, and from_arrays one row a step."
            )
        return array

    return jax.tree_util.tree_map_with_path(column, tree)


def as_flags(name: str, value: Any) -> Flags:
    """One flag for each row, as bool. It may come as int or float, but only 0 or 1."""
    array = as_numpy(name, value)
    if array.ndim != 1:
        raise ValueError(
            f"{name}: expected flags of shape [N], got shape {array.shape}. Drop any axis of size 1, "
            "and put the steps of one environment after those of another."
        )
    if array.dtype == bool:
        return array
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name}: expected bool, int or float flags, got dtype {array.dtype}.")
    flags: Flags = array != 0
    if (others := flags & (array != 1)).any():
        row = int(others.argmax())
        raise ValueError(
            f"{name}: expected only 0 or 1, got {array[row]} at row {row}. Pass a comparison, as in x > 0."
        )
    return flags


def as_numpy(name: str, value: Any) -> NDArray[Any]:
    """One numeric array in this machine's byte order, the only one that JAX takes. It is copied only if it must be."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        row = np.argwhere(np.atleast_1d(value.mask))[0, 0]
        raise TypeError(
            f"{name}: expected a plain array, got a masked array with a hidden value at row {row}. "
            "Choose such values with .filled(value)."
        )
    array = np.asarray(as_array(name, value))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def warn_of_reward_column(steps: Transition) -> None:
    """Warns the caller of a public reader if the rewards are `[N, 1]`, which broadcasts against values `[N]`."""
    if steps.reward.shape[1:] == (1,):
        warnings.warn(
            f"reward: it has the shape {steps.reward.shape}, so a batch's rewards will be [B, 1], and reward + "
            "discount * values will broadcast to [B, B]. Drop that axis from the rewards, as in reward[:, 0].",
            stacklevel=3,
        )


def named_leaves(name: str, tree: PyTree) -> list[tuple[str, Any]]:
    """Each leaf with its path, as an error names it."""
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]]


def stack_lists(name: str, tree: PyTree) -> PyTree:
    """A pytree with an array for each list, which is taken to hold one leaf's rows."""

    def stack(path: tuple[object, ...], part: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        if not isinstance(part, list):
            return part
        if part and isinstance(part[0], str | bytes):
            raise TypeError(
                f"{where}: expected numbers, got text such as {part[0]!r}. Encode it as numbers or leave it out. "
                "For a Minari dataset, do so in each episode, and pass these to from_episodes."
            )
        try:
            return as_numpy(where, part)
        except ValueError as error:
            raise ValueError(
                f"{where}: expected a list of rows of one shape. Pad them, or hold the parts of a row in a dict or "
                "tuple of arrays."
            ) from error

    return jax.tree_util.tree_map_with_path(stack, tree, is_leaf=lambda part: isinstance(part, list))
