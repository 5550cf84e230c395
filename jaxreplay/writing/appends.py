"""The writes that change which items are held: `add` and `extend`, `end_episodes` and `clear`."""

import jax
import jax.numpy as jnp

from jaxreplay.base.loops import repeat
from jaxreplay.base.settings import compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, PyTree, Shape
from jaxreplay.base.validation import validate_array, validate_mask
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.store import RingStore
from jaxreplay.writing.write import Append, Write


def add(
    state: BufferState, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
) -> Append:
    """The write of `add`, or with `many` of `extend`. The store says which leading axes those take."""
    data, mask, priorities = gathered((data, mask, priorities))
    data, stepped = state.store.validate(data, mask, state.env_shape, many)
    if priorities is not None:
        priorities = validate_array("priorities", priorities, stepped.shape, jnp.float32)
    return Append(append, (data, stepped, priorities))


def end_episodes(envs: Shape, mask: ArrayLike | None) -> Write:
    return Write(_end_episodes, (validate_mask(gathered(mask), envs),))


def clear() -> Write:
    return Write(_clear)


@compiled
def append(state: BufferState, data: PyTree, mask: jax.Array, priorities: jax.Array | None) -> BufferState:
    """Adds steps with the leading axes of `mask`, in as few vectorized writes as the capacity allows."""
    ring, envs = state.store.ring, len(state.store.ring.head)  # a narrowed state has one
    steps = mask.size // envs
    inputs = data, mask, jax.lax.stop_gradient(priorities)
    inputs = jax.tree.map(lambda leaf: leaf.reshape(steps, envs, *leaf.shape[mask.ndim :]), inputs)
    # One write must not evict its own steps, nor those of the items that it completes.
    most = ring.capacity // state.store.room_per_step - state.items.rule.length + 1
    most = most if state.sampler.follows_in_bulk else 1
    if steps <= most:
        return _append_chunk(state, *inputs) if steps else state
    chunks = -(-steps // most)
    size = -(-steps // chunks)

    def one_chunk(i: jax.Array, state: BufferState) -> BufferState:
        start = jnp.minimum(i * size, steps - size)  # the last chunk overlaps the one before
        data, mask, priorities = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), inputs)
        new = start + jnp.arange(size, dtype=jnp.int32) >= i * size
        return _append_chunk(state, data, mask & new[:, None], priorities)

    return repeat(chunks, one_chunk, state, inputs)


def _append_chunk(state: BufferState, data: PyTree, mask: jax.Array, priorities: jax.Array | None) -> BufferState:
    store, ends = state.store.write(data, mask)
    return _with_store(state, store, mask, ends, priorities)


@compiled
def _end_episodes(state: BufferState, mask: jax.Array) -> BufferState:
    ends = mask.reshape(1, -1)
    return _with_store(state, state.timeline.end_episodes(ends[0]), jnp.zeros_like(ends), ends, None)


def _with_store(
    state: BufferState, store: RingStore, mask: jax.Array, ends: jax.Array, priorities: jax.Array | None
) -> BufferState:
    """Brings the items and then the sampler up to date with a store that has taken `[T, E]` steps."""
    items, change = state.items.advance(state.store.ring, store.ring, mask, ends, len(mask) * store.room_per_step)
    return state.replace(store=store, items=items, sampler=state.sampler.follow(change, priorities))


@compiled
def _clear(state: BufferState) -> BufferState:
    return state.replace(store=state.store.clear(), items=state.items.clear(), sampler=state.sampler.clear())
