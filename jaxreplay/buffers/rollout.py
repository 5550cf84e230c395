"""On-policy storage: a grid of steps that is filled once, read whole and cleared."""

import dataclasses
import math
from typing import overload

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Settings, Static, check_size, compiled, env_shape
from jaxreplay.base.types import ArrayLike, Data, Example, Key, Leaf, PyTree
from jaxreplay.base.validation import spec_of
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import assemble
from jaxreplay.samplers.uniform import ALIKE
from jaxreplay.states.checks import check_buffer_state
from jaxreplay.states.kinds import FixedSettings, RolloutState
from jaxreplay.storage.cells import Cells
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Place, check_slots
from jaxreplay.writing import rollouts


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

    @overload
    def init(self, example: Leaf) -> RolloutState[jax.Array]: ...
    @overload
    def init(self, example: dict[Key, PyTree]) -> RolloutState[dict[Key, PyTree]]: ...
    @overload
    def init(self, example: Example) -> RolloutState[Example]: ...
    def init(self, example: PyTree) -> RolloutState:
        """An empty state for data like `example`: one step without batch axes, or its `ShapeDtypeStruct`s."""
        return self._init(spec=Static.of(spec_of("example", example)), layout=for_platform())

    def add(self, state: RolloutState[Data], data: PyTree, *, mask: ArrayLike | None = None) -> RolloutState[Data]:
        """Writes one step after each environment's latest, except where `mask` is false."""
        self._check(state)
        return rollouts.add(state, data, mask).apply(state)

    def add_at(
        self, state: RolloutState[Data], data: PyTree, step: ArrayLike, env: ArrayLike | None = None
    ) -> RolloutState[Data]:
        """Writes cells in any order.

        Args:
            state: The buffer's state.
            data: One step for each cell: its leading axes are the shape of the indices.
            step: An int or an integer array.
            env: An int or an array shaped like `step`. With `num_envs`, None means every environment,
                along one more leading axis of the data.
        """
        self._check(state)
        return rollouts.add_at(state, data, step, env).apply(state)

    def get_all(self, state: RolloutState[Data]) -> Batch[Data]:
        """Every cell in its place, `[num_steps]` or `[num_steps, num_envs]`; `valid` where written."""
        self._check(state)
        return _get_all(state)

    def size(self, state: RolloutState) -> jax.Array:
        """How many cells are written."""
        self._check(state)
        return state.count_items()

    def is_full(self, state: RolloutState) -> jax.Array:
        """Whether every cell is written."""
        return self.size(state) == self.num_steps * self._envs

    def dropped(self, state: RolloutState) -> jax.Array:
        """How many cells were left out under a trace, since `init` or `clear`."""
        self._check(state)
        return jnp.copy(state.store.dropped)

    def clear(self, state: RolloutState[Data]) -> RolloutState[Data]:
        """Empties the buffer without rewriting the store."""
        self._check(state)
        return rollouts.clear().apply(state)

    @property
    def _envs(self) -> int:
        return math.prod(env_shape(self.num_envs))

    @property
    def _fixed_settings(self) -> FixedSettings:
        return ("buffer", type(self).__name__), *self._fixed()

    def _init(self, *, spec: Static, layout: Layout) -> RolloutState:
        return RolloutState(Cells.empty(self._envs, self.num_steps, spec.tree(), layout), self._fixed_settings)

    def _check(self, state: RolloutState) -> None:
        check_buffer_state(state, RolloutState, self)


@compiled
def _get_all(state: RolloutState) -> Batch:
    cells, grid = state.store, state.store.ring
    step, env = jnp.indices((grid.rows, grid.num_envs), jnp.int32).reshape(2, grid.rows, *state.env_shape)
    place = Place(step, env, jnp.ones_like(step, bool))
    place = place.only(cells.written.read(place))
    return assemble(grid, ALIKE.chances(grid, place), 1.0).replace(data=cells.table.read(place))
