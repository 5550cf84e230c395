"""The methods of `Sharded` that read by ids."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids, validate_offsets
from jaxreplay.base.settings import Scalar, check_choice, compiled
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, Padding, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import goals
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.sampling_buffer import BatchT
from jaxreplay.buffers.transition import TransitionBatch
from jaxreplay.reading.around import Extent
from jaxreplay.reading.windows import Window
from jaxreplay.sharded import shard_ids
from jaxreplay.sharded.core import ShardedCore
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.states.sharded_states import ShardedState


class ShardedReads(ShardedCore[BatchT]):
    def get(self, state: BufferState, ids: ArrayLike) -> BatchT:
        """Reads the items that `ids` name, with the probabilities and weights that `sample` would give them.

        Here and in the other reads by id, the result is sharded as a batch is. If any id has left the device that drew
        it, the rows travel around all devices, which is slower.
        """
        batch: BatchT = self._get(self._checked(state), validate_ids(ids))
        return batch

    def extent(self, state: BufferState, ids: ArrayLike) -> Extent:
        """Counts the stored steps of each item's episode before and after it, if `buffer` has this method."""
        self._require("extent")
        extent: Extent = self._extent(self._checked(state), validate_ids(ids))
        return extent

    def read(
        self, state: BufferState, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros"
    ) -> Window[Any]:
        """Reads the steps around items, if `buffer` has this method."""
        self._require("read")
        sharded, named = self._checked(state), validate_ids(ids)
        check_choice("pad", pad, ("zeros", "edge"))
        window: Window[Any] = self._window(sharded, named, validate_offsets(offsets, named.shape), pad=pad)
        return window

    def sample_goals(
        self,
        state: BufferState,
        key: jax.Array,
        ids: ArrayLike,
        *,
        strategy: Strategy = "future",
        discount: Scalar | None = None,
        tail: Tail = "renormalize",
    ) -> Goals:
        """Draws a goal for each item, if `buffer` has this method. For several, repeat the ids along a first axis."""
        self._require("sample_goals")
        sharded = self._checked(state)
        check_key(key)
        goals.check_options(sharded, strategy, discount, tail)
        drawn: Goals = self._goals(sharded, key, validate_ids(ids), discount, strategy=strategy, tail=tail)
        return drawn

    def relabel(
        self,
        state: BufferState,
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree = None,
        *,
        where: ArrayLike | None = None,
    ) -> TransitionBatch:
        """Makes a batch again with what `fn` gives its steps, if `buffer` is a `TransitionBuffer`."""
        sharded, buffer = self._checked(state), self._require("relabel")

        def like_ids(rows: PyTree) -> PyTree:
            return self._spread.split(rows, self._axis_of(batch.ids))

        windows = functools.partial(self._windows, sharded)
        changed: TransitionBatch = self._relabelled(*buffer._changed(windows, batch, fn, goals, where, like_ids))
        return changed

    def _require(self, method: str) -> Any:
        """The buffer, which must have this method."""
        if not hasattr(self.buffer, method):
            raise TypeError(f"{method}: the sharded buffer is of class {type(self.buffer).__name__}, which has none.")
        return self.buffer

    def _around(
        self, state: ShardedState, read: Callable[..., PyTree], ids: jax.Array, rows: PyTree = (), shared: PyTree = ()
    ) -> PyTree:
        """`read(part, state, ids, *rows, *shared)` where each item is held. `rows` start with the axes of the ids."""
        axis = self._axis_of(ids)

        def own(state: ShardedState, part: Any, shared: PyTree, ids: jax.Array, rows: PyTree) -> PyTree:
            return shard_ids.read_anywhere(state, lambda *rows: read(part, state, *rows, *shared), ids, *rows)

        return state.read(own, [(self._part, None), (shared, None), (ids, axis), (rows, axis)], axis)

    @compiled
    def _extent(self, state: ShardedState, ids: jax.Array) -> Any:
        return self._around(state, lambda part, state, ids: part.extent(state, ids), ids)

    @compiled
    def _window(self, state: ShardedState, ids: jax.Array, offsets: jax.Array, *, pad: Padding) -> Any:
        return self._around(state, lambda part, state, *rows: part.read(state, *rows, pad=pad), ids, (offsets,))

    @compiled
    def _windows(self, state: ShardedState, ids: jax.Array) -> Any:
        return self._around(state, lambda part, state, ids: part._windows(state, ids), ids)

    @compiled
    def _relabelled(self, batch: TransitionBatch, *rows: PyTree) -> Any:
        axis = self._axis_of(batch.ids)
        arguments = (self.buffer, None), ((batch, *rows), axis)
        return self._spread.run(lambda buffer, rows: buffer._relabelled(*rows), arguments, axis)

    @compiled
    def _goals(
        self,
        state: ShardedState,
        key: jax.Array,
        ids: jax.Array,
        discount: Scalar | None,
        *,
        strategy: Strategy,
        tail: Tail,
    ) -> Any:
        def draw(part: Any, state: ShardedState, ids: jax.Array, rows: jax.Array, key: jax.Array, discount: Any) -> Any:
            # The number of the first of these rows tells them from the other devices', wherever they are read.
            key = jax.random.fold_in(key, jnp.min(rows, initial=2**31 - 1))
            return part.sample_goals(state, key, ids, strategy=strategy, discount=discount, tail=tail)

        rows = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
        return self._around(state, draw, ids, (rows,), (key, discount))
