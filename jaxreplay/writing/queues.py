"""The writes of `Queue`."""

import jax
import jax.numpy as jnp

from jaxreplay.base.numerics import count_true, saturating_add
from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.states.buffer_states import QueueState
from jaxreplay.writing.write import Append, NoRoom, Write


def add(state: QueueState, data: PyTree, mask: ArrayLike | None) -> Append:
    store, (data, mask) = state.store, gathered((data, mask))
    data, chosen = store.validate(data, mask, state.env_shape, many=True)
    if is_concrete(state, chosen):
        given, room = int(jax.device_get(chosen).sum()), store.ring.capacity - jax.device_get(store.ring.count).item()
        if given > room:
            raise (NoRoom if given <= store.ring.capacity else ValueError)(
                f"data: the queue has room for {room} entries, got {given}. It never overwrites: take some first, "
                "or raise capacity."
            )
    return Append(_push, (data, chosen, None))


def clear() -> Write:
    return Write(_clear)


@compiled
def _push(state: QueueState, data: PyTree, mask: jax.Array, _priorities: PyTree) -> QueueState:
    if not mask.size:
        return state
    data, mask = jax.tree.map(lambda leaf: leaf.reshape(mask.size, 1, *leaf.shape[mask.ndim :]), (data, mask))
    before = state.store.ring
    ring, place = before.append(mask, most=before.capacity - before.count)
    store = state.store.replace(ring=ring, table=state.store.table.write(place, data))
    return state.replace(
        store=store, dropped=saturating_add(state.dropped, (count_true(mask) + before.count - ring.count)[0])
    )


@compiled
def _clear(state: QueueState) -> QueueState:
    return state.replace(store=state.store.clear(), dropped=jnp.zeros_like(state.dropped))
