"""Choosing items, and describing the chosen ones in a `Batch` that has no data yet."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay.base.ordering import computed_once
from jaxreplay.base.settings import Scalar, check_choice, check_count, check_number, check_size, compiled, is_concrete
from jaxreplay.base.types import AxisName, Count, Shape
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.samplers.base import Chances
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.states.slot_states import SlotState
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.slots import Slots

_NO_LOG = 1e30  # a difference of two infinities would set off JAX's debugging tools


class Chosen(NamedTuple):
    batch: Batch
    start: Place  # each item's first step


def draw(
    state: BufferState,
    key: jax.Array,
    shape: Shape,
    *,
    min_size: Count,
    beta: Scalar,
    replace: bool,
    recent: Count | None,
    axis_name: AxisName,
) -> Chosen:
    ring = newest_only(state.offered, recent)
    enough = has_min_size(state, min_size) & (state.drawable(ring) >= (1 if replace else shape[-1]))
    chances = drawn(state, ring, key, shape, replace, enough)
    return Chosen(assemble(ring, chances, beta, -1, axis_name), state.items.first_step(chances.place))


def drawn(state: BufferState, ring: Ring, key: jax.Array, shape: Shape, replace: bool, enough: jax.Array) -> Chances:
    """Draws among the items of `ring`. Unless there is `enough`, no place is valid."""
    return state.sampler.chances(ring, computed_once(state.sampler.draw(ring, key, shape, replace).only(enough)))


def look_up(state: BufferState, item: Place, beta: Scalar) -> Chosen:
    """Items that were named rather than drawn. Their weights are normalized over them all."""
    chances = state.sampler.chances(state.offered, item)
    return Chosen(assemble(state.offered, chances, beta), state.items.first_step(chances.place))


def assemble(
    ring: Ring | Slots, chances: Chances, beta: Scalar, axes: int | None = None, axis_name: AxisName = None
) -> Batch:
    """A batch whose weights are normalized over `axes` (None: all of them) and the shards of `axis_name`."""
    place, probabilities, logs, priorities, _ = chances
    drawable = place.valid & (logs > -jnp.inf)
    if logs.ndim or axis_name is not None:
        logs = jnp.where(drawable if logs.ndim else drawable.any(), logs, _NO_LOG)
    rarest = jnp.min(logs, axes, keepdims=True, initial=_NO_LOG) if logs.ndim else logs
    if axis_name is not None:
        rarest = jax.lax.pmin(rarest, axis_name)
        probabilities = probabilities / jax.lax.axis_size(axis_name)
    weights = jnp.exp(jnp.asarray(beta, jnp.float32) * jnp.where(logs > rarest, rarest - logs, 0))
    return Batch(
        data=None,
        ids=ring.ids(place),
        probabilities=jnp.where(drawable, probabilities, 0),
        weights=jnp.where(drawable, weights, 0),
        priorities=jnp.where(place.valid, priorities, 0),
        valid=place.valid,
    )


def newest_only(ring: Ring, recent: Count | None) -> Ring:
    return ring if recent is None else ring.keeping(jnp.maximum(jnp.asarray(recent, jnp.int32), 0))


@compiled
def has_min_size(state: BufferState | SlotState, min_size: Count) -> jax.Array:
    return state.offered.size >= jnp.asarray(min_size, jnp.int32)


def check_min_size(min_size: Count, most_offered: int) -> None:
    check_count("min_size", min_size)
    if is_concrete(min_size) and int(min_size) > most_offered:
        raise ValueError(
            f"min_size: expected at most {most_offered}, the items that this capacity can hold, got "
            f"{min_size}. The buffer could never be sampled."
        )


def check_draw(batch_size: int | tuple[int, int], beta: Scalar | None, replace: bool) -> Shape:
    """Checks the options that every `sample` has, and gives the batch's shape."""
    shape = batch_shape(batch_size)
    check_choice("replace", replace, (True, False))
    if beta is not None:
        check_number("beta", beta, 0, ends="[)")
    return shape


def batch_shape(batch_size: int | tuple[int, int]) -> Shape:
    shape = tuple(batch_size) if isinstance(batch_size, tuple | list) else (batch_size,)
    if len(shape) not in (1, 2):
        raise ValueError(f"batch_size: expected an int or (num_batches, batch_size), got {batch_size!r}.")
    for size in shape:
        check_size("batch_size", size)
    return tuple(map(int, shape))


def require_enough(state: BufferState | SlotState, min_size: Count, recent: Count | None, needed: int) -> None:
    """Checks `recent`, and raises `NotEnoughData` if the counts are concrete and too low."""
    if recent is not None:
        check_count("recent", recent)
    if not is_concrete(state, min_size) or not is_concrete(supply := _supply(state, recent)):
        return
    size, drawable = map(int, supply)
    require_supply(size, drawable, min_size, needed, is_full=size < int(min_size) and bool(state.store.is_full()))


def require_supply(size: int, drawable: int, min_size: Count, needed: int, *, is_full: bool = False) -> None:
    if size < int(min_size):
        remedy = "Add more steps, or ask can_sample first."
        if is_full:
            remedy += " It is full, so min_size may be out of reach: that counts items, and capacity steps."
        raise NotEnoughData(f"The buffer offers {size} items and sampling needs {min_size} (min_size). {remedy}")
    if needed and not drawable:
        raise NotEnoughData(
            f"Of the buffer's {size} items 0 have a positive priority, and sampling needs 1. Use epsilon > 0."
        )
    if drawable < needed:
        raise NotEnoughData(f"There are {drawable} items to draw from, and a batch without replacement needs {needed}.")


@compiled
def _supply(state: BufferState | SlotState, recent: Count | None) -> tuple[jax.Array, jax.Array]:
    """How many items there are, and how many of them a draw chooses among."""
    return state.offered.size, state.drawable(newest_only(state.offered, recent))
