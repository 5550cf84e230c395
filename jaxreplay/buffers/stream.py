"""What the buffers of consecutive steps share."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids, validate_offsets
from jaxreplay.base.settings import Scalar, Static, check_choice, check_size, compiled, is_concrete
from jaxreplay.base.step import Transition, check_first_steps, step_spec
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.base.warn import warn
from jaxreplay.buffers import choices, goals
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sampling_buffer import BatchT, by_env
from jaxreplay.reading.around import Extent, extent
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.reading.windows import Window, read_window
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import Place, Ring, check_slots
from jaxreplay.storage.steps import Steps
from jaxreplay.writing import appends, updates
from jaxreplay.writing.write import Write


class StreamBuffer(Buffer[BatchT], free=("frame_padding",)):
    """A buffer that takes each environment's `Transition`s in order."""

    num_envs: int | None
    frame_stack: int
    frame_padding: Padding
    compact: bool

    _overwrite_takes = "offsets", "action", "reward", "extras"

    def init(self, example: Transition) -> BufferState[Transition]:
        """Makes an empty state, with room for `capacity` steps like `example`.

        Args:
            example: One `Transition` of one environment, without batch axes, so its flags are scalars. With
                `frame_stack`, its observations are single frames. Only the shapes and dtypes are used, so its leaves
                may be `jax.ShapeDtypeStruct`s, as from an environment adapter's `example`.

        Warns:
            UserWarning: If the reward is one number with an axis of size 1, which a target would broadcast.
        """
        spec = step_spec(example)
        if spec.reward.shape and spec.reward.size == 1:
            warn(
                f"reward: each step has one number of shape {spec.reward.shape}, so a batch's rewards keep that axis. "
                "reward + discount * value then broadcasts to [batch_size, batch_size] without an error. Give each "
                "step a reward of shape (), as with reward.squeeze(-1)."
            )
        return self._init(spec=Static.of(spec), layout=for_platform())

    def history(self, state: BufferState) -> Batch[Transition]:
        """Reads every stored step as it was added, oldest first, unfinished episodes included.

        Observations are single frames, rewards are those of one step, and every valid row has weight 1. A row has the
        id, probability and priority of the item on offer that starts at its step. If there is none, its id matches no
        item and the other two are 0.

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
        O(log capacity) small reads, however long its episode is.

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

    def read(self, state: BufferState, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros") -> Window:
        """Reads the steps around items. It never shows another episode, an evicted step or an unwritten row.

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
        """Draws a goal for each item, which is the `next_obs` of a stored step of its episode, finished or not.

        Args:
            state: The buffer's state. A buffer with `boundary="cross"` refuses this call.
            key: One PRNG key.
            ids: The `ids` of a batch, of any shape `[*B]`. For several goals an item, repeat them along one more axis.
            strategy: Which step gives the goal. "future" draws among the item's first step and the later ones of its
                episode, "episode" draws among all stored steps of its episode, and "final" takes the last of them.
            discount: A scalar from 0 to 1. With it, "future" draws the step `k` after the item's first in proportion to
                `discount ** k`, rather than uniformly.
            tail: What becomes of the chance that `discount` gives to steps beyond the last stored one. "renormalize"
                spreads it over the stored steps, and "clip" gives it all to the last.

        Returns:
            `Goals`, whose `offsets` and `valid` have the shape `[*B]`. Its `obs` has `[*B]` before the axes of one
                observation.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> ids = buffer.newest(state, 4).ids
            >>> buffer.sample_goals(state, jax.random.key(0), ids, strategy="final").obs.tolist()
            [4, 4, 4, 12]
        """
        self._check(state)
        check_key(key)
        goals.check_options(state, strategy, discount, tail)
        return goals.draw(
            state, key, validate_ids(ids), discount, stacking=self._stacking, strategy=strategy, tail=tail
        )

    def overwrite(
        self,
        state: BufferState[Data],
        ids: ArrayLike,
        *,
        offsets: range | ArrayLike | None = None,
        action: PyTree = None,
        reward: ArrayLike | None = None,
        extras: PyTree = None,
        mask: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Replaces the stored actions, rewards or extras of the steps around items, and returns the new state.

        Ids and priorities stay as they are. An id whose item has been evicted changes nothing, and nor does a step
        outside the item's `extent`. If several rows name one step, the last wins whole.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.
            offsets: Which steps to write, as for `read`. None means each item's first step.
            action: The new actions. Their leading axes are `[*B]` without `offsets`, `[*B, K]` for a `range` of `K`,
                and otherwise the shape of `offsets`. Any subtree that is None stays as it is.
            reward: The new rewards of single steps, not n-step sums, with the same leading axes.
            extras: The new extras, with the same leading axes. Any subtree that is None stays as it is.
            mask: Bools that are false for what is to be left alone. They have those leading axes, or `[*B]` for whole
                rows.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), np.array([1, 2, 3, 11])
            >>> steps = jxr.Transition(obs, 0 * obs, np.ones(4), obs + 1, terminated=obs == 3, truncated=None)
            >>> state = buffer.extend(buffer.init(jax.tree.map(lambda leaf: leaf[0], steps)), steps)
            >>> state = buffer.overwrite(state, buffer.newest(state, 4).ids, reward=np.full(4, 5.0), mask=obs == 2)
            >>> buffer.newest(state, 4).data.reward.tolist()
            [1.0, 5.0, 1.0, 1.0]
        """
        self._check(state)
        write = self._prepare_overwrite(state, ids, mask, offsets=offsets, action=action, reward=reward, extras=extras)
        return write.apply(state)

    def _prepare_overwrite(
        self, state: BufferState, ids: ArrayLike, mask: ArrayLike | None, *, offsets: PyTree, **fields: PyTree
    ) -> Write:
        return updates.overwrite_steps(state, ids, offsets, mask, **fields)

    def _example_in(self, data: PyTree, *, many: bool) -> PyTree:
        check_first_steps(data, self._env_shape, many)
        return super()._example_in(data, many=many)

    @property
    def _stacking(self) -> Stacking:
        return Stacking(self.frame_stack, self.frame_padding)

    @property
    def _grid(self) -> tuple[int, int]:
        """The number of environments, and the capacity of each."""
        envs = math.prod(self._env_shape)
        return envs, -(-self.capacity // envs)

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> BufferState:
        ring = Ring.empty(*self._grid, lookback=self._stacking.lookback)
        limit = self._rule.length if self._rule.splits else None
        reads_runs = self._rule.length > 1 or self.frame_stack > 1 or self.compact
        layout = dataclasses.replace(layout, by_time=ring.num_envs > 1 and not reads_runs)
        return self._state_around(Steps.empty(ring, spec.tree(), layout, compact=self.compact, limit=limit), layout)

    def _check_stream(self, length_name: str, length: int) -> None:
        """Checks the shared settings, and the one that bounds an item's steps."""
        self._drop_numpy_scalars()
        for name, size in {"capacity": self.capacity, "frame_stack": self.frame_stack, length_name: length}.items():
            check_size(name, size)
        check_choice("frame_padding", self.frame_padding, ("zeros", "edge"))
        check_choice("compact", self.compact, (True, False))
        (envs, rows), room = self._grid, (Frames if self.compact else Pairs).room_per_step
        check_slots("capacity", (rows + self._stacking.lookback * room) * envs)
        if rows < (needed := int(length) * room):
            raise ValueError(
                f"capacity: {self.capacity} steps leave {rows} for each of {envs} environments, but "
                f"{length_name}={length} needs {needed}{' with compact=True' * self.compact}. "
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


def describe_history(state: BufferState, step: Place, item: Place) -> Batch[Transition]:
    """Single steps of weight 1, each under the id, probability and priority of an item."""
    data, weights = read_steps(state.steps, step, Stacking()), step.valid.astype(jnp.float32)
    return choices.look_up(state, item, 1.0).batch.replace(data=data, weights=weights, valid=step.valid)


@compiled
def _history(state: BufferState) -> Batch[Transition]:
    step = state.steps.ring.first(state.steps.ring.capacity)
    item = state.items.latest_started(state.steps.ring, step)
    starting_there = item.only(state.items.first_step(item).row == step.row)
    history: Batch[Transition] = by_env(state, describe_history(state, step, starting_there))
    return history


@compiled
def _extent(state: BufferState, ids: jax.Array) -> Extent:
    return extent(state.steps, state.first_steps(ids), cross=state.items.rule.crosses)


@compiled
def _window(state: BufferState, ids: jax.Array, offsets: jax.Array, *, stacking: Stacking, pad: Padding) -> Window:
    return read_window(state.steps, state.first_steps(ids), offsets, stacking, cross=state.items.rule.crosses, pad=pad)
