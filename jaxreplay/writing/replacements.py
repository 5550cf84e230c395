"""The writes of `Reservoir` and `RankedBuffer`, which choose the entry that gives way."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.numerics import count_true, running_count
from jaxreplay.base.settings import Scalar, compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import leading_shape, validate, validate_array, validate_mask
from jaxreplay.samplers.integers import below_long
from jaxreplay.samplers.ranking import Odds
from jaxreplay.states.slot_states import RankedState, ReservoirState, SlotState
from jaxreplay.storage.store import Noted
from jaxreplay.writing.write import NOTHING, Append, Write

_ONE_EACH = "Give one score for each entry."


def two_words(key_data: PyTree) -> PyTree:
    """What `add_by_chance` takes of a PRNG key, whose kind decides how many words it has."""
    return key_data[np.arange(2) % len(key_data)]


def add_by_chance(state: ReservoirState, entries: Noted, mask: ArrayLike | None) -> Append:
    """The note is from `two_words`. Each row carries it, so that `Stateful` can join the rows of several calls."""
    data, chosen = _entries(state, entries.data, mask)
    key = (np if isinstance(entries.note, np.ndarray) else jnp).broadcast_to(entries.note, (*chosen.shape, 2))
    return Append(_add_by_chance, (Noted(data, key), chosen, None))


def add_by_score(
    state: RankedState, entries: Noted, mask: ArrayLike | None, temperature: Scalar, staleness: Scalar
) -> Write:
    data, chosen = _entries(state, entries.data, mask)
    scores = validate_array("scores", gathered(entries.note), chosen.shape, np.float32, _ONE_EACH)
    settings = [x if isinstance(x, jax.Array) else np.float32(x) for x in (temperature, staleness)]
    return Write(_add_by_score, (data, chosen, scores, *settings))


def update_scores(ids: ArrayLike, scores: ArrayLike) -> Write:
    named = validate_ids(ids)
    scores = validate_array("scores", gathered(scores), named.shape, np.float32, _ONE_EACH)
    return Write(_update_scores, (named, scores)) if named.size else NOTHING


def clear() -> Write:
    return Write(_clear)


def _entries(state: SlotState, data: PyTree, mask: ArrayLike | None) -> tuple[PyTree, jax.Array]:
    (data, mask), spec = gathered((data, mask)), state.store.spec()
    leading = leading_shape("data", data, spec)
    return validate("data", data, spec, leading), validate_mask(mask, leading)


def _in_a_row(entries: PyTree, mask: jax.Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.reshape(mask.size, *leaf.shape[mask.ndim :]), (entries, mask))


@compiled
def _add_by_chance(state: ReservoirState, entries: Noted, mask: jax.Array, _priorities: PyTree) -> ReservoirState:
    """Algorithm R (Vitter, 1985): the n-th entry draws a number below n, and takes that slot if there is one."""
    if not mask.size:
        return state
    (data, keys), mask = _in_a_row(entries, mask)
    store, (free, fits) = state.store, state.store.free_slots(mask)
    drawn = below_long(keys, state.clock.plus(running_count(mask)))
    store = store.write(jnp.where(fits, free, drawn), fits | (mask & (drawn < store.capacity)), data)
    return state.replace(store=store, clock=state.clock.plus(count_true(mask)))


@compiled
def _add_by_score(
    state: RankedState, data: PyTree, mask: jax.Array, scores: jax.Array, temperature: Scalar, staleness: Scalar
) -> RankedState:
    if not mask.size:
        return state
    (data, scores), mask = _in_a_row((data, scores), mask)
    offered, scores = _numbers(mask, scores)
    (free, fits), odds = state.store.free_slots(offered), jax.lax.stop_gradient(Odds.of(temperature, staleness))
    stamps, count = state.clock.plus(running_count(offered)), state.count_items() + count_true(fits)
    ranking = state.ranking.rescored(free, fits, scores, stamps, count)
    ranking, won = ranking.challenged(odds, state.clock, offered, offered & ~fits, scores)
    store = state.store.write(jnp.where(fits, free, won), fits | (won >= 0), data)
    return state.replace(store=store, clock=state.clock.plus(count_true(offered)), ranking=ranking)


@compiled
def _update_scores(state: RankedState, ids: jax.Array, scores: jax.Array) -> RankedState:
    place = state.store.find(ids.ravel())
    rescored, scores = _numbers(place.valid, scores.ravel())
    position, last = state.ranking.position_of(place.row), place.only(rescored).last_of_equals(place.row).valid
    stamps = state.clock.plus(running_count(rescored))
    ranking = state.ranking.rescored(position, last, scores, stamps, state.count_items())
    return state.replace(clock=state.clock.plus(count_true(rescored)), ranking=ranking)


def _numbers(mask: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mask without the scores that are NaN, and the scores with 0 for those."""
    mask &= ~jnp.isnan(scores)
    return mask, jnp.where(mask, jax.lax.stop_gradient(scores), 0)


@compiled
def _clear(state: SlotState) -> SlotState:
    return state.cleared()
