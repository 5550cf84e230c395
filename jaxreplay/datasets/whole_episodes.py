"""Steps from whole episodes, with or without their final observations."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.settings import check_choice
from jaxreplay.base.step import Transition
from jaxreplay.datasets.step_checks import as_flags, as_numpy, as_rows, stack_lists, warn_of_reward_column

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def from_episodes(episodes: Iterable[Any], *, last_row: Literal["drop", "keep"] | None = None) -> Transition:
    """Makes steps from episodes in Minari's form, which hold their final observations.

    An episode whose last step has neither flag is truncated there, and one without steps is skipped. A flag before
    the last step is kept, so it ends an episode there and the following steps make another.

    Args:
        episodes: Mappings or objects with `observations`, a pytree of arrays `[T + 1, ...]`; `actions`, a pytree of
            arrays `[T, ...]`; `rewards` `[T, ...]`; and `terminations` and `truncations` `[T]`. A field `extras`, a
            pytree of arrays `[T, ...]`, is optional. Other fields, `infos` among them, are not read. A list counts as
            the rows of one array.
        last_row: `"drop"` or `"keep"` also admits an episode with only `T` observations, and treats its last step as
            `from_arrays` does. None refuses such an episode.

    Returns:
        A `Transition` of NumPy arrays `[N]`, where `N` is the sum of the episodes' `T`, less any dropped.

    Examples:
        >>> from jaxreplay.datasets import from_episodes
        >>> flags = {"terminations": [0, 0], "truncations": [0, 0]}
        >>> steps = from_episodes([{"observations": [1, 2, 3], "actions": [0, 1], "rewards": [5.0, 6.0], **flags}])
        >>> steps.obs.tolist(), steps.next_obs.tolist(), steps.truncated.tolist()
        ([1, 2], [2, 3], [False, True])
    """
    if last_row is not None:
        check_choice("last_row", last_row, ("drop", "keep"))
    steps = join_episodes(episodes, last_row)
    warn_of_reward_column(steps)
    return steps


def join_episodes(episodes: Iterable[Any], last_row: str | None = None) -> Transition:
    """The work of `from_episodes`, for a loader that warns its own caller."""
    parts: list[Transition] = []
    for number, episode in enumerate(episodes):
        if (part := _read(f"episodes[{number}]", episode, last_row)) is None:
            continue
        if not parts:
            expected = _layout(part)
        elif (layout := _layout(part)) != expected:
            raise ValueError(
                f"episodes[{number}]: expected the structure and shapes of the episodes before it, {expected}, "
                f"got {layout}. Give each episode the same parts, or load them apart."
            )
        parts.append(part)
    if not parts:
        raise ValueError("episodes: expected at least one episode with a step, got none, so no shape is known.")
    steps: Transition = jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
    ends = np.cumsum([len(part.reward) for part in parts]) - 1
    del parts  # Freed before the successors are made, so that memory never holds the observations three times.

    def successors(obs: NDArray[Any], finals: NDArray[Any]) -> NDArray[Any]:
        next_obs = np.empty_like(obs)
        next_obs[:-1] = obs[1:]
        next_obs[ends] = finals
        return next_obs

    steps.truncated[ends] |= ~steps.terminated[ends]
    return steps.replace(next_obs=jax.tree.map(successors, steps.obs, steps.next_obs))


def _read(name: str, episode: Any, last_row: str | None) -> Transition | None:
    """An episode's steps, with its final observation alone as `next_obs`. None if it has no step."""
    if not isinstance(episode, Mapping):
        episode = {field: getattr(episode, field) for field in (*_FIELDS, "extras") if hasattr(episode, field)}
    if missing := [field for field in _FIELDS if field not in episode]:
        raise ValueError(
            f"{name}: expected the fields {', '.join(_FIELDS)}, got none named {', '.join(missing)}. "
            "Pass a list of episodes, each with these names, or give flat arrays to from_arrays."
        )
    terminated = as_flags(f"{name}.terminations", episode["terminations"])
    size = len(terminated)

    def rows(field: str, value: Any, size: int = size, why: str = "one for each flag in terminations") -> Any:
        return as_rows(f"{name}.{field}", stack_lists(f"{name}.{field}", value), size, why)

    action, extras = rows("actions", episode["actions"]), rows("extras", episode.get("extras"))
    reward = rows("rewards", as_numpy(f"{name}.rewards", episode["rewards"]))
    if not size:
        return None
    truncated = np.zeros(size, bool) if episode["truncations"] is None else episode["truncations"]
    truncated = rows("truncations", as_flags(f"{name}.truncations", truncated))
    obs = stack_lists(f"{name}.observations", episode["observations"])
    if not (leaves := jax.tree.leaves(obs)):
        raise ValueError(f"{name}.observations: expected a pytree with at least one array, got {obs!r}.")
    has_final = last_row is None or np.shape(leaves[0])[:1] != (size,)
    why = f"for {size} steps and the final observation (with last_row, that may be missing from every leaf)"
    obs = rows("observations", obs, size + has_final, why)

    steps = Transition(obs, action, reward, None, terminated=terminated, truncated=truncated, extras=extras)
    if last_row == "drop" and not (has_final or terminated[-1]):
        size -= 1
    # The last row of `obs` follows the last step that is kept. If no final observation came, it is that step's own.
    steps, final = jax.tree.map(lambda leaf: leaf[:size], steps), jax.tree.map(lambda leaf: leaf[-1:], obs)
    return steps.replace(next_obs=final) if size else None


def _layout(part: Transition) -> dict[str, Any]:
    """The structure of each field, with the shape of one row in place of each leaf."""
    fields = {"observations": part.obs, "actions": part.action, "rewards": part.reward, "extras": part.extras}
    return {name: jax.tree.map(lambda leaf: list(leaf.shape[1:]), value) for name, value in fields.items()}
