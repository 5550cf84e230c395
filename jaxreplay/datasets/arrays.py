"""Steps from flat arrays, with or without their successors."""

import warnings
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from jaxreplay.base.settings import check_choice
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.datasets.gaps import beyond_rounding, find_gaps, first_gap
from jaxreplay.datasets.step_checks import Flags, check_columns, check_successors, stack_lists


def from_arrays(
    obs: PyTree,
    action: PyTree,
    reward: ArrayLike,
    *,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    next_obs: PyTree = None,
    extras: PyTree = None,
    gaps: Literal["error", "truncate"] = "error",
) -> Transition:
    """Makes steps from arrays with a row for each step, episode after episode.

    Without `next_obs`, a step's successor is the next row. A terminated step, whose successor is never valued,
    gets its own `obs`. A truncated or last step has no known successor: it is dropped, and the step before it in
    its episode becomes the truncated one. With `next_obs` every row is kept, and an unflagged last one is truncated.

    A list counts as the rows of one array. Dtypes stay as they are, and the result may share the arrays given.

    Args:
        obs: The observations of `N` steps, as a pytree of arrays `[N, ...]`.
        action: The actions, as a pytree of arrays `[N, ...]`.
        reward: The rewards, as one array `[N]`, or `[N, ...]` if each step has several.
        terminated: Bools or 0 and 1, `[N]`, true where an episode and its value end. It wins if both flags are set.
        truncated: Bools or 0 and 1, `[N]`, true where an episode was cut short. None means that none was.
        next_obs: The true successors, in the structure and shapes of `obs`.
        extras: Anything else to keep with each step, as a pytree of arrays `[N, ...]`.
        gaps: What to do at an unflagged step whose `next_obs` is not the next row's `obs`, beyond rounding: raise a
            `ValueError` that names the row, or `"truncate"` the episode there.

    Returns:
        A `Transition` of NumPy arrays `[M]`, with `M <= N`, in which each episode's last step is flagged.

    Examples:
        >>> from jaxreplay.datasets import from_arrays
        >>> steps = from_arrays(
        ...     [1, 2, 3, 11, 12], [0] * 5, [1.0] * 5, terminated=[0, 0, 0, 0, 1], truncated=[0, 0, 1, 0, 0]
        ... )
        >>> steps.obs.tolist(), steps.next_obs.tolist(), steps.truncated.tolist()
        ([1, 2, 11, 12], [2, 3, 12, 12], [False, True, False, False])
    """
    check_choice("gaps", gaps, ("error", "truncate"))
    given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "extras": extras}
    stacked = {name: stack_lists(name, value) for name, value in given.items()}
    steps, found = _link(Transition(terminated=terminated, truncated=truncated, **stacked))
    if found and gaps == "error":
        path, row = first_gap(found)
        raise ValueError(
            f"next_obs{path}: row {row} has no flag, yet its next_obs is not the obs of row {row + 1} "
            f"({_count(found)} in all). Flag the end of each episode, or pass gaps='truncate' to end one at each gap."
        )
    return steps


def from_file(path: Path, columns: Transition) -> Transition:
    """`from_arrays` for a loader: it truncates at each gap, and warns the loader's caller."""
    steps, found = _link(columns)
    if found:
        warnings.warn(
            f"{path} has {_count(found)}, the first at row {first_gap(found)[1]}: a row without a flag whose "
            "next_observations is not the next row's observations. An episode now ends at each, truncated.",
            stacklevel=3,
        )
    return steps


def _link(columns: Transition) -> tuple[Transition, dict[str, Flags]]:
    """Steps that are truncated at each gap, and the gaps."""
    steps = check_columns(columns)
    if not jax.tree.leaves(steps.obs):
        raise ValueError(f"obs: expected a pytree with at least one array, got {steps.obs!r}.")
    truncated = steps.truncated.copy()
    truncated[-1:] |= ~steps.terminated[-1:]
    steps = steps.replace(truncated=truncated)
    if steps.next_obs is None:
        return _from_next_rows(steps), {}
    check_successors(steps.obs, steps.next_obs)
    found = find_gaps(steps, beyond_rounding)
    return steps.replace(truncated=np.logical_or.reduce([truncated, *found.values()])), found


def _from_next_rows(steps: Transition) -> Transition:
    unknown = steps.truncated & ~steps.terminated
    truncated = steps.truncated.copy()
    # A step before a dropped one is of the same episode unless it has a flag, and then it stays as it is.
    truncated[:-1] |= unknown[1:] & ~steps.terminated[:-1]
    kept = np.flatnonzero(~unknown)
    successors = kept + ~steps.terminated[kept]
    next_obs = jax.tree.map(lambda leaf: leaf[successors], steps.obs)
    steps = steps.replace(truncated=truncated)
    if unknown.any():
        steps = jax.tree.map(lambda leaf: leaf[kept], steps)
    return steps.replace(next_obs=next_obs)


def _count(found: dict[str, Flags]) -> str:
    count = np.logical_or.reduce(list(found.values())).sum()
    return "1 gap" if count == 1 else f"{count} gaps"
