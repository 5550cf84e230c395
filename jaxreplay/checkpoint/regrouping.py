"""The saved arrays of a state, shared out among another number of shards as they pass through the host.

Logical order makes that a matter of moving rows. In here every array has a leading axis of shards, of size 1 for a
state that is not sharded.
"""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.checkpoint.state_as_arrays import Builder, record_shapes
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.bits import from_bits, is_key, to_bits
from jaxreplay.storage.entries import Entries

Arrays = dict[str, HostArray]

# They only keep ids the same, and may be out of a new ring's range. A field of an observation may end as they do.
_ID_CURSORS = {f".{ring}.{cursor}" for ring in ("steps", "frames", "items") for cursor in ("head", "lap")}


class _Regrouping(Builder, abc.ABC):
    """It takes saved arrays in NumPy, and the spans of each column in their order."""

    def __init__(
        self, like: State, records: dict[str, PyTree], saved_shards: int | None, sharding: Sharding | None
    ) -> None:
        self._saved_shards, self._like, self._sharding = saved_shards, like, sharding
        self.shards, self.shapes = like.shards or 1, record_shapes(like)
        keys = {name: record for name, record in records.items() if is_key(record.dtype)}
        records = records | {name: np.asarray(to_bits(key)) for name, key in keys.items()}
        new = self._all_records({name: self._stacked(record) for name, record in records.items()})
        placed = {name: self._placed(record) for name, record in new.items()}
        super().__init__(like, placed | {name: from_bits(placed[name], key.dtype) for name, key in keys.items()})

    def write(self, name: str, start: int, rows: HostArray) -> None:
        start, rows = self._moved_span(name, start, self._stacked(rows))
        if rows.size:
            super().write(name, start, self._placed(rows))

    def _all_records(self, saved: Arrays) -> Arrays:
        new = self._moved_records(saved)
        for name, record in saved.items():
            shape = self.shards, *self.shapes[name]
            if name in _ID_CURSORS:
                new[name] = np.zeros(shape, record.dtype)
            elif name == ".splits":
                new[name] = np.zeros(shape, record.dtype)
                new[name][0] = min(record.sum(dtype=np.int64), np.iinfo(record.dtype).max)
            elif name not in new:  # all shards have the same
                new[name] = np.broadcast_to(record[0], shape)
        return new

    @abc.abstractmethod
    def _moved_records(self, saved: Arrays) -> Arrays:
        """Those that have something for each environment or entry."""

    @abc.abstractmethod
    def _moved_span(self, name: str, start: int, rows: HostArray) -> tuple[int, HostArray]: ...

    def _stacked(self, array: HostArray) -> HostArray:
        return array if self._saved_shards else array[None]

    def _placed(self, array: HostArray) -> PyTree:
        array = array if self._like.shards else array[0]
        if self._sharding is None:
            return array
        if not array.size:
            return jnp.zeros(array.shape, array.dtype, device=self._sharding)
        # `device_put` would have the processes gather their copies, to compare them.
        return jax.make_array_from_callback(array.shape, self._sharding, lambda index: array[index])


class _ByEnvironment(_Regrouping):
    """Each environment keeps its rows, so only the axis of environments changes its size."""

    def _moved_records(self, saved: Arrays) -> Arrays:
        differing = {name: np.flatnonzero(np.not_equal(saved[name].shape[1:], self.shapes[name])) for name in saved}
        return {name: self._split(saved[name], int(axes[0])) for name, axes in differing.items() if len(axes)}

    def _moved_span(self, name: str, start: int, rows: HostArray) -> tuple[int, HostArray]:
        return start, self._split(rows, 1)

    def _split(self, array: HostArray, axis: int) -> HostArray:
        return np.stack(np.split(np.concatenate(list(array), axis), self.shards, axis))


class _InTurn(_Regrouping):
    """Entries go to one shard after another, the oldest first, so that the newest ends the last shard's ring."""

    def _moved_records(self, saved: Arrays) -> Arrays:
        counts, capacity = saved[".steps.count"], self._like.store.ring.capacity * self.shards
        self._held = np.arange(capacity // len(counts))[::-1, None] < counts.T  # [R, shards]
        self._unused = capacity - int(counts.sum())
        self._left_over: Arrays = {}
        new = {".steps.count": (counts.sum() + np.arange(self.shards)[:, None]) // self.shards}
        for name in saved.keys() & {".priorities", ".masses"}:
            start, rows = self._moved_span(name, 0, saved[name])
            new[name] = np.pad(rows, [(0, 0), (start, 0), (0, 0)])
        return {name: record.astype(saved[name].dtype) for name, record in new.items()}

    def _moved_span(self, name: str, start: int, rows: HostArray) -> tuple[int, HostArray]:
        """Entries that do not fill a row of all shards wait for the next span."""
        row, before = divmod(self._unused + int(self._held[:start].sum()), self.shards)
        waiting = self._left_over.get(name, np.zeros((before, *rows.shape[2:]), rows.dtype))
        entries = np.concatenate([waiting, rows.swapaxes(0, 1)[self._held[start : start + rows.shape[1]]]])
        n = len(entries) // self.shards
        self._left_over[name] = entries[n * self.shards :].copy()
        return row, entries[: n * self.shards].reshape(n, self.shards, *rows.shape[2:]).swapaxes(0, 1)


def regrouping(like: State, records: dict[str, PyTree], saved_shards: int | None, sharding: Sharding | None) -> Builder:
    """A `Builder` for a state that was saved with other shards than `like` has."""
    return (_InTurn if isinstance(like.store, Entries) else _ByEnvironment)(like, records, saved_shards, sharding)
