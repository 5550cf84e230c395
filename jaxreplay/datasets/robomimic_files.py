"""HDF5 files in robomimic's layout, which LIBERO and Isaac Lab also write: a group `data/demo_i` for each episode."""

import contextlib
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.datasets.column_files import local_file
from jaxreplay.datasets.declared_arrays import check_written, in_hdf5, reading
from jaxreplay.datasets.episode_sources import choose_episodes, choose_keys, one_episode, split_off_successors
from jaxreplay.datasets.libraries import require


class RobomimicFile:
    def __init__(
        self, path: PathLike, keys: Sequence[str] | None, split: str | None, episodes: Iterable[int] | None
    ) -> None:
        self.path, self._h5py = local_file(path), require("h5py", extra="h5py")
        self._unwritten, self._counted = 0, set[str]()  # bytes that the file declares and lacks, and in which arrays
        with self._opened() as file:
            self._demos = self._demos_of(file, split)
            lengths = {number: self._length(file, demo) for number, demo in enumerate(self._demos)}
            self.numbers = choose_episodes(self.path, episodes, lengths)
            self.lengths = [lengths[number] for number in self.numbers]
            demos = [self._demos[number] for number in self.numbers]
            with reading(str(self.path)):
                obs = file.get(f"{demos[0]}/obs")
                known = (
                    [key for key, it in obs.items() if not _is_text(it)] if isinstance(obs, self._h5py.Group) else []
                )
                self.has_successors = any(f"{demo}/next_obs" in file for demo in demos)
        if not known:
            raise ValueError(
                f"{self.path}: expected a group of observations, {demos[0]}/obs, got none. For a file of simulator "
                "states, robomimic's dataset_states_to_obs.py writes them."
            )
        self._keys = choose_keys(self.path, keys, known, known)

    def read(self, numbers: Iterable[int]) -> Generator[Transition, None, None]:
        with self._opened() as file:
            for number in numbers:
                yield self._read(file, self._demos[number])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        with reading(str(self.path)):
            file = self._h5py.File(self.path, "r")
        with file:
            yield file

    def _demos_of(self, file: Any, split: str | None) -> list[str]:
        """The paths of the groups, in the order of their numbers."""
        with reading(str(self.path)):
            names, splits = (
                list(it) if isinstance(it := file.get(key), self._h5py.Group) else [] for key in ("data", "mask")
            )
            if split in splits:
                names = file["mask"][split].asstr()[...].tolist()
        if split is not None and split not in splits:
            raise ValueError(f"split: {self.path} has the splits {splits}, and {split!r} is none of them.")
        if not names or not all(numbered := [re.fullmatch(r"\D*(\d+)", name) for name in names]):
            raise ValueError(
                f"{self.path}: expected the groups data/demo_0, data/demo_1 and so on, got {names[:12]}. D4RL's files "
                "go to load_d4rl, and any other episodes to from_episodes."
            )
        return [f"data/{match[0]}" for match in sorted(filter(None, numbered), key=lambda match: int(match[1]))]

    def _length(self, file: Any, demo: str) -> int:
        with reading(name := f"{self.path}: {demo}"):
            if (group := file[demo]).attrs.get("num_samples") == 0 and "actions" not in group:
                return 0  # as Isaac Lab writes an episode that was reset at once
        shapes = [array.shape for array in jax.tree.leaves(self._arrays(name, group, "actions"))]
        if not (shapes and shapes[0]):
            raise ValueError(f"{name}/actions: expected a row for each step, got the shapes {shapes}.")
        return int(shapes[0][0])

    def _arrays(self, name: str, group: Any, key: str) -> PyTree:
        """What is under `key`, unread: an array, or a dict for a group."""
        with reading(name := f"{name}/{key}"):
            node = group.get(key)
            is_absent = node is None and group.get(key, getlink=True) is None
            parts = list(node) if isinstance(node, self._h5py.Group) else None
        if is_absent:
            raise ValueError(f"{name} is missing.")
        if parts is not None:
            return {part: self._arrays(name, node, part) for part in parts}
        if (declared := in_hdf5(name, group, key)).unwritten and name not in self._counted:
            self._unwritten = check_written(name, declared, self._unwritten)
            self._counted.add(name)
        return node

    def _read(self, file: Any, demo: str) -> Transition:
        name, length = f"{self.path}: {demo}", self._length(file, demo)
        with reading(name):
            group = file[demo]
            present = set(group)

        def rows(array: Any, spare: int) -> HostArray:
            where = f"{self.path}: {array.name}"
            if array.shape[:1] != (length,) or _is_text(array):
                raise ValueError(
                    f"{where}: expected {length} rows of numbers, one for each action, got {array.dtype} {array.shape}."
                )
            with reading(where):
                values = np.empty((length + spare, *array.shape[1:]), array.dtype.newbyteorder("="))
                array.read_direct(values[:length])
            values[length:] = values[length - 1]
            return values

        def read(key: str, spare: int = 0) -> PyTree:
            return jax.tree.map(lambda array: rows(array, spare), self._arrays(name, group, key))

        if "next_obs" in present:
            obs, next_obs = ({key: read(f"{part}/{key}") for key in self._keys} for part in ("obs", "next_obs"))
        else:
            obs, next_obs = split_off_successors({key: read(f"obs/{key}", spare=1) for key in self._keys})
        reward, done = (read(key) if key in present else None for key in ("rewards", "dones"))
        return one_episode(name, obs, read("actions"), reward, next_obs, done)


def _is_text(node: Any) -> bool:
    return hasattr(node, "dtype") and node.dtype.kind in "OSU"
