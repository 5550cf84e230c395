"""What the readers of robots' files share: the choice of episodes and observations, and an episode's form."""

import operator
from collections.abc import Collection, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from jaxreplay.base.step import Transition
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.datasets.step_checks import as_flags, check_steps


class Source(Protocol):
    """The chosen episodes of a dataset. Making one reads no observation and leaves no file open."""

    path: Path
    numbers: list[int]  # each one's index in the dataset
    lengths: list[int]
    has_successors: bool  # whether a `next_obs` comes from the file, and so may differ from the next `obs`

    def read(self, numbers: Iterable[int]) -> Generator[Transition, None, None]:
        """These episodes, one at a time."""


def choose_episodes(path: Path, episodes: Iterable[int] | None, lengths: dict[int, int]) -> list[int]:
    """The indices that the caller asked for, less those of episodes without a step."""
    try:
        given = list(lengths if episodes is None else episodes)
        numbers = [operator.index(number) for number in given]
    except TypeError:
        raise TypeError(f"episodes: expected a list of indices, such as range(10), got {episodes!r}.") from None
    if any(isinstance(number, bool | np.bool_) for number in given):
        raise TypeError("episodes: expected a list of indices, got a mask. Pass np.flatnonzero(mask).")
    if unknown := [number for number in numbers if number not in lengths]:
        raise ValueError(f"episodes: {path} has no episode {unknown[0]} among its {len(lengths)}, which count from 0.")
    if not (numbers := [number for number in numbers if lengths[number]]):
        raise ValueError(f"{path}: expected at least one episode with a step, got none, so no shape is known.")
    return numbers


def choose_keys(path: Path, keys: Sequence[str] | None, usual: list[str], known: Collection[str]) -> list[str]:
    """The names that the caller asked for, or else the `usual` ones."""
    if isinstance(keys, str):
        raise TypeError(f"keys: expected a list of names, got one string. Pass [{keys!r}].")
    chosen = usual if keys is None else list(dict.fromkeys(keys))
    if (unknown := [key for key in chosen if key not in known]) or not chosen:
        got = f"{unknown[0]!r} is none of them" if unknown else "at least one must be named"
        raise ValueError(f"keys: the numbers and images in {path} are {sorted(known)}, and {got}.")
    return chosen


def stack_and_repeat_last(rows: Iterable[HostArray], length: int) -> HostArray:
    """`length` rows and the last once more, in one array, with no second copy of them on the way."""
    for index, row in enumerate(rows):
        if index == 0:
            stacked = np.empty((length + 1, *row.shape), row.dtype)
        if (row.shape, row.dtype) != (stacked.shape[1:], stacked.dtype):
            raise ValueError(f"frame {index} is {row.dtype}{row.shape}, after {stacked.dtype}{stacked.shape[1:]}")
        stacked[index] = row
    stacked[-1] = stacked[-2]
    return stacked


def split_off_successors(observations: PyTree) -> tuple[PyTree, PyTree]:
    """`obs` and `next_obs` as views of `T + 1` rows. They are read-only, since a write to one would change both."""
    for leaf in jax.tree.leaves(observations):
        leaf.flags.writeable = False
    return jax.tree.map(lambda leaf: leaf[:-1], observations), jax.tree.map(lambda leaf: leaf[1:], observations)


def one_episode(name: str, obs: PyTree, action: PyTree, reward: Any, next_obs: PyTree, done: Any) -> Transition:
    """Steps that end only at the last row, whatever `done` says before it. `reward` and `done` may be None."""
    length = len(jax.tree.leaves(obs)[0])
    is_last = np.arange(length) == length - 1
    reward, done = (np.zeros(length, np.float32) if x is None else x for x in (reward, done))
    reward, done = (x[:, 0] if x.shape[1:] == (1,) else x for x in (reward, done))
    terminated = is_last & as_flags(f"{name}: done", done)
    try:
        return check_steps(
            Transition(obs, action, reward, next_obs, terminated=terminated, truncated=is_last ^ terminated)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error
