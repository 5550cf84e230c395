"""One device's rows of a batch, with the probabilities and weights of the whole. All of this runs on that device.

A row is drawn with chance `q = p / D`, where `p = m / M` is its item's share of its shard's mass. One buffer would draw
it with a chance `P` in proportion to `m`. So its weight `P / q * P ** -beta` is in proportion to `M * m ** -beta`, and
the shards need to tell each other only their largest.
"""

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import Count, Shape
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.samplers.base import Chances
from jaxreplay.sharded import shard_ids
from jaxreplay.states.sharded_states import ShardedState
from jaxreplay.storage.ring import Ring

_NO_LOG = -1e30  # of a weight of 0. A difference of two infinities would set off JAX's debugging tools


def size(state: ShardedState) -> jax.Array:
    """Of all shards together."""
    total: jax.Array = jax.lax.psum(state.offered.size, state.spread.axes)
    return total


def supply(state: ShardedState, recent: Count | None) -> tuple[jax.Array, jax.Array, jax.Array]:
    """How many items there are, and the most and the fewest that any shard's draw chooses among."""
    drawable = state.drawable(_recent(state, recent))
    return size(state), jax.lax.pmax(drawable, state.spread.axes), jax.lax.pmin(drawable, state.spread.axes)


def draw(
    state: ShardedState,
    buffer: Buffer,
    key: jax.Array,
    beta: Scalar | None,
    recent: Count | None,
    *,
    shape: Shape,
    replace: bool,
) -> Batch:
    """`shape` is that of this device's rows."""
    ring, axes = _recent(state, recent), state.spread.axes
    # Without replacement, no rows are better than those of the fuller shards alone, which no weight could make fair.
    has_some = state.drawable(ring) > 0 if replace else jax.lax.pmin(state.drawable(ring), axes) >= shape[-1]
    enough = has_some & (size(state) >= jnp.asarray(buffer.min_size, jnp.int32))
    chances = choices.drawn(state, ring, jax.random.fold_in(key, jax.lax.axis_index(axes)), shape, replace, enough)
    return _normalized(state, _rows(buffer, state, ring, chances, beta), -1)


def look_up(state: ShardedState, buffer: Buffer, ids: jax.Array) -> Batch:
    def rows(ids: jax.Array) -> Batch:
        ring = state.offered
        return _rows(buffer, state, ring, state.sampler.chances(ring, ring.find(ids)), None)

    return _normalized(state, shard_ids.read_anywhere(state, rows, ids), None)


def _recent(state: ShardedState, recent: Count | None) -> Ring:
    if recent is not None and not state.env_shape:  # it counts over all shards, and the last has the newest entry
        each, more = jnp.divmod(jnp.asarray(recent, jnp.int32), state.spread.count)
        recent = jnp.where(jax.lax.axis_index(state.spread.axes) >= state.spread.count - more, each + 1, each)
    return choices.newest_only(state.offered, recent)


def _rows(buffer: Buffer, state: ShardedState, ring: Ring, chances: Chances, beta: Scalar | None) -> Batch:
    """The batch, but that `weights` has their logarithms, before they are normalized."""
    assert chances.log_total is not None
    drawable = chances.place.valid & (chances.log_probabilities > -jnp.inf)
    log_masses = jnp.where(drawable, chances.log_probabilities + chances.log_total, 0)
    logs = chances.log_total - jnp.asarray(buffer.sampler._beta(beta), jnp.float32) * log_masses
    batch = choices.assemble(ring, chances, 1.0)
    batch = batch.replace(
        ids=shard_ids.shared(state, batch.ids),
        probabilities=batch.probabilities / state.spread.count,
        weights=jnp.where(drawable, logs, _NO_LOG),
    )
    read: Batch = buffer._read(state, choices.Chosen(batch, state.items.first_step(chances.place)))
    return read


def _normalized(state: ShardedState, batch: Batch, axis: int | None) -> Batch:
    logs = batch.weights
    largest = jax.lax.pmax(jnp.max(logs, axis, keepdims=True, initial=_NO_LOG), state.spread.axes)
    return batch.replace(weights=jnp.where(logs > _NO_LOG, jnp.exp(jnp.where(logs < largest, logs - largest, 0)), 0))
