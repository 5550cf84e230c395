"""Appends that wait on the host as bytes, so that any number of them reach the device in one transfer."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import Static
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import bits_spec, from_bits, is_key
from jaxreplay.storage.store import Noted
from jaxreplay.writing.write import Append

_SIZES, _MOST_BYTES = (1, 8, 64, 512), 2**22
_WORD = np.dtype(np.uint32)


class Packing(NamedTuple):
    """A *row* is one step of every environment: each leaf of the data, then the mask and the priorities.

    Each leaf is padded to whole words. A row of zeros is masked, and so changes nothing.
    """

    spec: Static  # of one step of one environment
    envs: int
    sizes: tuple[int, ...]  # of each leaf in a row, in bytes and without its padding

    @classmethod
    def of(cls, state: State, *, one_env: bool = False) -> "Packing":
        """With `one_env`, a row is a step of one environment, `Noted` with its number."""
        mask, priority, env = (jax.ShapeDtypeStruct((), dtype) for dtype in (bool, np.float32, np.int32))
        spec = Static.of((Noted(state.row_spec(), env) if one_env else state.row_spec(), mask, priority))
        envs = 1 if one_env else state.store.ring.num_envs
        return cls(spec, envs, tuple(envs * leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(spec.tree())))

    @property
    def row_bytes(self) -> int:
        return sum(map(_padded, self.sizes))

    @property
    def starts(self) -> list[int]:
        return np.cumsum([0, *map(_padded, self.sizes)])[:-1].tolist()  # type: ignore[no-any-return]

    def pack(self, write: Append) -> memoryview:
        n = write.arguments[1].size // self.envs
        rows = np.zeros((n, self.row_bytes), np.uint8)
        for leaf, start, size in zip(jax.tree.leaves(write.complete()), self.starts, self.sizes, strict=True):
            plain = jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf
            rows[:, start : start + size] = np.ascontiguousarray(plain).reshape(-1).view(np.uint8).reshape(n, size)
        return rows.ravel().data

    def unpack(self, words: jax.Array) -> PyTree:
        """The arguments of an `Append`, from `[n, words]`."""

        def take(leaf: jax.ShapeDtypeStruct, start: int, size: int) -> jax.Array:
            bits, part = bits_spec(leaf), words[:, start // _WORD.itemsize : (start + _padded(size)) // _WORD.itemsize]
            shape = len(words), self.envs, *bits.shape
            values = part.view(bits.dtype)[:, : math.prod(shape[1:])] if size else jnp.zeros(0, bits.dtype)
            return from_bits(values.reshape(shape), leaf.dtype)

        leaves, structure = jax.tree.flatten(self.spec.tree())
        return jax.tree.unflatten(structure, map(take, leaves, self.starts, self.sizes))


Entry = tuple[bytearray | memoryview, int]  # rows, and the count of all bytes ever staged up to their end


class Stage:
    """Rows in the order of their calls. They leave in a few fixed sizes, so that few programs are compiled.

    Its owner counts how many of the bytes it has `sent`, since that must change together with the state. All its
    rows are for one `append`, and for the environment `env` or else for all.
    """

    def __init__(
        self, packing: Packing, append: Callable[..., State] | None = None, env: int | None = None, sent: int = 0
    ) -> None:
        self.packing, self.row_bytes, self.append, self.env = packing, packing.row_bytes, append, env
        self.sizes = [size for size in _SIZES if size == 1 or size * self.row_bytes <= _MOST_BYTES]
        # One `list.append` records a call. There is always an entry, so that the count is never lost.
        self._entries: list[Entry] = [(bytearray(), sent)]

    def waiting(self, sent: int) -> int:
        return (self._entries[-1][1] - sent) // self.row_bytes

    def put(self, rows: bytearray | memoryview) -> None:
        if rows:
            self._entries.append((rows, self._entries[-1][1] + len(rows)))

    def size_for(self, rows: int) -> int:
        """The least size that takes so many rows, or else the largest. It is 0 without any."""
        return rows if rows < 2 else next((size for size in self.sizes if size >= rows), self.sizes[-1])

    def spec(self, size: int) -> jax.ShapeDtypeStruct:
        """The shape and dtype of the rows from `oldest`."""
        return jax.ShapeDtypeStruct((size, self.row_bytes // _WORD.itemsize), _WORD)

    def entries(self) -> tuple[Entry, ...]:
        """A snapshot, which a signal handler cannot change."""
        return tuple(self._entries)

    def oldest(self, entries: tuple[Entry, ...], sent: int, size: int) -> tuple[HostArray | None, int]:
        """The words of the next `size` rows, padded with masked ones, and the count of bytes sent after them."""
        if not size:
            return None, sent
        parts, stop = [], sent + size * self.row_bytes
        for rows, end in entries:
            parts.append(rows[max(sent - end + len(rows), 0) : stop - end + len(rows)])
            if end >= stop:
                break
        words = b"".join(parts)
        return np.frombuffer(words.ljust(size * self.row_bytes, b"\0"), _WORD).reshape(size, -1), sent + len(words)

    def forget(self, sent: int) -> None:
        """Frees the rows that have been sent. The list stays the same one, since this may interrupt a `put`."""
        self._entries[:] = [(bytearray(), sent), *[entry for entry in self.entries() if entry[1] > sent]]


def _padded(size: int) -> int:
    return size + -size % _WORD.itemsize
