"""The steps that a state or a batch of states holds: a few bytes about each on the host, and their data on demand."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.base.loops import over_batch
from jaxreplay.base.node import check_state
from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.items.candidates import pending_starts
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.states.kinds import BufferState
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.ring import Place
from jaxreplay.storage.steps import Mark
from jaxreplay.transfer.dealing import counting_up


class _Ledger(NamedTuple):
    """Each field has the environments on its last axis."""

    count: PyTree
    marks: Mark | None  # by rank
    position: PyTree  # of the next step
    next_start: PyTree  # the rank at which the next item will start, if the episode goes on
    starts: PyTree  # by item, those on offer and then the pending ones: the rank of its first step, or -1
    priorities: PyTree  # likewise, negative if it has none


class Contents:
    """A *stream* is one environment of one state, and a step's *rank* counts the held steps before it there.

    Arrays `[N]` have the held steps stream after stream, oldest first. Entries count as episodes of one step.

    Attributes:
        counts: `[streams]`, how many steps each holds.
        stream: `[N]`.
        rank: `[N]`.
        position: `[N]`, as in a `Mark`.
        terminated: `[N]`.
        truncated: `[N]`, which a split is not.
        priorities: `[N]`, of the item that starts at each step, or NaN.
        next_position: `[streams]`, of the step that each would take next.
        first_start: `[streams]`, the rank at which the oldest item starts, or else the next one will.
    """

    def __init__(self, buffer: Buffer, state: BufferState) -> None:
        check_state(state, BufferState)
        if not is_concrete(state):
            raise TypeError("state: expected a concrete state, got a traced or abstract one. Call this outside jit.")
        self.batch_shape = state.batch_shape
        buffer._check(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(self.batch_shape) :], x.dtype), state))
        self.state: BufferState = jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, state)

        ledger = jax.device_get(_ledger(self.state, axes=len(self.batch_shape)))
        self.counts, self.next_position = ledger.count.ravel(), ledger.position.ravel()
        self.stream = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        self.rank = counting_up(self.counts)
        starts, priorities = (self._by_stream(np.concatenate(x, -2)) for x in (ledger.starts, ledger.priorities))
        self.first_start = np.where(starts >= 0, starts, ledger.next_start.reshape(-1, 1)).min(1)

        self.priorities = np.full(len(self.rank), np.nan, np.float32)
        given = (starts >= 0) & (priorities >= 0)
        self.priorities[(self.offsets[:, None] + starts)[given]] = priorities[given]
        entries: PyTree = np.zeros_like(self.rank), np.ones(len(self.rank), bool), np.zeros(len(self.rank), bool)
        marks = entries if ledger.marks is None else (self._by_stream(x)[self.stream, self.rank] for x in ledger.marks)
        self.position, self.terminated, self.truncated = marks

    @property
    def offsets(self) -> HostArray:
        """`[streams]`: where each begins among all steps."""
        offsets: HostArray = np.cumsum(self.counts) - self.counts
        return offsets

    @property
    def is_newest(self) -> HostArray:
        newest: HostArray = self.rank == self.counts[self.stream] - 1
        return newest

    def read(self, stream: HostArray, rank: HostArray) -> PyTree:
        """Single steps on the host, shaped like the arguments. A negative rank is a row before the oldest held one."""
        states = math.prod(self.batch_shape)
        which, env = np.divmod(stream.ravel(), self.state.store.ring.num_envs)
        # Each state reads its own rows, padded to a power of two so that few sizes are compiled.
        each, column = np.bincount(which, minlength=states), np.empty_like(which)
        column[np.argsort(which, kind="stable")] = counting_up(each)
        places = np.zeros((states, 2, 1 << int(each.max() - 1).bit_length()), np.int32)
        places[which, 0, column], places[which, 1, column] = env, rank.ravel()
        rows = _read(self.state, self._beside_states(places), axes=len(self.batch_shape))

        def pick(leaf: HostArray) -> HostArray:
            by_state = leaf.reshape(states, *leaf.shape[len(self.batch_shape) :])
            picked: HostArray = by_state[which.reshape(stream.shape), column.reshape(stream.shape)]
            return picked

        return jax.tree.map(pick, jax.device_get(rows))

    def _by_stream(self, rows: HostArray) -> HostArray:
        """`[streams, n]` from `[*batch, n, E]`."""
        return np.swapaxes(rows, -1, -2).reshape(len(self.counts), rows.shape[-2])

    def _beside_states(self, places: HostArray) -> PyTree:
        """On an `Explicit` mesh, `vmap` takes only arguments that are sharded alike."""
        places, sharding = places.reshape(self.batch_shape + places.shape[1:]), self.state.items.pending.sharding
        if not isinstance(sharding, NamedSharding):
            return places
        return jax.device_put(places, sharding.update(spec=PartitionSpec(*sharding.spec[: len(self.batch_shape)])))


@compiled
def _ledger(state: BufferState, *, axes: int) -> _Ledger:
    def of_one(state: BufferState) -> _Ledger:
        store, ring, items, sampler = state.store, state.store.ring, state.items, state.sampler
        item = state.offered.first(ring.capacity)
        offered = jnp.where(item.valid, ring.rank_of(items.first_step(item)), -1)
        before_head, is_pending = pending_starts(items.rule, items.phase, items.pending)
        pending = jnp.where(is_pending, ring.count[None] + before_head, -1)
        waiting = sampler.waiting if isinstance(sampler, Priorities) else None
        return _Ledger(
            count=ring.count,
            marks=None if isinstance(store, Entries) else store.mark(ring.first(ring.capacity)),
            position=0 * ring.count if isinstance(store, Entries) else store.position,
            next_start=ring.count + -items.phase % items.rule.stride,
            starts=(offered, pending),
            priorities=(
                sampler.chances(state.offered, item).priorities,
                0 * pending - 1 if waiting is None else waiting,
            ),
        )

    ledger: _Ledger = over_batch(of_one, axes)(state)
    return ledger


@compiled
def _read(state: BufferState, places: jax.Array, *, axes: int) -> PyTree:
    def of_one(state: BufferState, places: jax.Array) -> PyTree:
        (env, rank), store = places, state.store
        place = Place(store.ring.shift(store.ring.oldest[env], rank), env, env >= 0)
        return store.table.read(place) if isinstance(store, Entries) else read_steps(store, place, Stacking())

    return over_batch(of_one, axes)(state, places)
