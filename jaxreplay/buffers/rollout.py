"""On-policy storage: a grid of steps that is filled once, read whole and cleared."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.buffers.batch import Batch, assemble
from jaxreplay.buffers.state import FixedSettings, check_buffer_state, describe_state
from jaxreplay.loops import read_first
from jaxreplay.node import Node, static
from jaxreplay.numerics import count_true, saturating_add
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.settings import Settings, check_size, compiled, env_shape, is_concrete
from jaxreplay.storage.ring import Place, Ring, check_slots
from jaxreplay.storage.table import Table
from jaxreplay.validation import PyTree, Shape, as_array, spec_of, validate, validate_mask


class RolloutState(Node):
    """What a `RolloutBuffer` holds. Its fields are private: read it through the buffer's methods."""

    table: Table
    written: Table  # one flag for each cell
    count: jax.Array  # [E], written cells
    next_step: jax.Array  # [E], the step after the latest written one
    dropped: jax.Array  # []
    settings: FixedSettings = static()

    @property
    def _batch_shape(self) -> Shape:
        """The leading axes that `vmap` added."""
        return tuple(self.dropped.shape)

    def _size(self) -> jax.Array:
        return jnp.sum(self.count, -1, jnp.int32)

    def _spec(self) -> PyTree:
        return self.table.spec()

    def __repr__(self) -> str:
        return describe_state(self)


@dataclasses.dataclass(frozen=True)
class RolloutBuffer(Settings):
    """A grid of `num_steps` cells for each environment, each holding one step of any pytree.

    It never overwrites. A cell that is written already or out of range raises `ValueError` when
    concrete. Under a trace it is left out, and counted in `dropped`.

    Attributes:
        num_steps: The steps of a rollout.
        num_envs: The size of the data's leading axis, or None for one environment and no such axis.

    Examples:
        >>> buffer = RolloutBuffer(3, num_envs=2)
        >>> state = buffer.add(buffer.init(0), jnp.array([1, 2]))
        >>> state = buffer.add_at(state, 9, step=2, env=1)
        >>> buffer.get_all(state).data.tolist()
        [[1, 2], [0, 0], [0, 9]]
    """

    num_steps: int
    _: dataclasses.KW_ONLY
    num_envs: int | None = None

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("num_steps", self.num_steps)
        check_slots("num_steps", self.num_steps * self._envs)

    def init(self, example: PyTree) -> RolloutState:
        """An empty state for data like `example`: one step without batch axes, or its `ShapeDtypeStruct`s."""
        table = Table.empty(self._grid(), spec_of("example", example))
        written = Table.empty(self._grid(), jax.ShapeDtypeStruct((), np.dtype(bool)))
        count, next_step = jnp.zeros(self._envs, jnp.int32), jnp.zeros(self._envs, jnp.int32)
        return RolloutState(table, written, count, next_step, jnp.zeros((), jnp.int32), self._fixed_settings)

    def add(self, state: RolloutState, data: PyTree, *, mask: Any = None) -> RolloutState:
        """Writes one step after each environment's latest, except where `mask` is false."""
        return self._write(state, *self._accept(state, data, mask))

    def add_at(self, state: RolloutState, data: PyTree, step: Any, env: Any = None) -> RolloutState:
        """Writes cells in any order.

        Args:
            state: The buffer's state.
            data: One step for each cell: its leading axes are the shape of the indices.
            step: An int or an integer array.
            env: An int or an array shaped like `step`. With `num_envs`, None means every environment,
                along one more leading axis of the data.
        """
        return self._write(state, *self._accept_at(state, data, step, env))

    def get_all(self, state: RolloutState) -> Batch:
        """Every cell in its place, `[num_steps]` or `[num_steps, num_envs]`; `valid` where written."""
        self._check(state)
        return self._get_all(state)

    def size(self, state: RolloutState) -> jax.Array:
        """How many cells are written."""
        self._check(state)
        return state._size()

    def is_full(self, state: RolloutState) -> jax.Array:
        """Whether every cell is written."""
        return self.size(state) == self.num_steps * self._envs

    def dropped(self, state: RolloutState) -> jax.Array:
        """How many cells were left out under a trace, since `init` or `clear`."""
        self._check(state)
        return jnp.copy(state.dropped)

    def clear(self, state: RolloutState) -> RolloutState:
        """Empties the buffer without rewriting the store."""
        self._check(state)
        return _cleared(state)

    @property
    def _env_shape(self) -> Shape:
        return env_shape(self.num_envs)

    @property
    def _envs(self) -> int:
        return math.prod(self._env_shape)

    @property
    def _fixed_settings(self) -> FixedSettings:
        return ("buffer", type(self).__name__), *self._static()

    def _grid(self) -> Ring:
        """A ring that never turns: it only gives the cells their slots and ids."""
        return Ring.empty(self._envs, self.num_steps)

    def _check(self, state: RolloutState) -> None:
        check_buffer_state(state, RolloutState, self._fixed_settings)

    def _accept(self, state: RolloutState, data: PyTree, mask: Any) -> tuple[PyTree, Any, Any, Any]:
        """The checked arguments of `_write` for `add`."""
        self._check(state)
        mask = validate_mask(mask, self._env_shape)
        return self._accept_cells(state, data, None, None, mask)

    def _accept_at(self, state: RolloutState, data: PyTree, step: Any, env: Any) -> tuple[PyTree, Any, Any, Any]:
        """The checked arguments of `_write` for `add_at`."""
        self._check(state)
        step = _as_index("step", step)
        if env is None:
            env = np.arange(self._envs, dtype=np.int32).reshape(self._env_shape)
            step, leading = step.reshape(step.shape + (1,) * env.ndim), step.shape + env.shape
        else:
            env = _as_index("env", env)
            leading = step.shape or env.shape
            if env.shape not in ((), leading):
                raise ValueError(f"env: expected an int or the shape of step, {step.shape}, got shape {env.shape}.")
        return self._accept_cells(state, data, step, env, np.ones(leading, bool))

    def _accept_cells(
        self, state: RolloutState, data: PyTree, step: Any, env: Any, mask: Any
    ) -> tuple[PyTree, Any, Any, Any]:
        data = validate("data", data, state._spec(), mask.shape)
        if is_concrete(state, step, env, mask) and is_concrete(cells := self._cells(state, step, env, mask)):
            step_of, env_of, _, refused = jax.device_get(cells)
            if refused.any():
                at = refused.argmax()
                raise ValueError(
                    f"The cell at step {step_of[at]}, env {env_of[at]} is written already or outside the "
                    f"{self.num_steps} steps of {self._envs} environments. A rollout never overwrites: clear it first."
                )
        return data, step, env, mask

    @compiled
    def _cells(
        self, state: RolloutState, step: jax.Array | None, env: jax.Array | None, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array, Place, jax.Array]:
        """Flat: the cells' steps and environments, their places, and which are refused. No `step` means the next."""
        grid, asked = self._grid(), mask.ravel()
        if step is None or env is None:
            free = state.next_step < grid.rows
            place = Place(jnp.where(free, state.next_step, 0), grid.envs, asked & free)
            return state.next_step, grid.envs, place, asked & ~free
        step, env = (jnp.broadcast_to(index, mask.shape).ravel() for index in (step, env))
        inside = (step >= 0) & (step < grid.rows) & (env >= 0) & (env < self._envs)
        place = Place(jnp.where(inside, step, 0), jnp.where(inside, env, 0), inside)
        taken, row = read_first(
            lambda row: state.written.read(grid.index(place._replace(row=row))), place.row, (state, place)
        )
        place = Place(row, place.env, inside & ~taken & _first_of_equals(jnp.where(inside, grid.slot(place), -1)))
        return step, env, place, ~place.valid

    @compiled
    def _write(
        self, state: RolloutState, data: PyTree, step: jax.Array | None, env: jax.Array | None, mask: jax.Array
    ) -> RolloutState:
        if not mask.size:
            return state
        grid, (_, _, place, refused) = self._grid(), self._cells(state, step, env, mask)
        data = jax.tree.map(lambda leaf: leaf.reshape(mask.size, *leaf.shape[mask.ndim :]), data)
        return state.replace(
            table=state.table.write(grid.index(place), data),
            written=state.written.write(grid.index(place), place.valid),
            count=state.count.at[place.env].add(place.valid.astype(jnp.int32)),
            next_step=state.next_step.at[place.env].max(jnp.where(place.valid, place.row + 1, 0)),
            dropped=saturating_add(state.dropped, count_true(refused)),
        )

    @compiled
    def _get_all(self, state: RolloutState) -> Batch:
        grid = self._grid().replace(count=state.count)
        step, env = jnp.indices((grid.rows, self._envs), jnp.int32).reshape(2, grid.rows, *self._env_shape)
        place = Place(step, env, jnp.ones_like(step, bool))
        place = place.only(state.written.read(grid.index(place)))
        return assemble(state.table.read(grid.index(place)), grid, Uniform()._chances(None, grid, place), 1.0, None)


@compiled
def _cleared(state: RolloutState) -> RolloutState:
    counters: RolloutState = jax.tree.map(jnp.zeros_like, state.replace(table=None))
    return counters.replace(table=state.table)


def _as_index(name: str, index: Any) -> Any:
    index = as_array(name, index)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(f"{name}: expected an int or an integer array, got dtype {index.dtype}.")
    if index.dtype.itemsize > 4:  # so that an index beyond int32 stays out of range
        index = index.clip(None, 2**31 - 1).astype(jnp.int64).clip(-(2**31))
    return index.astype(jnp.int32)


def _first_of_equals(values: jax.Array) -> jax.Array:
    order = jnp.argsort(values, stable=True)
    repeated = (values[order] == jnp.roll(values[order], 1)) & (jnp.arange(len(values)) > 0)
    return jnp.zeros_like(repeated).at[order].set(~repeated)
