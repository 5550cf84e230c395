"""What the buffers of `Transition`s share."""

import dataclasses

import jax

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import Scalar, Static, check_choice, check_size, compiled
from jaxreplay.base.step import Transition, check_first_steps, step_spec
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.base.warn import warn
from jaxreplay.buffers import goals
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.ordered import OrderedBuffer
from jaxreplay.buffers.sampling_buffer import BatchT
from jaxreplay.reading.stacks import Stacking
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.steps import Steps
from jaxreplay.writing import updates
from jaxreplay.writing.write import Write


class StreamBuffer(OrderedBuffer[BatchT, Transition], free=("frame_padding",)):
    """A buffer that takes each environment's `Transition`s in order."""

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

        Other libraries differ. Stable-Baselines3's HER draws from finished episodes only, and keeps `done` as it was
        stored. In OGBench a goal is an `obs`, so an episode's true final state is never one, and geometric offsets pile
        up on the last step as with `tail="clip"`. JaxGCRL renormalizes inside the sampled window rather than over all
        that is stored of the episode.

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
                and otherwise the shape of `offsets`. Any subtree that is None, and any key that a dict lacks, stays as
                it is.
            reward: The new rewards of single steps, not n-step sums, with the same leading axes.
            extras: The new extras, with the same leading axes. Parts may be left out as in `action`.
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
        self._check_room(length_name, length, (Frames if self.compact else Pairs).room_per_step)
