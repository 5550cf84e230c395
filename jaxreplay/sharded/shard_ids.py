"""Ids that name an item and its shard, in the 32 bits of an ordinary one. All of this runs on one device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.numerics import select
from jaxreplay.base.types import PyTree
from jaxreplay.states.sharded_states import ShardedState
from jaxreplay.storage.ring import NO_ID, Ring


def shared(state: ShardedState, ids: jax.Array) -> jax.Array:
    """The ids of this shard's items, as they are known to all."""
    shards = state.spread.count
    return jnp.where(ids == NO_ID, NO_ID, _folded(state.offered, ids, shards) * np.uint32(shards) + _me(state))


def own(state: ShardedState, ids: jax.Array) -> jax.Array:
    """The inverse of `shared`. An id of another shard, or of a row that has been written again, names nothing."""
    ring = state.offered
    slot = ids // np.uint32(state.spread.count) % np.uint32(ring.slots)
    now = ring.ids(ring.at_slot(slot.astype(jnp.int32)))
    return jnp.where(shared(state, now) == ids, now, NO_ID)


def read_anywhere(state: ShardedState, read: Callable[..., PyTree], ids: jax.Array, *rest: PyTree) -> PyTree:
    """`read(own ids, *rest)`, with each row answered by the shard that holds its item.

    Ids that stand in the rows in which they were drawn are all at home, and then only one flag crosses devices.
    Otherwise each device's rows go once around all shards, so none ever holds more than its part of the batch.
    """
    shards, axes = state.spread.count, state.spread.axes

    def is_here(ids: jax.Array) -> jax.Array:
        return (ids % np.uint32(shards) == _me(state)) | (ids == NO_ID)

    def visit(carry: PyTree) -> PyTree:
        trips, travelling = carry
        ids, rest, found = jax.lax.ppermute(travelling, axes, [(i, (i + 1) % shards) for i in range(shards)])
        return trips - 1, (ids, rest, select(is_here(ids), read(own(state, ids), *rest), found))

    trips = jax.lax.pmax(jnp.where(jnp.all(is_here(ids)), jnp.int32(0), jnp.int32(shards)), axes)
    start = trips, (ids, rest, read(own(state, ids), *rest))
    return jax.lax.while_loop(lambda carry: carry[0] > 0, visit, start)[1][2]


def _me(state: ShardedState) -> jax.Array:
    me: jax.Array = jax.lax.axis_index(state.spread.axes).astype(jnp.uint32)
    return me


def _folded(ring: Ring, ids: jax.Array, shards: int) -> jax.Array:
    """Ids with so few laps that the shard fits beside them.

    The ring's laps are cut into runs of nearly one length, and counted anew in each. A plain remainder would leave a
    short run where the ring's own count wraps, and there a stale id would soon name another item.
    """
    runs = -(-ring.laps // (ring.laps // shards))
    length, longer = divmod(ring.laps, runs)  # the first `longer` runs have one lap more
    if not longer:
        return ids % np.uint32(length * ring.slots)
    long, short = np.uint32((length + 1) * ring.slots), np.uint32(length * ring.slots)
    return jnp.where(ids < long * np.uint32(longer), ids % long, (ids - long * np.uint32(longer)) % short)
