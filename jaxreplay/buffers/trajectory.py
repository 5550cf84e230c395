"""A buffer of runs of consecutive steps, where a step is any pytree."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal, overload

import jax

from jaxreplay.base.settings import Scalar, Static, check_size, compiled
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, DictKey, Example, Leaf, Padding, PyTree
from jaxreplay.base.validation import entry_spec
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.choices import Chosen
from jaxreplay.buffers.ordered import OrderedBuffer
from jaxreplay.buffers.sequence import SequenceBatch, check_starts, read_sequences
from jaxreplay.items.rule import Rule
from jaxreplay.reading.windows import Window
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Noted
from jaxreplay.storage.trajectories import Trajectories
from jaxreplay.writing import updates
from jaxreplay.writing.write import Write


@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer(OrderedBuffer[SequenceBatch[Any], Any]):
    """A [`SequenceBuffer`][jaxreplay.SequenceBuffer] whose step is any pytree, stored once and with nothing added.

    It has all the methods of [`Buffer`][jaxreplay.Buffer], and `sample` gives a
    [`SequenceBatch`][jaxreplay.SequenceBatch] whose `data` has the structure and type of your own step. The buffer
    never looks into a step, so you tell `add` where episodes end.

    Attributes:
        capacity: How many steps it holds over all environments. Each environment gets `ceil(capacity / num_envs)`.
        length: How many steps a sequence has.
        stride: How many steps apart the sequences start. Below `length`, they overlap.
        boundary: How sequences meet an episode's end. With "cross" they start at every `stride`-th step of the
            environment and run through episode ends, which only your own data can show. With "pad" they start at every
            `stride`-th step of an episode, stop at its end and are padded with zeros. "inside" keeps only those of full
            length.
        num_envs: The size of the leading axis that `add` takes, or None for one environment and no such axis.
        sampler: How items are drawn, which is `Uniform()` or `Prioritized(...)`.
        min_size: How many sequences, not steps, `sample` needs.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> buffer, obs = jxr.TrajectoryBuffer(8, 2, boundary="inside"), np.array([1, 2, 3, 11, 12])
        >>> state = buffer.extend(buffer.init({"obs": 0}), {"obs": obs}, done=obs == 3)
        >>> buffer.newest(state, 3).data["obs"].tolist()
        [[1, 2], [2, 3], [11, 12]]
    """

    capacity: int
    length: int
    _: dataclasses.KW_ONLY
    stride: int = 1
    boundary: Literal["pad", "inside", "cross"] = "cross"
    num_envs: int | None = None
    sampler: Sampler = Uniform()
    min_size: Count = 1

    _note = "done"
    _overwrite_takes = "data", "offsets"

    def __post_init__(self) -> None:
        self._drop_numpy_scalars()
        check_size("capacity", self.capacity)
        check_size("length", self.length)
        check_starts(self.stride, self.boundary)
        self._check_room("length", self.length, Trajectories.room_per_step)

    @overload
    def init(self, example: Leaf) -> BufferState[jax.Array]: ...
    @overload
    def init(self, example: dict[DictKey, PyTree]) -> BufferState[dict[DictKey, PyTree]]: ...
    @overload
    def init(self, example: Example) -> BufferState[Example]: ...
    def init(self, example: PyTree) -> BufferState:
        """Makes an empty state, with room for `capacity` steps like `example`.

        Args:
            example: One step of one environment, which is any pytree of arrays without batch axes. Only the shapes and
                dtypes are used, so its leaves may be `jax.ShapeDtypeStruct`s.
        """
        return self._init(spec=Static.of(entry_spec(example)), layout=for_platform())

    def add(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        done: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Adds one step of each environment as [`Buffer.add`][jaxreplay.Buffer.add] does, and returns the new state.

        Args:
            state: The buffer's state.
            data: A pytree like the example. If the buffer has `num_envs`, every leaf has a leading axis `[num_envs]`.
            done: Flags with that leading axis, true on the last step of an episode. "pad" and "inside" require them.
                "cross" keeps them only so that `convert` can go to one of those.
            mask: Bools with that leading axis, false for an environment that did not step.
            priorities: The priorities of the sequences that start at this step, with that leading axis.
        """
        return super().add(state, Noted(data, done), mask=mask, priorities=priorities)

    def extend(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        done: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Adds `T` steps of each environment at once, and returns the state that `T` calls of `add` would.

        Each argument of `add` gains a time axis in front, so its leading axes are `[T]` or `[T, num_envs]`.
        """
        return super().extend(state, Noted(data, done), mask=mask, priorities=priorities)

    def overwrite(
        self,
        state: BufferState[Data],
        ids: ArrayLike,
        data: PyTree,
        *,
        offsets: range | ArrayLike | None = None,
        mask: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Replaces parts of the stored steps around items, and returns the new state.

        Ids, priorities and episode ends stay as they are. An id whose item has been evicted changes nothing, and nor
        does a step outside the item's `extent`. If several rows name one step, the last wins whole.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.
            data: A pytree like the example. Its leading axes are `[*B]` without `offsets`, `[*B, K]` for a `range` of
                `K`, and otherwise the shape of `offsets`. Any subtree that is None, and any key that a dict lacks,
                stays as it is.
            offsets: Which steps to write, as for `read`. None means each item's first step, and `range(length)` all of
                its steps.
            mask: Bools that are false for what is to be left alone. They have the leading axes of `data`, or `[*B]` for
                whole rows.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer, steps = jxr.TrajectoryBuffer(3, 2), {"obs": np.arange(3), "latent": np.ones(3)}
            >>> state = buffer.extend(buffer.init({"obs": 0, "latent": 0.0}), steps)
            >>> ids = buffer.newest(state, 1).ids
            >>> state = buffer.overwrite(state, ids, {"latent": np.array([[5.0, 6.0]])}, offsets=range(2))
            >>> buffer.history(state).data["latent"].tolist()
            [1.0, 5.0, 6.0]
        """
        self._check(state)
        return self._prepare_overwrite(state, ids, mask, data=data, offsets=offsets).apply(state)

    if TYPE_CHECKING:  # the inherited methods, whose results hold what the state does

        def sample(
            self,
            state: BufferState[Data],
            key: jax.Array,
            batch_size: int | tuple[int, int],
            *,
            beta: Scalar | None = None,
            replace: bool = True,
            recent: Count | None = None,
            axis_name: AxisName = None,
        ) -> SequenceBatch[Data]: ...
        def get(self, state: BufferState[Data], ids: ArrayLike) -> SequenceBatch[Data]: ...
        def newest(self, state: BufferState[Data], n: int) -> SequenceBatch[Data]: ...
        def get_all(self, state: BufferState[Data]) -> SequenceBatch[Data]: ...
        def history(self, state: BufferState[Data]) -> Batch[Data]: ...
        def read(
            self, state: BufferState[Data], ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros"
        ) -> Window[Data]: ...

    def _prepare_add(
        self, state: BufferState, data: Noted, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool
    ) -> Write:
        if data.note is None and not self._rule.crosses:
            raise TypeError(
                f"done: it is required with boundary={self.boundary!r}. Pass flags that are true on each episode's "
                "last step, as in done=terminated | truncated."
            )
        return super()._prepare_add(state, data, mask, priorities, many=many)

    def _prepare_overwrite(
        self, state: BufferState, ids: ArrayLike, mask: ArrayLike | None, *, data: PyTree, offsets: PyTree
    ) -> Write:
        return updates.overwrite_trajectories(state, ids, offsets, mask, data)

    @property
    def _rule(self) -> Rule:
        return Rule(self.length, self.stride, self.boundary)

    def _read(self, state: BufferState, chosen: Chosen) -> SequenceBatch[Any]:
        return read_sequences(state, chosen, self._stacking)

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> BufferState:
        return self._state_around(Trajectories.empty(Ring.empty(*self._grid), spec.tree(), layout), layout)
