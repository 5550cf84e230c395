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
from jaxreplay.datasets.step_checks import Flags, check_columns, check_successors, stack_lists, warn_of_reward_column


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
    last_row: Literal["drop", "keep"] = "drop",
) -> Transition:
    """Makes steps from arrays with a row for each step, episode after episode.

    Without `next_obs`, a step's successor is the next row. A terminated step, whose successor is never valued,
    gets its own `obs`. A truncated or last step has no known successor, and `last_row` says what becomes of it.
    With `next_obs` every row is kept, and an unflagged last one is truncated.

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
        last_row: What to do with a step whose successor is unknown. `"drop"` leaves it out, and the step before it in
            its episode becomes the truncated one. `"keep"` keeps its action and reward, as imitation needs. It is
            then truncated with its own `obs` as `next_obs`, so a target bootstraps from that stand-in.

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
    check_choice("last_row", last_row, ("drop", "keep"))
    given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, "extras": extras}
    stacked = {name: stack_lists(name, value) for name, value in given.items()}
    steps, found = _link(Transition(terminated=terminated, truncated=truncated, **stacked), last_row)
    if found and gaps == "error":
        path, row = first_gap(found)
        raise ValueError(
            f"next_obs{path}: row {row} has no flag, yet its next_obs is not the obs of row {row + 1} "
            f"({_count(found)} in all). Flag the end of each episode, or pass gaps='truncate' to end one at each gap."
        )
    warn_of_reward_column(steps)
    return steps


def from_file(path: Path, columns: Transition) -> Transition:
    """`from_arrays` for a loader: it truncates at each gap, and warns the loader's caller."""
    steps, found = _link(columns, "drop")
    if found:
        warnings.warn(
            f"{path} has {_count(found)}, the first at row {first_gap(found)[1]}: a row without a flag whose "
            "next_observations is not the next row's observations. An episode now ends at each, truncated.",
            stacklevel=3,
        )
    return steps


def _link(columns: Transition, last_row: str) -> tuple[Transition, dict[str, Flags]]:
    """Gives each step its successor and ends an episode at each gap. It returns the steps and the gaps."""
    steps = check_columns(columns)
    if not jax.tree.leaves(steps.obs):
        raise ValueError(f"obs: expected a pytree with at least one array, got {steps.obs!r}.")
    truncated = steps.truncated.copy()
    truncated[-1:] |= ~steps.terminated[-1:]
    steps = steps.replace(truncated=truncated)
    if steps.next_obs is None:
        return _from_next_rows(steps, last_row), {}
    check_successors(steps.obs, steps.next_obs)
    found = find_gaps(steps, beyond_rounding)
    return steps.replace(truncated=np.logical_or.reduce([truncated, *found.values()])), found


def _from_next_rows(steps: Transition, last_row: str) -> Transition:
    dropped = steps.truncated & ~steps.terminated & (last_row == "drop")
    truncated = steps.truncated.copy()
    # The step before a dropped one becomes its episode's last. If that step has a flag, it ends another episode.
    truncated[:-1] |= dropped[1:] & ~steps.terminated[:-1]
    kept = np.flatnonzero(~dropped)
    successors = kept + ~(steps.terminated | steps.truncated)[kept]
    next_obs = jax.tree.map(lambda leaf: leaf[successors], steps.obs)
    steps = steps.replace(truncated=truncated)
    if dropped.any():
        steps = jax.tree.map(lambda leaf: leaf[kept], steps)
    return steps.replace(next_obs=next_obs)


def _count(found: dict[str, Flags]) -> str:
    count = np.logical_or.reduce(list(found.values())).sum()
    return "1 gap" if count == 1 else f"{count} gaps"
