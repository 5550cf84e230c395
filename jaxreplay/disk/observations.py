"""Each environment's ring of observations on disk, and the numbers by which a buffer's state names them."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import compiled
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.disk.files import LeafFile, as_bytes, disk_use
from jaxreplay.storage.observations import Frames
from jaxreplay.storage.ring import Place
from jaxreplay.storage.steps import Steps

NUMBER = "row on disk"  # in the state, each observation is a dict with this one key
NUMBER_SPEC = {NUMBER: jax.ShapeDtypeStruct((), np.uint32)}

_PIECE = 2**22  # bytes to compare or gather at a time


class Size(NamedTuple):
    """The rows of each environment's ring.

    A state names none but the newest `needed` of them. So up to `spare` more can be written after a save, before the
    first that would replace one of that save's.
    """

    num_envs: int
    needed: int
    spare: int
    first_env: int = 0  # in a size that is `only` for some environments

    @classmethod
    def of(cls, steps: Steps) -> "Size":
        kept = steps.observations
        ring, each = (kept.ring, 1) if isinstance(kept, Frames) else (steps.ring, 2)
        return cls(ring.num_envs, each * ring.rows, max(each * ring.capacity // 4, 2))

    @property
    def rows(self) -> int:
        return self.needed + self.spare

    def only(self, envs: slice) -> "Size":
        """The same for numbers of these environments alone."""
        chosen = range(self.num_envs)[envs]
        return self._replace(num_envs=len(chosen), first_env=chosen.start)

    def after(self, numbers: HostArray, count: HostArray) -> HostArray:
        """The numbers that come `count` rows after these, which are `[..., E]` and may be 0 for "none yet"."""
        first = 1 + self.rows * (self.first_env + np.arange(self.num_envs))
        later: HostArray = first + (np.where(numbers > 0, numbers - first, -1) + count) % self.rows
        return later

    def between(self, earlier: HostArray, later: HostArray) -> HostArray:
        """How many rows each environment has written from one number to another."""
        one = np.ones(self.num_envs, int)
        count: HostArray = (self.after(later, one) - self.after(earlier, one)) % self.rows
        return count


@compiled
def newest_numbers(steps: Steps) -> jax.Array:
    """`[E]`: the number that each environment wrote last, also if the buffer has been cleared since, or else 0."""
    ring = steps.ring
    newest = Place(ring.shift(ring.head, -1), ring.envs, jnp.ones(ring.num_envs, bool))
    numbers: jax.Array = steps.observations.read_next_obs(newest)[NUMBER]
    return numbers


class Observations:
    """A number is a row of the files, so it never grows. Environment `e` has the `size.rows` from `1 + e * size.rows`.

    A step writes its `next_obs`, after its `obs` if that is *fresh*, which means that it differs from the environment's
    newest observation. An `obs` that is not gets that one's number. So a compact buffer, which compares the numbers,
    shares exactly what it would share in memory.
    """

    def __init__(self, folder: Path, spec: PyTree, size: Size, *, create: bool) -> None:
        self.spec, self.size, self._is_cold = spec, size, False
        leaves, self._structure = jax.tree.flatten(spec)
        self._files: list[LeafFile] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index, leaf in enumerate(leaves):
                self._files.append(LeafFile(folder, index, leaf, 1 + size.num_envs * size.rows, create=create))
            on_failure.pop_all()
        self._steps_at_once = max(_PIECE // max(sum(file.width for file in self._files), 1), 1)

    def read(self, numbers: HostArray) -> PyTree:
        return jax.tree.unflatten(self._structure, [file.read(numbers) for file in self._files])

    def read_each(self, arrays: list[HostArray]) -> list[PyTree]:
        """Reads the observations of each array of numbers.

        A read alone would wait for one page after another, so the disk is first asked for all rows side by side. With
        the files in the page cache that would cost a fifth of a draw, so it is done only if the last call used a disk.
        """
        before = disk_use()
        if self._is_cold:
            rows = np.unique(np.concatenate([numbers.ravel() for numbers in arrays])).astype(int)
            for start, stop in _runs(rows):
                for file in self._files:
                    file.request(int(rows[start]), stop - start)
        read = [self.read(numbers) for numbers in arrays]
        self._is_cold = disk_use() > before
        return read

    def find_fresh(
        self, newest: HostArray, obs: list[HostArray], next_obs: list[HostArray], mask: HostArray
    ) -> HostArray:
        """Which of `[T, E]` steps have a fresh `obs`. The observations come as lists of their leaves."""
        fresh, (env, time) = np.zeros_like(mask), np.nonzero(mask.T)
        is_first, time_before = np.diff(env, prepend=-1) > 0, np.roll(time, 1)
        for start in range(0, len(env), self._steps_at_once):
            part = slice(start, start + self._steps_at_once)
            at, first = (time[part], env[part]), is_first[part]
            differs = first & (newest[env[part]] == 0)
            for file, given, following in zip(self._files, obs, next_obs, strict=True):
                before = following[time_before[part], env[part]]
                before[first] = file.read(newest[env[part][first]])
                differs |= (as_bytes(given[at]) != as_bytes(before)).reshape(len(first), file.width).any(1)
            fresh[at] = differs
        return fresh

    def write(self, numbers: HostArray, leaves: list[HostArray], where: HostArray) -> None:
        """Writes those of `[T, E]` observations that `where` selects, each run of rows by one call."""
        env, time = np.nonzero(where.T)
        for piece in range(0, len(env), self._steps_at_once):
            at = time[piece : piece + self._steps_at_once], env[piece : piece + self._steps_at_once]
            rows, runs = numbers[at].tolist(), _runs(numbers[at])
            for file, leaf in zip(self._files, leaves, strict=True):
                values = leaf[at]
                for start, stop in runs:
                    file.write(rows[start], values[start:stop])

    def flush(self) -> None:
        for file in self._files:
            file.flush()

    def close(self) -> None:
        for file in self._files:
            file.close()


def _runs(rows: HostArray) -> list[tuple[int, int]]:
    """The start and stop of each stretch of consecutive numbers."""
    breaks = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
    return list(zip([0, *breaks], [*breaks, len(rows)], strict=True)) if len(rows) else []
