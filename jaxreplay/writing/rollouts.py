"""The writes of `RolloutBuffer`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.indices import validate_index
from jaxreplay.base.numerics import first_of_equals
from jaxreplay.base.ordering import read_first
from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import validate, validate_mask
from jaxreplay.states.buffer_states import RolloutState
from jaxreplay.storage.cells import Cells
from jaxreplay.storage.ring import Place
from jaxreplay.writing.write import NoRoom, Write


def add(state: RolloutState, data: PyTree, mask: ArrayLike | None) -> Write:
    return _prepare(state.store, data, None, None, validate_mask(mask, state.env_shape))


def add_to_one(state: RolloutState, data: PyTree, mask: ArrayLike | None, env: int) -> Write:
    step = np.array(state.store.next_step)[env]
    return _prepare(state.store, data, step, np.int32(env), validate_mask(mask, ()))


def add_at(state: RolloutState, data: PyTree, step: ArrayLike, env: ArrayLike | None) -> Write:
    steps = validate_index("step", step)
    if env is None:
        envs: PyTree = np.arange(state.store.table.num_envs, dtype=np.int32).reshape(state.env_shape)
        steps, leading = steps.reshape(steps.shape + (1,) * envs.ndim), steps.shape + envs.shape
    else:
        envs = validate_index("env", env)
        leading = steps.shape or envs.shape
        if envs.shape not in ((), leading):
            raise ValueError(f"env: expected an int or the shape of step, {steps.shape}, got shape {envs.shape}.")
    return _prepare(state.store, data, steps, envs, np.ones(leading, bool))


def clear() -> Write:
    return Write(_clear)


def _prepare(cells: Cells, data: PyTree, step: PyTree, env: PyTree, mask: PyTree) -> Write:
    data, mask = gathered((validate("data", data, cells.spec(), mask.shape), mask))
    if is_concrete(cells, step, env, mask) and is_concrete(found := _find(cells, step, env, mask)):
        step_of, env_of, _, refused = jax.device_get(found)
        if refused.any():
            at = refused.argmax()
            raise NoRoom(
                f"The cell at step {step_of[at]}, env {env_of[at]} is written already or outside the "
                f"{cells.table.rows} steps of {cells.table.num_envs} environments. A rollout never overwrites: "
                "clear it first."
            )
    return Write(_fill, (data, step, env, mask))


@compiled
def _find(
    cells: Cells, step: jax.Array | None, env: jax.Array | None, mask: jax.Array
) -> tuple[jax.Array, jax.Array, Place, jax.Array]:
    """The steps, environments and places of the cells to write, and which writes are refused, each as a flat array.

    Without `step`, each environment writes its next cell.
    """
    grid, asked = cells.ring, mask.ravel()
    if step is None or env is None:
        free = cells.next_step < grid.rows
        place = Place(jnp.where(free, cells.next_step, 0), grid.envs, asked & free)
        return cells.next_step, grid.envs, place, asked & ~free
    step, env = (jnp.broadcast_to(index, mask.shape).ravel() for index in (step, env))
    inside = asked & (step >= 0) & (step < grid.rows) & (env >= 0) & (env < grid.num_envs)
    place = Place(jnp.where(inside, step, 0), jnp.where(inside, env, 0), inside)
    taken, row = read_first(lambda row: cells.written.read(place._replace(row=row)), place.row, (cells, place))
    place = Place(row, place.env, inside & ~taken & first_of_equals(jnp.where(inside, grid.slot(place), -1)))
    return step, env, place, asked & ~place.valid


@compiled
def _fill(
    state: RolloutState, data: PyTree, step: jax.Array | None, env: jax.Array | None, mask: jax.Array
) -> RolloutState:
    if not mask.size:
        return state
    _, _, place, refused = _find(state.store, step, env, mask)
    data = jax.tree.map(lambda leaf: leaf.reshape(mask.size, *leaf.shape[mask.ndim :]), data)
    return state.replace(store=state.store.write(place, data, refused))


@compiled
def _clear(state: RolloutState) -> RolloutState:
    return state.replace(store=state.store.clear())
