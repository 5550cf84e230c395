"""The private half of `Buffer`: what each kind must supply, and how its store, items and sampler work together."""

import abc
from typing import Any, Generic

import jax
from typing_extensions import TypeVar

from jaxreplay.base.settings import Scalar, Static, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Count, PyTree, Shape
from jaxreplay.buffers import choices
from jaxreplay.buffers.any_buffer import AnyBuffer
from jaxreplay.buffers.batch import Batch
from jaxreplay.items.offers import Items
from jaxreplay.items.rule import Rule
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.buffer_states import BufferState, FixedSettings
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.store import RingStore
from jaxreplay.writing import appends, updates
from jaxreplay.writing.write import Write

BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Any)


class SamplingBuffer(AnyBuffer, Generic[BatchT], leaves=("sampler", "min_size")):
    """A kind of buffer supplies `_rule`, `_init` and `_read`."""

    capacity: int
    sampler: Sampler
    min_size: Count

    _state_type = BufferState

    @property
    @abc.abstractmethod
    def _rule(self) -> Rule:
        """Which items the steps make."""

    @abc.abstractmethod
    def _init(self, *, spec: Static, layout: Layout) -> BufferState:
        """An empty state for checked data."""

    @abc.abstractmethod
    def _read(self, state: BufferState, chosen: choices.Chosen) -> BatchT:
        """The batch with the chosen items' data, and whatever else it has."""

    def _prepare_add(
        self, state: BufferState, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        return appends.add(state, data, mask, priorities, many=many)

    def _prepare_update(self, state: BufferState, ids: ArrayLike, priorities: ArrayLike) -> Write:
        return updates.update_priorities(state, ids, priorities)

    def _prepare_clear(self) -> Write:
        return appends.clear()

    @property
    def _add_reads_state(self) -> bool:
        return self._rule.splits  # whether an episode grows too long depends on how long it is already

    @property
    def _keeps_priorities(self) -> bool:
        return type(self.sampler) is not Uniform

    # A compiled method takes the buffer as a pytree, so it compiles once for all values of traceable settings.

    @compiled
    def _sample(
        self,
        state: BufferState,
        key: jax.Array,
        beta: Scalar | None,
        recent: Count | None,
        *,
        shape: Shape,
        replace: bool,
        axis_name: AxisName,
    ) -> BatchT:
        beta = self.sampler._beta(beta)
        chosen = choices.draw(
            state, key, shape, min_size=self.min_size, beta=beta, replace=replace, recent=recent, axis_name=axis_name
        )
        return self._read(state, chosen)

    @compiled
    def _get(self, state: BufferState, ids: jax.Array) -> BatchT:
        return self._read(state, choices.look_up(state, state.offered.find(ids), self.sampler._beta(None)))

    @compiled
    def _newest(self, state: BufferState, *, n: int) -> BatchT:
        items = by_env(state, state.offered.keeping(n).first(n))
        return self._read(state, choices.look_up(state, items, self.sampler._beta(None)))

    def _state_around(self, store: RingStore, layout: Layout) -> BufferState:
        items = Items.empty(self._rule, store.ring, layout)
        sampler = self.sampler._init(items.ring(store.ring), self._rule.most_pending)
        return BufferState(store, self._fixed_settings, items, sampler)

    @property
    def _fixed_settings(self) -> FixedSettings:
        return *super()._fixed_settings, ("sampler", type(self.sampler).__name__), *self.sampler._fixed()

    def _check(self, state: BufferState) -> None:
        super()._check(state)
        self.sampler._check_state(state.sampler)

    def _check_draw(
        self, batch_size: int | tuple[int, int], beta: Scalar | None, replace: bool, recent: Count | None
    ) -> Shape:
        """Checks the options of `sample`, and gives the batch's shape."""
        shape = choices.check_draw(batch_size, beta, replace)
        self.sampler._check_options(replace, recent)
        return shape

    def _check_sampling(self, most_offered: int) -> None:
        """Checks the settings that all buffers share, given how many items the capacity can hold."""
        choices.check_min_size(self.min_size, most_offered)
        if not isinstance(self.sampler, Sampler):
            raise TypeError(f"sampler: expected Uniform() or Prioritized(...), got {self.sampler!r}.")


def by_env(state: BufferState, rows: PyTree) -> PyTree:
    """Drops the second axis of `[n, E]` leaves for a buffer without `num_envs`."""
    return rows if state.env_shape else jax.tree.map(lambda leaf: leaf[:, 0], rows)
