"""The steps that a state or a batch of states holds: a few bytes about each on the host, and their data on demand."""

import contextlib
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.base.node import check_state
from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.spread import readable
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.items.candidates import pending_starts
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.sharded.buffer import Sharded
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.bits import is_key
from jaxreplay.storage.ring import Place
from jaxreplay.storage.timeline import Timeline
from jaxreplay.transfer.dealing import counting_up, starts_of


class _Ledger(NamedTuple):
    """What the host needs to know about a state's steps. Each field has the environments on its last axis."""

    count: PyTree
    marks: PyTree  # the store's `EpisodeMarks`, or None
    next_start: PyTree  # the rank at which the next item will start, if the episode goes on
    starts: PyTree  # by item, those on offer and then the pending ones: the rank of its first step, or -1
    priorities: PyTree  # likewise, negative if it has none


class StoredSteps:
    """A *stream* is one environment of one state, and a step's *rank* counts the held steps before it there.

    Arrays `[N]` have the held steps stream after stream, oldest first.

    Attributes:
        device: Where the state lives, or the first of several such devices.
        counts: `[streams]`, how many steps each holds.
        stream: `[N]`.
        rank: `[N]`.
        priorities: `[N]`, of the item that starts at each step, or NaN.
        first_start: `[streams]`, the rank at which the oldest item starts, or else the next one will.
        position: `[N]`, as in `EpisodeMarks`. This and the next three exist only if the store knows episodes.
        terminated: `[N]`.
        truncated: `[N]`, which a split is not.
        next_position: `[streams]`, of the step that each would take next.
    """

    def __init__(self, buffer: Buffer | Sharded, state: BufferState) -> None:
        check_state(state, BufferState)
        if not is_concrete(state):
            raise TypeError("state: expected a concrete state, got a traced or abstract one. Call this outside jit.")
        self.batch_shape = state.batch_shape
        axes = len(self.batch_shape) - bool(state.shards)
        single = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), state)
        (buffer._checked if isinstance(buffer, Sharded) else buffer._check)(single)
        self.device = _device_of(state)
        with jax.default_device(self.device):
            self.state: BufferState = jax.tree.map(
                lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, state
            )
            ledger = jax.device_get(readable(_ledger(self.state)))

        self.counts = ledger.count.ravel()
        self.stream = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        self.rank = counting_up(self.counts)
        starts, priorities = (self._by_stream(np.concatenate(x, -2)) for x in (ledger.starts, ledger.priorities))
        self.first_start = np.where(starts >= 0, starts, ledger.next_start.reshape(-1, 1)).min(1)

        self.priorities = np.full(len(self.rank), np.nan, np.float32)
        given = (starts >= 0) & (priorities >= 0)
        self.priorities[(self.offsets[:, None] + starts)[given]] = priorities[given]
        if ledger.marks is not None:
            *marks, next_position = ledger.marks
            by_step = (self._by_stream(part)[self.stream, self.rank] for part in marks)
            (self.position, self.terminated, self.truncated), self.next_position = by_step, next_position.ravel()

    @property
    def offsets(self) -> HostArray:
        """`[streams]`: where each begins among all steps."""
        return starts_of(self.counts)

    @property
    def is_newest(self) -> HostArray:
        newest: HostArray = self.rank == self.counts[self.stream] - 1
        return newest

    @property
    def is_cut_off(self) -> HostArray:
        """`[N]`: where the stored steps of an episode stop though it did not terminate, or it was split."""
        rule = self.state.items.rule
        is_split = rule.splits & (self.position % rule.length == rule.length - 1)
        cut_off: HostArray = (self.is_newest | is_split) & ~self.terminated
        return cut_off

    def read(self, stream: HostArray, rank: HostArray) -> PyTree:
        """Single steps on the host, shaped like the arguments. A negative rank is a row before the oldest held one."""
        which, env = np.divmod(stream.ravel(), self.state.store.ring.num_envs)
        order, each = np.argsort(which, kind="stable"), np.bincount(which, minlength=math.prod(self.batch_shape))
        places = np.split(np.stack([env, rank.ravel()])[:, order], np.cumsum(each)[:-1], 1)
        is_spread = self.batch_shape and len(self.state.items.pending.sharding.device_set) > 1
        with jax.default_device(self.device):  # or JAX would copy an uncommitted state to the default device
            parts = list(self._read_together(places) if is_spread else self._read_in_turn(places))
        back = np.argsort(order).reshape(stream.shape)

        def join(*leaves: PyTree) -> PyTree:
            concatenate = jnp.concatenate if is_key(leaves[0].dtype) else np.concatenate
            return (concatenate(leaves) if len(leaves) > 1 else leaves[0])[back]

        return jax.tree.map(join, *parts)

    def _read_in_turn(self, places: list[HostArray]) -> Iterator[PyTree]:
        """The steps of each state that has any `[2, n]` places."""
        for index, own in zip(np.ndindex(self.batch_shape), places, strict=True):
            if n := own.shape[1]:
                rows = jax.device_get(readable(_read_one(self.state, index, _padded(own, n))))
                yield jax.tree.map(operator.itemgetter(slice(n)), rows)

    def _read_together(self, places: list[HostArray]) -> Iterator[PyTree]:
        """The same where states lie on several devices. Picking one state would gather them all on each device."""
        most, axes = max(own.shape[1] for own in places), len(self.batch_shape)
        padded: PyTree = np.reshape([_padded(own, most) for own in places], (*self.batch_shape, 2, -1))
        sharding = self.state.items.pending.sharding
        if isinstance(sharding, NamedSharding):  # on an `Explicit` mesh, `vmap` takes only what is sharded alike
            padded = jax.device_put(padded, sharding.update(spec=PartitionSpec(*sharding.spec[:axes])))
        rows = jax.device_get(readable(_read_each(self.state, padded)))
        for index, own in zip(np.ndindex(self.batch_shape), places, strict=True):
            yield jax.tree.map(operator.itemgetter((*index, slice(own.shape[1]))), rows)

    def _by_stream(self, rows: HostArray) -> HostArray:
        """`[streams, n]` from `[*batch, n, E]`."""
        return np.swapaxes(rows, -1, -2).reshape(len(self.counts), rows.shape[-2])


def default_device() -> Any:
    """The device on which JAX makes new arrays now."""
    return _first(jax.device_put(np.zeros(())).devices())


def _device_of(state: BufferState) -> Any:
    """A state of NumPy arrays lives on the CPU, unless JAX runs without that back end."""
    if arrays := [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]:
        placed = max(arrays, key=lambda array: (array.committed, array.nbytes))
        return _first(placed.sharding.addressable_devices)
    if (default := default_device()).platform != "cpu":
        with contextlib.suppress(RuntimeError):
            return jax.local_devices(backend="cpu")[0]
    return default


def _first(devices: Iterable[Any]) -> Any:
    return min(devices, key=operator.attrgetter("id"))


def _padded(places: HostArray, least: int) -> HostArray:
    """To a power of two, so that few sizes are compiled."""
    return np.pad(places.astype(np.int32), [(0, 0), (0, (1 << (least - 1).bit_length()) - places.shape[1])])


@compiled
def _ledger(state: BufferState) -> _Ledger:
    def of_one(state: BufferState) -> _Ledger:
        store, ring, items, sampler = state.store, state.store.ring, state.items, state.sampler
        item = state.offered.first(ring.capacity)
        offered = jnp.where(item.valid, ring.rank_of(items.first_step(item)), -1)
        before_head, is_pending = pending_starts(items.rule, items.phase, items.pending)
        pending = jnp.where(is_pending, ring.count[None] + before_head, -1)
        waiting = sampler.waiting if isinstance(sampler, Priorities) else None
        return _Ledger(
            count=ring.count,
            marks=store.episode_marks() if isinstance(store, Timeline) else None,
            next_start=ring.count + -items.phase % items.rule.stride,
            starts=(offered, pending),
            priorities=(
                sampler.chances(state.offered, item).priorities,
                0 * pending - 1 if waiting is None else waiting,
            ),
        )

    ledger: _Ledger = state.each(of_one)
    return ledger


def _read(state: BufferState, places: jax.Array) -> PyTree:
    (env, rank), store = places, state.store
    place = Place(store.ring.shift(store.ring.oldest[env], rank), env, env >= 0)
    return store.read(place)


@compiled
def _read_one(state: BufferState, index: tuple[int, ...], places: HostArray) -> PyTree:
    return _read(jax.tree.map(lambda leaf: leaf[index], state), jnp.asarray(places))


@compiled
def _read_each(state: BufferState, places: PyTree) -> PyTree:
    return state.each(_read, places)
