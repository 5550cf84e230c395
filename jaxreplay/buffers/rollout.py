"""On-policy storage: a grid of steps that is filled once, read whole and cleared."""

import dataclasses
import math
from typing import overload

import jax
import jax.numpy as jnp

from jaxreplay.base.settings import Static, check_size, compiled
from jaxreplay.base.types import ArrayLike, Data, DictKey, Example, Leaf, PyTree
from jaxreplay.base.validation import spec_of
from jaxreplay.buffers.any_buffer import AnyBuffer
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import assemble
from jaxreplay.samplers.uniform import ALIKE
from jaxreplay.states.buffer_states import RolloutState
from jaxreplay.storage.cells import Cells
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Place, check_slots
from jaxreplay.writing import rollouts
from jaxreplay.writing.write import Write


@dataclasses.dataclass(frozen=True)
class RolloutBuffer(AnyBuffer):
    """Collects one rollout for an on-policy agent such as PPO, to be read whole and then cleared.

    It is a grid of `num_steps` *cells* for each environment, and each cell holds one step of any pytree. It never
    overwrites. Writing a cell that is written already or out of range raises `ValueError` when the call is concrete.
    Under a trace that step is left out, and counted in `dropped`.

    Attributes:
        num_steps: How many steps each environment takes in a rollout.
        num_envs: The size of the leading axis that `add` takes, or None for one environment and no such axis.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> buffer = jxr.RolloutBuffer(3, num_envs=2)
        >>> state = buffer.add(buffer.init(0), np.array([1, 2]))
        >>> state = buffer.add_at(state, 9, step=2, env=1)
        >>> buffer.get_all(state).data.tolist()
        [[1, 2], [0, 0], [0, 9]]
    """

    num_steps: int
    _: dataclasses.KW_ONLY
    num_envs: int | None = None

    _state_type = RolloutState

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("num_steps", self.num_steps)
        check_slots("num_steps", self.num_steps * self._envs)

    @overload
    def init(self, example: Leaf) -> RolloutState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> RolloutState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> RolloutState[Example]: ...
    def init(self, example: PyTree) -> RolloutState:
        """Makes an empty state, with a cell for each step of each environment.

        Args:
            example: One step of one environment, which is any pytree of arrays without batch axes. Only the shapes and
                dtypes are used, so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(spec_of("example", example)), layout=for_platform())

    def add(self, state: RolloutState[Data], data: PyTree, *, mask: ArrayLike | None = None) -> RolloutState[Data]:
        """Writes one step after each environment's latest, and returns the new state.

        Args:
            state: The buffer's state.
            data: A pytree like the example. If the buffer has `num_envs`, every leaf has a leading axis `[num_envs]`.
            mask: Bools `[num_envs]`, or a scalar without `num_envs`, false for an environment that did not step.
        """
        self._check(state)
        return self._prepare_add(state, data, mask, None, many=False).apply(state)

    def add_at(
        self, state: RolloutState[Data], data: PyTree, step: ArrayLike, env: ArrayLike | None = None
    ) -> RolloutState[Data]:
        """Writes the cells that `step` and `env` name, in any order, and returns the new state.

        Args:
            state: The buffer's state.
            data: One step for each cell. Its leaves start with the axes `[*B]` of the indices, which are none if both
                are ints.
            step: Each cell's place in time, as an int or an integer array `[*B]`.
            env: Each cell's environment, as an int or an integer array `[*B]`. In a buffer with `num_envs`, None means
                every environment, and the leaves of `data` then start with `[*B, num_envs]`.
        """
        self._check(state)
        return rollouts.add_at(state, data, step, env).apply(state)

    def get_all(self, state: RolloutState[Data]) -> Batch[Data]:
        """Reads the whole rollout, with every cell in its place.

        Returns:
            A `Batch` whose leaves start with the axes `[num_steps]`, or `[num_steps, num_envs]` if the buffer has
                `num_envs`. A cell that has not been written is zero and not `valid`.
        """
        self._check(state)
        return _get_all(state)

    def size(self, state: RolloutState) -> jax.Array:
        """Returns how many cells are written over all environments, as an int32 scalar."""
        self._check(state)
        return state.count_items()

    def is_full(self, state: RolloutState) -> jax.Array:
        """Returns whether every cell is written, as a bool scalar."""
        return self.size(state) == self.num_steps * self._envs

    def dropped(self, state: RolloutState) -> jax.Array:
        """Returns how many steps were left out under a trace since `init` or `clear`, as an int32 scalar."""
        self._check(state)
        return jnp.copy(state.store.dropped)

    def clear(self, state: RolloutState[Data]) -> RolloutState[Data]:
        """Returns the state emptied, without rewriting the stored data."""
        self._check(state)
        return self._prepare_clear().apply(state)

    @property
    def _envs(self) -> int:
        return math.prod(self._env_shape)

    def _prepare_add(
        self, state: RolloutState, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        self._refuse_priorities(priorities)
        return rollouts.add(state, data, mask)

    def _prepare_clear(self) -> Write:
        return rollouts.clear()

    def _init(self, *, spec: Static, layout: Layout) -> RolloutState:
        return RolloutState(Cells.empty(self._envs, self.num_steps, spec.tree(), layout), self._fixed_settings)


@compiled
def _get_all(state: RolloutState) -> Batch:
    cells, grid = state.store, state.store.ring
    step, env = jnp.indices((grid.rows, grid.num_envs), jnp.int32).reshape(2, grid.rows, *state.env_shape)
    place = Place(step, env, jnp.ones_like(step, bool))
    place = place.only(cells.written.read(place))
    return assemble(grid, ALIKE.chances(grid, place), 1.0).replace(data=cells.table.read(place))
