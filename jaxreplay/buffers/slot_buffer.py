"""What `Reservoir` and `RankedBuffer` share: every read."""

import abc
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import Scalar, check_size, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, Shape
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import choices
from jaxreplay.buffers.any_buffer import AnyBuffer
from jaxreplay.buffers.batch import Batch
from jaxreplay.samplers.base import Chances
from jaxreplay.states.slot_states import SlotState
from jaxreplay.storage.ring import Place, check_slots
from jaxreplay.writing import replacements
from jaxreplay.writing.write import Write

StateT = TypeVar("StateT", bound=SlotState)


class SlotBuffer(AnyBuffer, leaves=("min_size",)):
    """A buffer of entries in `Slots`. Each kind supplies its `add`, `_draw` and `_chances`."""

    capacity: int
    min_size: Count

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("capacity", self.capacity)
        check_slots("capacity", self.capacity)
        choices.check_min_size(self.min_size, self.capacity)

    def sample(
        self,
        state: SlotState[Data],
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: Count | None = None,
        axis_name: AxisName = None,
    ) -> Batch[Data]:
        """Draws a random batch, as [`Buffer.sample`][jaxreplay.Buffer.sample] does.

        `beta` is ignored, and `recent` is refused. Only a `Reservoir` takes `replace=False`.
        """
        self._check(state)
        shape = self._check_draw(batch_size, beta, replace, recent)
        check_key(key)
        choices.require_enough(state, self.min_size, None, 1 if replace else shape[-1])
        return self._sample(state, key, shape=shape, replace=replace, axis_name=axis_name)

    def get(self, state: SlotState[Data], ids: ArrayLike) -> Batch[Data]:
        """Reads the entries that `ids` `[*B]` name, as a batch of `[*B]`. A replaced one's row is not `valid`.

        The id of a replaced entry names nothing until its slot has been written `2^32 / capacity` more times.
        """
        self._check(state)
        return self._get(state, validate_ids(ids))

    def get_all(self, state: SlotState[Data]) -> Batch[Data]:
        """Reads every entry, as a batch of `[capacity]` with the `valid` rows first.

        They are in the order of their adds, except that an entry which replaced another has that one's row.
        """
        self._check(state)
        return self._get(state, None)

    def size(self, state: SlotState) -> jax.Array:
        """Returns how many entries it holds, as an int32 scalar."""
        self._check(state)
        return state.count_items()

    def can_sample(self, state: SlotState) -> jax.Array:
        """Returns whether `size` has reached `min_size`, as a bool scalar."""
        self._check(state)
        return choices.has_min_size(state, self.min_size)

    def is_full(self, state: SlotState) -> jax.Array:
        """Returns whether it holds `capacity` entries, as a bool scalar."""
        self._check(state)
        return state.store.is_full()

    def clear(self, state: StateT) -> StateT:
        """Returns the state emptied, without rewriting the stored data. Earlier ids then name no entry."""
        self._check(state)
        return self._prepare_clear().apply(state)

    @abc.abstractmethod
    def _draw(self, state: Any, key: jax.Array, shape: Shape, replace: bool, enough: jax.Array) -> Chances:
        """Chooses `shape` entries, the last axis being one batch. None is valid unless there are `enough`."""

    @abc.abstractmethod
    def _chances(self, state: Any, place: Place) -> Chances: ...

    @abc.abstractmethod
    def _prepare_update(self, state: Any, ids: ArrayLike, priorities: ArrayLike) -> Write:
        """What a learner's number for each row of a batch changes."""

    def _prepare_clear(self) -> Write:
        return replacements.clear()

    @property
    def _add_reads_state(self) -> bool:
        return False

    def _check_draw(
        self, batch_size: int | tuple[int, int], beta: Scalar | None, replace: bool, recent: Count | None
    ) -> Shape:
        if recent is not None:
            raise ValueError(f"recent: a {type(self).__name__} does not know which entries are the newest.")
        return choices.check_draw(batch_size, beta, replace)

    @compiled
    def _sample(self, state: SlotState, key: jax.Array, *, shape: Shape, replace: bool, axis_name: AxisName) -> Batch:
        enough = choices.has_min_size(state, self.min_size) & (state.count_items() >= (1 if replace else shape[-1]))
        return _batch(state, self._draw(state, key, shape, replace, enough), axis_name)

    @compiled
    def _get(self, state: SlotState, ids: jax.Array | None) -> Batch:
        place = state.store.at(jnp.arange(self.capacity, dtype=jnp.int32)) if ids is None else state.store.find(ids)
        return _batch(state, self._chances(state, place), None)


def _batch(state: SlotState, chances: Chances, axis_name: AxisName) -> Batch:
    batch = choices.assemble(state.store, chances, 1.0, axis_name=axis_name)
    return batch.replace(data=state.store.table.read(chances.place))
