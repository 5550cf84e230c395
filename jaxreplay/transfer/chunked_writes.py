"""Adding dealt steps to a new state through the one write, in chunks of one shape."""

import functools
import math
from collections.abc import Callable, Iterator

import jax

from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.transfer.dealing import Deal
from jaxreplay.writing import appends

_MOST_BYTES, _LEAST_BYTES = 2**22, 2**14
_INDEX_BYTES = 64  # that a write takes for each step beside its data


def chunk_steps(state: BufferState) -> int:
    """How many steps to move at once: a small part of the store, and few enough to stay in a CPU's cache."""
    step = _INDEX_BYTES + sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.store.spec()))
    store = step * state.store.ring.slots * math.prod(state.batch_shape)
    return int(max(min(max(store // 32, _LEAST_BYTES), _MOST_BYTES, store) // step, 1))


def extend_in_chunks(
    state: BufferState,
    deal: Deal,
    read: Callable[[HostArray], tuple[PyTree, HostArray | None]],
    report: Callable[[int], object] = lambda steps: None,
) -> BufferState:
    """The state, which is donated, after each stream has taken its steps.

    Args:
        state: One, or a batch. Its streams are the environments of one state after those of another.
        deal: For so many streams.
        read: Gives the data and the priorities of the steps at `[T, streams]` indices.
        report: Is told how many more steps have gone in.
    """
    for steps, mask in _spans(deal, max(chunk_steps(state) // len(deal.counts), 1)):
        data, priorities = read(steps)
        # The host reads a chunk while the one before is written, and goes no further ahead.
        state = _extend(jax.block_until_ready(state), data, mask, priorities)
        report(int(mask.sum()))
    extended: BufferState = jax.block_until_ready(state)
    return extended


def by_state(state: BufferState, rows: PyTree) -> PyTree:
    """`[T, streams, ...]` as `[*batch, T, *envs, ...]`."""

    def arrange(leaf: jax.Array) -> jax.Array:
        leaf = leaf.reshape(len(leaf), *state.batch_shape, *state.env_shape, *leaf.shape[2:])
        return jax.numpy.moveaxis(leaf, 0, len(state.batch_shape))

    return jax.tree.map(arrange, rows)


def _spans(deal: Deal, n: int) -> Iterator[tuple[HostArray, HostArray]]:
    return (deal.span(start, n) for start in range(0, int(deal.counts.max()), n))


@functools.partial(jax.jit, donate_argnums=0)
def _extend(state: BufferState, data: PyTree, mask: HostArray, priorities: HostArray | None) -> BufferState:
    def extend(state: BufferState, rows: PyTree) -> BufferState:
        return appends.add(state, *rows, many=True).apply(state)

    extended: BufferState = state.each(extend, by_state(state, (data, mask, priorities)))
    return extended
