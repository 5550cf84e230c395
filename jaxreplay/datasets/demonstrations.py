"""Robots' demonstrations, whole or an episode at a time."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence

import jax
import numpy as np

from jaxreplay.base.paths import PathLike, absolute
from jaxreplay.base.settings import check_choice
from jaxreplay.base.step import Transition
from jaxreplay.base.types import HostArray
from jaxreplay.datasets.episode_sources import Source
from jaxreplay.datasets.filling import capacity_for
from jaxreplay.datasets.lerobot_files import LeRobotFolder
from jaxreplay.datasets.libraries import require
from jaxreplay.datasets.robomimic_files import RobomimicFile
from jaxreplay.datasets.step_checks import named_leaves


def load_lerobot(
    path: PathLike, *, keys: Sequence[str] | None = None, episodes: Iterable[int] | None = None
) -> Transition:
    """Reads a local LeRobot dataset, v2.x or v3. It needs the `lerobot` extra, and neither LeRobot nor PyTorch.

    Every row is kept, and the last of each episode has its own `obs` as `next_obs`. That row is terminated if its
    `next.done` is set, and otherwise truncated. A `next.done` before it ends nothing. Without `next.reward` the rewards
    are 0. The action is the feature `action` or `actions`, or else a dict of its parts, such as `action.gripper`.

    Args:
        path: The dataset's folder, which holds `meta/info.json`.
        keys: The features that make up `obs`, which may be any but text, such as `task_index`. None means those whose
            names start with `observation`. Other cameras are not decoded, and their videos need not be there.
        episodes: The indices of the episodes to read, in the order wanted. None means all.

    Returns:
        A `Transition` of NumPy arrays `[N]`, whose `obs` is a dict under the names in `keys`. Images are uint8
            `[N, H, W, C]`, and depth maps are float32 millimetres `[N, H, W, 1]`.

    Raises:
        FileNotFoundError: If a file is missing, with its path. No observation has been read by then.
        ValueError: If a file is damaged, or has too few rows or frames for an episode, with its path.
    """
    return _joined(LeRobotFolder(path, keys, episodes))


def load_robomimic(
    path: PathLike,
    *,
    keys: Sequence[str] | None = None,
    split: str | None = None,
    episodes: Iterable[int] | None = None,
) -> Transition:
    """Reads a local HDF5 file of robomimic's, LIBERO's or Isaac Lab's. It needs only the `h5py` extra.

    Each group `data/demo_i` is an episode, and every row is kept. The last is terminated if its `dones` is set, and
    otherwise truncated. A `dones` before it, as robomimic sets at each success, ends nothing. Without `rewards` the
    rewards are 0. Without `next_obs`, the last row has its own `obs` as that.

    Args:
        path: The file.
        keys: The names under `obs` to read. None means all but text. A group among them becomes a dict.
        split: A name under `mask`, such as `"train"`, which lists the episodes to read. None means all.
        episodes: The indices of the episodes to read, in the order wanted. They count from 0 through the split's
            groups, sorted by their numbers. None means all.

    Returns:
        A `Transition` of NumPy arrays `[N]` in the file's dtypes, whose `obs` is a dict under the names in `keys`.

    Raises:
        ValueError: If the file is damaged, or an array is missing or of another length than the actions.
    """
    return _joined(RobomimicFile(path, keys, split, episodes))


class Demonstrations:
    """The episodes of a robot's dataset, read one at a time, for more than memory holds.

    Iterating gives each episode as a `Transition` of NumPy arrays `[T]`, which the `extend` of a `Stateful` or an
    `OnDisk` takes if its buffer has no `num_envs`. The steps are those of `load_lerobot` or `load_robomimic`, but `obs`
    and `next_obs` may share their memory and are then read-only. `len` counts the episodes.

    Args:
        path: A LeRobot dataset's folder, or a file in robomimic's layout.
        keys: As for those two functions.
        split: As for `load_robomimic`.
        episodes: As for those two functions. Rising order is the fastest.
        progress: Whether iterating shows a progress bar, which needs the `progress` extra.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        keys: Sequence[str] | None = None,
        split: str | None = None,
        episodes: Iterable[int] | None = None,
        progress: bool = False,
    ) -> None:
        check_choice("progress", progress, (True, False))
        is_folder = absolute(path, "Download the dataset first: nothing is fetched here.").is_dir()
        if is_folder and split is not None:
            raise ValueError(f"split: only robomimic's files have splits, and {path} is a folder. Pass episodes.")
        self._source: Source = (
            LeRobotFolder(path, keys, episodes) if is_folder else RobomimicFile(path, keys, split, episodes)
        )
        self._tqdm = require("tqdm.auto", extra="progress").tqdm if progress else None

    @functools.cached_property
    def capacity(self) -> int:
        """A capacity at which a buffer keeps every step, whether or not it is `compact`.

        It comes from the episodes' lengths, except that a file with a `next_obs` of its own is read through once.
        """
        source = self._source
        if source.has_successors:
            return sum(map(functools.partial(capacity_for, compact=True), self))
        return sum(source.lengths) + len(source.lengths)

    def __len__(self) -> int:
        return len(self._source.numbers)

    def __iter__(self) -> Iterator[Transition]:
        episodes = _alike(self._source, self._source.numbers)
        return episodes if self._tqdm is None else iter(self._tqdm(episodes, total=len(self), unit="episode"))


def _alike(source: Source, numbers: list[int]) -> Generator[Transition, None, None]:
    """These episodes, each of which must have the structure and shapes of the first."""
    expected = None
    with contextlib.closing(source.read(numbers)) as episodes:
        for number in numbers:
            episode = next(episodes)
            shapes = {name: leaf.shape[1:] for name, leaf in named_leaves("", episode)}
            if shapes != (expected := expected or shapes):
                name = min(name for name in shapes | expected if shapes.get(name) != expected.get(name))
                raise ValueError(
                    f"{source.path}: the rows of {name[1:]} have the shape {expected.get(name)} in episode "
                    f"{numbers[0]}, and {shapes.get(name)} in episode {number}. Choose with keys or episodes."
                )
            yield episode


def _joined(source: Source) -> Transition:
    """Reads in the file's order, which is the fastest, and puts each episode straight into its place."""
    order, stops = np.argsort(source.numbers), np.cumsum(source.lengths)

    def put(column: HostArray, rows: HostArray, stop: int) -> HostArray:
        column = column.astype(np.result_type(column, rows), copy=False)
        column[stop - len(rows) : stop] = rows
        return column

    steps: Transition
    for place, episode in zip(order, _alike(source, sorted(source.numbers)), strict=True):
        if place == order[0]:
            steps = jax.tree.map(lambda leaf: np.zeros((stops[-1], *leaf.shape[1:]), leaf.dtype), episode)
        steps = jax.tree.map(functools.partial(put, stop=stops[place]), steps, episode)
    return steps
