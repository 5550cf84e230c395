"""The protocol of every buffer that samples: its documentation, and the checks of its arguments."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.core import BatchT, Core
from jaxreplay.buffers.state import BufferState, check_buffer_state
from jaxreplay.samplers.base import Sampler
from jaxreplay.settings import Scalar, check_choice, check_count, check_number, check_size, is_concrete
from jaxreplay.storage.ring import check_slots
from jaxreplay.validation import PyTree, Shape, as_array, check_key, spec_of, validate_array, validate_mask


class Buffer(Core[BatchT]):
    """The methods that all sampling buffers share. Use it in annotations; it is not for subclassing.

    An *item* is what one sampled row holds: an entry, an n-step transition, a sequence or an episode.
    Methods are pure. Under `jit`, a donated state is updated in place; an eager call copies it.
    """

    def init(self, example: PyTree) -> BufferState:
        """An empty state for data like `example`: one step without batch axes, or its `ShapeDtypeStruct`s."""
        leaves, structure = jax.tree.flatten(self._spec(example))
        return self._init(structure=structure, leaves=tuple(leaves))

    def add(self, state: BufferState, data: PyTree, *, mask: Any = None, priorities: Any = None) -> BufferState:
        """Adds one step, for which the oldest make room.

        Args:
            state: The buffer's state.
            data: Like the example, with a leading axis `[num_envs]` if the buffer has `num_envs`.
            mask: False where an environment did not step. It is no filter: the steps that an
                environment does take must follow each other.
            priorities: Of the items that start at this step. NaN or infinity counts as not given, and
                such an item gets `max_priority` when it is first offered.
        """
        return self._write(state, *self._accept(state, data, mask, priorities, many=False))

    def extend(self, state: BufferState, data: PyTree, *, mask: Any = None, priorities: Any = None) -> BufferState:
        """The same as T calls of `add`, also beyond capacity, for arguments with a leading axis `[T]`."""
        return self._write(state, *self._accept(state, data, mask, priorities, many=True))

    def sample(
        self,
        state: BufferState,
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | jax.Array | None = None,
        axis_name: Any = None,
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
        shape = batch_shape(batch_size)
        check_key(key)
        check_choice("replace", replace, (True, False))
        self.sampler._check_options(replace, recent)
        if beta is not None:
            check_number("beta", beta, 0, ends="[)")
        self._require(state, recent, 1 if replace else shape[-1])
        return self._sample(state, key, beta, recent, shape=shape, replace=replace, axis_name=axis_name)

    def update_priorities(self, state: BufferState, ids: Any, priorities: Any) -> BufferState:
        """Sets the priorities of the items that `ids` name; under `Uniform` the state is unchanged.

        Signs are dropped. NaN, infinity and the id of an item that has gone change nothing, so adding
        between `sample` and this call is safe. Of duplicate ids, the largest priority wins.
        """
        arguments = self._accept_update(state, ids, priorities)
        return state if state.sampler is None else self._update(state, *arguments)

    def get(self, state: BufferState, ids: Any) -> BatchT:
        """The items that `ids` name, as one batch; not `valid` where one has gone.

        To update them in the same compiled step, pass the batch's own `ids`: that keeps the tree in place.
        """
        self._check(state)
        return self._get(state, _accept_ids(ids))

    def newest(self, state: BufferState, n: int) -> BatchT:
        """Each environment's newest `n` items, `[n]` or `[n, num_envs]`: oldest first, valid rows first."""
        self._check(state)
        check_size("n", n, 0)
        return self._newest(state, n=int(n))

    def get_all(self, state: BufferState) -> BatchT:
        """`newest` for as many items as an environment has slots.

        For sequences and episodes that is their length times the store: prefer `history`.
        """
        return self.newest(state, self._rows)

    def size(self, state: BufferState) -> jax.Array:
        """How many items `sample` can return now, over all environments. It reads no stored data."""
        self._check(state)
        return state._size()

    def can_sample(self, state: BufferState) -> jax.Array:
        """Whether `size` has reached `min_size`."""
        self._check(state)
        return self._has_min_size(state)

    def is_full(self, state: BufferState) -> jax.Array:
        """Whether every environment's next step may evict one."""
        self._check(state)
        full: jax.Array = state.store.is_full()
        return full

    def max_priority(self, state: BufferState) -> jax.Array:
        """The priority that a new item gets if none is given."""
        self._check(state)
        # A copy, which outlives a donation of the state.
        return jnp.copy(self.sampler._max_priority(state.sampler))

    def clear(self, state: BufferState) -> BufferState:
        """Empties the buffer without rewriting the store. Earlier ids are stale and `max_priority` is 1.

        Open episodes go on: their frame stacks stay true, and none is offered whole without its start.
        """
        self._check(state)
        return self._clear(state)

    def _spec(self, example: PyTree) -> PyTree:
        """The shapes and dtypes to store."""
        return spec_of("example", example)

    @abc.abstractmethod
    def _accept_data(self, spec: PyTree, data: PyTree, many: bool) -> tuple[PyTree, Shape]:
        """The data in the dtypes of the store, and its leading axes."""

    def _accept(
        self, state: BufferState, data: PyTree, mask: Any, priorities: Any, *, many: bool
    ) -> tuple[PyTree, Any, Any]:
        """The checked arguments of `_write`."""
        self._check(state)
        data, leading = self._accept_data(state._spec(), data, many)
        mask = validate_mask(mask, leading)
        priorities = np.full(leading, np.nan, np.float32) if priorities is None else priorities
        return data, mask, validate_array("priorities", priorities, leading, jnp.float32)

    def _accept_update(self, state: BufferState, ids: Any, priorities: Any) -> tuple[Any, Any]:
        """The checked arguments of `_update`."""
        self._check(state)
        ids = _accept_ids(ids)
        return ids, validate_array("priorities", priorities, ids.shape, jnp.float32)

    def _check_settings(self, spare_rows: int = 0) -> None:
        check_size("capacity", self.capacity)
        check_count("min_size", self.min_size)
        if not isinstance(self.sampler, Sampler):
            raise TypeError(f"sampler: expected Uniform() or Prioritized(...), got {self.sampler!r}.")
        check_slots("capacity", (self._rows + int(spare_rows)) * self._envs)

    def _check_min_size(self) -> None:
        """Comes last, as it needs every setting of the rule to be sound."""
        most = self._rule.most_offered(self._rows) * self._envs
        if is_concrete(self.min_size) and int(self.min_size) > most:
            raise ValueError(
                f"min_size: expected at most {most}, the items that this capacity can hold, got {self.min_size}. "
                "The buffer could never be sampled."
            )

    def _check(self, state: BufferState) -> None:
        check_buffer_state(state, BufferState, self._fixed_settings)
        self.sampler._check_state(state.sampler)

    def _require(self, state: BufferState, recent: Any, needed: int) -> None:
        """Checks `recent`, and raises `NotEnoughData` if the counts are concrete and too low."""
        if recent is not None:
            check_count("recent", recent)
        if not is_concrete(state, self.min_size) or not is_concrete(supply := self._supply(state, recent)):
            return
        size, drawable = map(int, supply)
        if size < int(self.min_size):
            remedy = "Add more steps, or ask can_sample first."
            if state.store.is_full():
                remedy += " It is full, so min_size may be out of reach: that counts items, and capacity steps."
            raise NotEnoughData(
                f"The buffer offers {size} items and sampling needs {self.min_size} (min_size). {remedy}"
            )
        if needed and not drawable:
            raise NotEnoughData(
                f"Of the buffer's {size} items 0 have a positive priority, and sampling needs 1. Use epsilon > 0."
            )
        if drawable < needed:
            raise NotEnoughData(
                f"There are {drawable} items to draw from, and a batch without replacement needs {needed}."
            )


def batch_shape(batch_size: Any) -> Shape:
    shape = tuple(batch_size) if isinstance(batch_size, tuple | list) else (batch_size,)
    if len(shape) not in (1, 2):
        raise ValueError(f"batch_size: expected an int or (num_batches, batch_size), got {batch_size!r}.")
    for size in shape:
        check_size("batch_size", size)
    return tuple(map(int, shape))


def _accept_ids(ids: Any) -> Any:
    if isinstance(ids, Batch):
        raise TypeError(f"ids: expected a batch's ids, got the whole {type(ids).__name__}. Pass batch.ids.")
    ids = as_array("ids", ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids: expected the integer ids of a batch, got dtype {ids.dtype}. They precede priorities.")
    return ids.astype(jnp.uint32)
