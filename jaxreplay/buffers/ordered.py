"""What the buffers of consecutive steps share, whether or not a step is a `Transition`."""

import math
from typing import Generic

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids, validate_offsets
from jaxreplay.base.settings import check_choice, compiled, is_concrete
from jaxreplay.base.step import Step
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.warn import warn
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sampling_buffer import BatchT, by_env
from jaxreplay.reading.around import Extent, extent
from jaxreplay.reading.stacks import Stacking, read_single
from jaxreplay.reading.windows import Window, read_window
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.ring import Place, check_slots
from jaxreplay.writing import appends


class OrderedBuffer(Buffer[BatchT], Generic[BatchT, Step]):
    """A buffer that takes each environment's steps in order, into a `Timeline`."""

    num_envs: int | None

    def history(self, state: BufferState) -> Batch[Step]:
        """Reads every stored step as it was added, oldest first, unfinished episodes included.

        A `Transition` has single frames and the reward of one step. Every valid row has weight 1, and the id,
        probability and priority of the item on offer that starts at its step. If there is none, its id matches no item
        and the other two are 0.

        Returns:
            A `Batch` whose leaves start with the axes `[capacity]`, or `[ceil(capacity / num_envs), num_envs]` if the
                buffer has `num_envs`. The rows after an environment's last step are not `valid`.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> buffer.history(state).data.obs.tolist()
            [1, 2, 3, 11, 0, 0, 0, 0]
        """
        self._check(state)
        return _history(state)

    def end_episodes(self, state: BufferState[Data], mask: ArrayLike | None = None) -> BufferState[Data]:
        """Marks the last step of each unfinished episode as truncated, and returns the new state.

        Call it after you reset environments in mid-episode, or resume with fresh ones. Otherwise the buffer takes their
        next steps for more of the old episodes.

        A `TrajectoryBuffer` takes it as a `done` on those steps, and leaves their data as it is. With
        `boundary="cross"` its sequences run on, so show the reset in your own data.

        Args:
            state: The buffer's state.
            mask: Bools `[num_envs]`, or a scalar without `num_envs`, true for the environments that were reset. None
                means all of them.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> buffer.newest(buffer.end_episodes(state), 4).data.truncated.tolist()
            [False, False, False, True]
        """
        self._check(state)
        return appends.end_episodes(state.env_shape, mask).apply(state)

    def extent(self, state: BufferState, ids: ArrayLike) -> Extent:
        """Counts the stored steps of each item's episode that lie before and after the item's first step.

        With `boundary="cross"`, all steps of an environment count as one episode that has not ended. Each id costs
        O(log capacity) small reads, however long its episode is. On a CPU it costs O(log length).

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.

        Returns:
            An `Extent` whose fields each have the shape `[*B]`.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> extent = buffer.extent(state, buffer.newest(state, 4).ids)
            >>> extent.before.tolist(), extent.after.tolist(), extent.ended.tolist()
            ([0, 1, 2, 0], [2, 1, 0, 0], [True, True, True, False])
        """
        self._check(state)
        return _extent(state, validate_ids(ids))

    def read(
        self, state: BufferState, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros"
    ) -> Window[Step]:
        """Reads the steps around items. It never shows another episode, an evicted step or an unwritten row.

        It costs only the steps that you ask for. With `pad="edge"` it also searches for the episode's end, as `extent`
        does.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`. For one whose item has been evicted, the mask is false and
                the data zero.
            offsets: Which steps to read, counted from each item's first step, so that -1 is the step before it. It is a
                `range` of `K` offsets that serve every id, or an integer array whose leading axes are `[*B]`.
            pad: What stands for a step outside the item's `extent`. "zeros" gives zeros, and "edge" the nearest step
                inside. The mask is false there either way.

        Returns:
            A `Window`. Its `mask` is `[*B, K]` for a `range`, and otherwise has the shape of `offsets`. The leaves of
                its `data` start with the same axes.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> window = buffer.read(state, buffer.newest(state, 4).ids, range(-1, 2))
            >>> window.data.obs.tolist()
            [[0, 1, 2], [1, 2, 3], [2, 3, 0], [0, 11, 0]]
            >>> window.mask.tolist()
            [[False, True, True], [True, True, True], [True, True, False], [False, True, False]]
        """
        self._check(state)
        check_choice("pad", pad, ("zeros", "edge"))
        named = validate_ids(ids)
        return _window(state, named, validate_offsets(offsets, named.shape), stacking=self._stacking, pad=pad)

    @property
    def _stacking(self) -> Stacking:
        return Stacking()

    @property
    def _grid(self) -> tuple[int, int]:
        """The number of environments, and the capacity of each."""
        envs = math.prod(self._env_shape)
        return envs, -(-self.capacity // envs)

    def _check_room(self, length_name: str, length: int, room: int) -> None:
        """Checks the capacity and `min_size`, for items of up to `length` steps that each take up to `room` rows."""
        envs, rows = self._grid
        check_slots("capacity", (rows + self._stacking.lookback * room) * envs)
        if rows < (needed := int(length) * room):
            raise ValueError(
                f"capacity: {self.capacity} steps leave {rows} for each of {envs} environments, but "
                f"{length_name}={length} needs {needed}{' with compact=True' * (room > 1)}. "
                f"Raise capacity to {needed * envs} or more."
            )
        self._check_sampling(self._rule.most_offered(rows) * envs)
        # One endless episode makes the items that "cross" does. For whole episodes, it counts those of `max_length`.
        lasting = self._rule._replace(boundary="cross").most_offered(rows) * envs
        if is_concrete(self.min_size) and int(self.min_size) > lasting:
            warn(
                f"min_size: {self.min_size} is more than the {lasting} items that capacity={self.capacity} offers "
                f"while episodes are long, with {length_name}={length}. Sampling may then never start, or may "
                f"stop again. Lower min_size, which counts items, to {lasting} or less, or raise capacity."
            )


def describe_history(state: BufferState, step: Place, item: Place) -> Batch:
    """Single steps of weight 1, each under the id, probability and priority of an item."""
    data, weights = read_single(state.timeline, step, Stacking()), step.valid.astype(jnp.float32)
    return choices.look_up(state, item, 1.0).batch.replace(data=data, weights=weights, valid=step.valid)


@compiled
def _history(state: BufferState) -> Batch:
    step = state.store.ring.first(state.store.ring.capacity)
    item = state.items.latest_started(state.store.ring, step)
    starting_there = item.only(state.items.first_step(item).row == step.row)
    history: Batch = by_env(state, describe_history(state, step, starting_there))
    return history


@compiled
def _extent(state: BufferState, ids: jax.Array) -> Extent:
    return extent(state.timeline, state.first_steps(ids), cross=state.items.rule.crosses)


@compiled
def _window(
    state: BufferState, ids: jax.Array, offsets: jax.Array, *, stacking: Stacking, pad: Padding
) -> Window[PyTree]:
    return read_window(
        state.timeline, state.first_steps(ids), offsets, stacking, cross=state.items.rule.crosses, pad=pad
    )
