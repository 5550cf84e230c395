"""The methods of `Stateful` that change nothing and need no key."""

# Which methods the buffer has is known only at run time, so the signatures here give their results' types.
# mypy: no-warn-return-any

from collections.abc import Callable
from typing import Generic, overload

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, Padding, PyTree
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.episode import EpisodeBatch, StepBatch
from jaxreplay.buffers.transition import TransitionBatch
from jaxreplay.host import calls
from jaxreplay.host.core import BatchT, Core, in_turn
from jaxreplay.reading.around import Extent
from jaxreplay.reading.windows import Window

Result = TypeVar("Result")


class ReadMethods(Core, Generic[BatchT]):
    def __len__(self) -> int:
        return int(self.size())

    def relabel(
        self,
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree = None,
        *,
        where: ArrayLike | None = None,
    ) -> TransitionBatch:
        """Makes a batch again, as [`TransitionBuffer.relabel`][jaxreplay.TransitionBuffer.relabel] does.

        `where` and the leaves of `goals` start with the batch's axes `[*B]`, and the result has the shapes of `batch`.
        """
        return self._read(self._buffer.relabel, batch, fn, goals, where=where)

    def get(self, ids: ArrayLike) -> BatchT:
        """Reads the items that `ids` name, as [`Buffer.get`][jaxreplay.Buffer.get] does.

        The batch's leaves start with the axes of `ids`.
        """
        return self._read(self._buffer.get, ids)

    def newest(self, n: int) -> BatchT:
        """Reads each environment's newest `n` items, as [`Buffer.newest`][jaxreplay.Buffer.newest] does.

        The batch's leaves start with the axes `[n]` or `[n, num_envs]`.
        """
        return self._read(self._buffer.newest, n)

    def get_all(self) -> BatchT:
        """Reads every item, as [`Buffer.get_all`][jaxreplay.Buffer.get_all] does.

        The batch's leaves start with the axes `[capacity]` or `[ceil(capacity / num_envs), num_envs]`. For a
        `RolloutBuffer` they are `[num_steps]` or `[num_steps, num_envs]`.
        """
        return self._read(self._buffer.get_all)

    @overload
    def history(self: "ReadMethods[EpisodeBatch]") -> StepBatch: ...
    @overload
    def history(self) -> Batch[Transition]: ...
    def history(self) -> Batch[Transition]:
        """Reads every stored step, as [`TransitionBuffer.history`][jaxreplay.TransitionBuffer.history] does.

        The batch's leaves start with the axes `[capacity]` or `[ceil(capacity / num_envs), num_envs]`.
        """
        return self._read(self._buffer.history)

    def extent(self, ids: ArrayLike) -> Extent:
        """Counts the steps around items, as [`TransitionBuffer.extent`][jaxreplay.TransitionBuffer.extent] does.

        Each field of the result has the shape of `ids`.
        """
        return self._read(self._buffer.extent, ids)

    def read(self, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros") -> Window:
        """Reads the steps around items, as [`TransitionBuffer.read`][jaxreplay.TransitionBuffer.read] does.

        For `ids` `[*B]` and a `range` of `K` offsets, every leaf of the result starts with `[*B, K]`.
        """
        return self._read(self._buffer.read, ids, offsets, pad=pad)

    def summary(self) -> dict[str, jax.Array]:
        """Returns a dict of figures, as [`EpisodeBuffer.summary`][jaxreplay.EpisodeBuffer.summary] does.

        `mean_total` has the shape of one reward, and the others are scalars.
        """
        counts, means = dict.fromkeys(["episodes", "steps", "splits"], 0), {"mean_total": 0.0, "mean_length": 0.0}
        return self._ask(self._buffer.summary, counts | means)

    def size(self) -> jax.Array:
        """Returns how many items the buffer has, as an integer scalar. `len(replay)` gives it as a Python int."""
        return self._ask(self._buffer.size, 0)

    def room(self) -> jax.Array:
        """Returns how many more entries would fit in a `Queue`, as an integer scalar."""
        return self._ask(self._buffer.room, self._buffer.capacity)

    def can_sample(self) -> jax.Array:
        """Returns whether `size` has reached the buffer's `min_size`, as a bool scalar."""
        return self._ask(self._buffer.can_sample, False)

    def is_full(self) -> jax.Array:
        """Returns whether every environment has used up its room, as a bool scalar."""
        return self._ask(self._buffer.is_full, False)

    def max_priority(self) -> jax.Array:
        """Returns the priority that a new item gets if it is given none, as a float scalar."""
        return self._ask(self._buffer.max_priority, 1.0)

    def dropped(self) -> jax.Array:
        """Returns how many writes a `RolloutBuffer` or a `Queue` left out under a trace, as an integer scalar."""
        return self._ask(self._buffer.dropped, 0)

    @in_turn
    def _read(self, method: Callable[..., Result], *arguments: PyTree, **options: PyTree) -> Result:
        arguments, options = self._placement.unchecked((arguments, options))
        return self._placement.batch(method(self._allocated().state(), *arguments, **options))

    @in_turn
    def _ask(self, method: Callable[..., Result], unallocated: PyTree) -> Result:
        """What a method of the buffer says of the state, or `unallocated` before there is one."""
        if self._in_place is None:
            return jax.tree.map(jnp.asarray, unallocated)
        return self._in_place.run(calls.ask(method.__name__), self._settings)
