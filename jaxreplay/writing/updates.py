"""The writes to items that are held, by their ids: `update_priorities` and `overwrite`."""

import jax
import numpy as np

from jaxreplay.base.indices import validate_ids, validate_offsets
from jaxreplay.base.numerics import widen
from jaxreplay.base.settings import compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import as_array, validate_array, validate_mask, validate_part
from jaxreplay.reading.around import at_offsets
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.ring import Place
from jaxreplay.writing.write import NOTHING, Write

_ONE_EACH = "Give one for each id, or with offsets one for each step that they name."


def update_priorities(state: BufferState, ids: ArrayLike, priorities: ArrayLike) -> Write:
    named = validate_ids(ids)
    priorities = validate_array("priorities", gathered(priorities), named.shape, np.float32)
    return Write(_update, (named, priorities)) if named.size and isinstance(state.sampler, Priorities) else NOTHING


def overwrite_entries(state: BufferState, ids: ArrayLike, data: PyTree, mask: ArrayLike | None) -> Write:
    named = validate_ids(ids)
    data = validate_part("data", data, state.store.spec(), named.shape, _ONE_EACH)
    return Write(_overwrite_entries, gathered((named, data, validate_mask(mask, named.shape))))


def overwrite_steps(
    state: BufferState,
    ids: ArrayLike,
    offsets: range | ArrayLike | None,
    mask: ArrayLike | None,
    *,
    action: PyTree,
    reward: ArrayLike | None,
    extras: PyTree,
) -> Write:
    (named, at, mask), spec = _steps_named(ids, offsets, mask), state.store.spec()
    given = {"action": action, "reward": None if reward is None else as_array("reward", reward), "extras": extras}
    fields = {name: validate_part(name, given[name], getattr(spec, name), at.shape, _ONE_EACH) for name in given}
    return Write(_overwrite_steps, gathered((named, at, fields, mask)))


def overwrite_trajectories(
    state: BufferState, ids: ArrayLike, offsets: range | ArrayLike | None, mask: ArrayLike | None, data: PyTree
) -> Write:
    named, at, mask = _steps_named(ids, offsets, mask)
    data = validate_part("data", data, state.store.spec(), at.shape, _ONE_EACH)
    return Write(_overwrite_steps, gathered((named, at, data, mask)))


def _steps_named(
    ids: ArrayLike, offsets: range | ArrayLike | None, mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The three checked. The mask has the shape of the ids or of the offsets."""
    named = validate_ids(ids)
    at = validate_offsets(np.zeros(named.shape, np.int32) if offsets is None else offsets, named.shape)
    by_row = mask is not None and as_array("mask", mask).shape == named.shape
    return named, at, validate_mask(mask, named.shape if by_row else at.shape)


@compiled
def _update(state: BufferState, ids: jax.Array, priorities: jax.Array) -> BufferState:
    assert isinstance(state.sampler, Priorities)
    ring = state.offered
    return state.replace(sampler=state.sampler.update(ring, ring.find(ids), jax.lax.stop_gradient(priorities)))


@compiled
def _overwrite_entries(state: BufferState, ids: jax.Array, data: PyTree, mask: jax.Array) -> BufferState:
    return _overwritten(state, state.first_steps(ids).only(mask), data)


@compiled
def _overwrite_steps(
    state: BufferState, ids: jax.Array, offsets: jax.Array, values: PyTree, mask: jax.Array
) -> BufferState:
    place = at_offsets(state.timeline, state.first_steps(ids), offsets, cross=state.items.rule.crosses)
    return _overwritten(state, place.only(widen(mask, offsets)), values)


def _overwritten(state: BufferState, place: Place, values: PyTree) -> BufferState:
    return state.replace(store=state.store.overwrite(place.last_of_equals(state.store.ring.slot(place)), values))
