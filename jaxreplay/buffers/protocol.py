"""The protocol of every buffer that samples."""

import abc
from typing import Any, Generic

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import (
    Scalar,
    Settings,
    Static,
    check_choice,
    check_count,
    check_number,
    check_size,
    compiled,
    is_concrete,
)
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, PyTree, Shape
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch
from jaxreplay.items.offers import Items
from jaxreplay.items.rule import Rule
from jaxreplay.samplers.base import Sampler
from jaxreplay.states.checks import check_buffer_state
from jaxreplay.states.kinds import BufferState, FixedSettings
from jaxreplay.storage.entries import Entries
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import Steps
from jaxreplay.writing import appends, updates

BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Any)


class Buffer(Settings, abc.ABC, Generic[BatchT], leaves=("sampler", "min_size")):
    """The methods that all sampling buffers share. Use it in annotations; it is not for subclassing.

    An *item* is what one sampled row holds: an entry, an n-step transition, a sequence or an episode.
    Methods are pure. Under `jit`, a donated state is updated in place; an eager call copies it.
    """

    capacity: int
    sampler: Sampler
    min_size: Count

    @abc.abstractmethod
    def init(self, example: PyTree) -> BufferState:
        """An empty state for data like `example`: one step without batch axes, or its `ShapeDtypeStruct`s."""

    def add(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Adds one step, for which the oldest make room.

        Args:
            state: The buffer's state.
            data: Like the example, with a leading axis `[num_envs]` if the buffer has `num_envs`.
            mask: False where an environment did not step. It is no filter: the steps that an
                environment does take must follow each other.
            priorities: Of the items that start at this step. NaN or infinity counts as not given, and
                such an item gets `max_priority` when it is first offered.
        """
        self._check(state)
        return appends.add(state, data, mask, priorities, many=False).apply(state)

    def extend(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """The same as T calls of `add`, also beyond capacity, for arguments with a leading axis `[T]`."""
        self._check(state)
        return appends.add(state, data, mask, priorities, many=True).apply(state)

    def sample(
        self,
        state: BufferState,
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: Count | None = None,
        axis_name: AxisName = None,
    ) -> BatchT:
        """Draws a batch. Its rows come in no storage order, so any run of them is a fair sample.

        Args:
            state: The buffer's state.
            key: A PRNG key of either kind.
            batch_size: The number of rows, or `(num_batches, batch_size)` for several batches at once.
            beta: Overrides the sampler's, for annealing. `Uniform` ignores it.
            replace: If false, no item comes twice in a batch, nor across batches if there are enough.
                Only for `Uniform`.
            recent: Draw only from each environment's newest `recent` items. Only for `Uniform`.
            axis_name: The mapped axis whose shards each draw from their own state. The probabilities
                and weights then hold for all shards together.

        Raises:
            NotEnoughData: If a concrete state has fewer than `min_size` items, none of any mass, or
                fewer than one batch with `replace=False`. Under a trace, no row is `valid` instead.
        """
        self._check(state)
        shape = self._check_draw(batch_size, beta, replace, recent)
        check_key(key)
        choices.require_enough(state, self.min_size, recent, 1 if replace else shape[-1])
        return self._sample(state, key, beta, recent, shape=shape, replace=replace, axis_name=axis_name)

    def update_priorities(self, state: BufferState[Data], ids: ArrayLike, priorities: ArrayLike) -> BufferState[Data]:
        """Sets the priorities of the items that `ids` name; under `Uniform` the state is unchanged.

        Signs are dropped. NaN, infinity and the id of an item that has gone change nothing, so adding
        between `sample` and this call is safe. Of duplicate ids, the largest priority wins.
        """
        self._check(state)
        return updates.update_priorities(state, ids, priorities).apply(state)

    def get(self, state: BufferState, ids: ArrayLike) -> BatchT:
        """The items that `ids` name, as one batch; not `valid` where one has gone.

        To update them in the same compiled step, pass the batch's own `ids`: that keeps the tree in place.
        """
        self._check(state)
        return self._get(state, validate_ids(ids))

    def newest(self, state: BufferState, n: int) -> BatchT:
        """Each environment's newest `n` items, `[n]` or `[n, num_envs]`: oldest first, valid rows first."""
        self._check(state)
        check_size("n", n, 0)
        return self._newest(state, n=int(n))

    def get_all(self, state: BufferState) -> BatchT:
        """`newest` for as many items as an environment has slots.

        For sequences and episodes that is their length times the store: prefer `history`.
        """
        self._check(state)
        return self._newest(state, n=state.store.ring.capacity)

    def size(self, state: BufferState) -> jax.Array:
        """How many items `sample` can return now, over all environments. It reads no stored data."""
        self._check(state)
        return state.count_items()

    def can_sample(self, state: BufferState) -> jax.Array:
        """Whether `size` has reached `min_size`."""
        self._check(state)
        return choices.has_min_size(state, self.min_size)

    def is_full(self, state: BufferState) -> jax.Array:
        """Whether every environment's next step may evict one."""
        self._check(state)
        return state.store.is_full()

    def max_priority(self, state: BufferState) -> jax.Array:
        """The priority that a new item gets if none is given."""
        self._check(state)
        # A copy, which outlives a donation of the state.
        return jnp.copy(state.sampler.default_priority())

    def clear(self, state: BufferState[Data]) -> BufferState[Data]:
        """Empties the buffer without rewriting the store. Earlier ids are stale and `max_priority` is 1.

        Open episodes go on: their frame stacks stay true, and none is offered whole without its start.
        """
        self._check(state)
        return appends.clear().apply(state)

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

    def _state_around(self, store: Entries | Steps, layout: Layout) -> BufferState:
        items = Items.empty(self._rule, store.ring, layout)
        sampler = self.sampler._init(items.ring(store.ring), self._rule.most_pending)
        return BufferState(store, self._fixed_settings, items, sampler)

    @property
    def _fixed_settings(self) -> FixedSettings:
        sampler = ("sampler", type(self.sampler).__name__), *self.sampler._fixed()
        return ("buffer", type(self).__name__), *self._fixed(), *sampler

    def _check(self, state: BufferState) -> None:
        check_buffer_state(state, BufferState, self)
        self.sampler._check_state(state.sampler)

    def _check_draw(
        self, batch_size: int | tuple[int, int], beta: Scalar | None, replace: bool, recent: Count | None
    ) -> Shape:
        """Checks the options of `sample`, and gives the batch's shape."""
        shape = choices.batch_shape(batch_size)
        check_choice("replace", replace, (True, False))
        self.sampler._check_options(replace, recent)
        if beta is not None:
            check_number("beta", beta, 0, ends="[)")
        return shape

    def _check_sampling(self, most_offered: int) -> None:
        """Checks the settings that all buffers share, given how many items the capacity can hold."""
        check_count("min_size", self.min_size)
        if not isinstance(self.sampler, Sampler):
            raise TypeError(f"sampler: expected Uniform() or Prioritized(...), got {self.sampler!r}.")
        if is_concrete(self.min_size) and int(self.min_size) > most_offered:
            raise ValueError(
                f"min_size: expected at most {most_offered}, the items that this capacity can hold, got "
                f"{self.min_size}. The buffer could never be sampled."
            )


def by_env(state: BufferState, rows: PyTree) -> PyTree:
    """Drops the second axis of `[n, E]` leaves for a buffer without `num_envs`."""
    return rows if state.env_shape else jax.tree.map(lambda leaf: leaf[:, 0], rows)
