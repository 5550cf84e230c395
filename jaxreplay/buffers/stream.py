"""What the buffers of consecutive steps share."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids, validate_offsets
from jaxreplay.base.settings import Scalar, Static, check_choice, check_size, compiled, env_shape
from jaxreplay.base.step import Transition, step_spec
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import choices, goals
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.protocol import BatchT, Buffer, by_env
from jaxreplay.reading.around import Extent, extent
from jaxreplay.reading.stacks import Stacking, read_steps
from jaxreplay.reading.windows import Window, read_window
from jaxreplay.states.kinds import BufferState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import Place, Ring, check_slots
from jaxreplay.storage.steps import Steps
from jaxreplay.writing import appends, updates


class StreamBuffer(Buffer[BatchT], free=("frame_padding",)):
    """A buffer that takes each environment's `Transition`s in order."""

    num_envs: int | None
    frame_stack: int
    frame_padding: Padding
    compact: bool

    def init(self, example: Transition) -> BufferState[Transition]:
        """An empty state for steps like `example`: one without batch axes, or its `ShapeDtypeStruct`s."""
        return self._init(spec=Static.of(step_spec(example)), layout=for_platform())

    def history(self, state: BufferState) -> Batch[Transition]:
        """Every held step, unfinished episodes included, with single frames and one-step rewards.

        The batch is `[rows]` or `[rows, num_envs]`, oldest first and valid rows first, and every valid
        row has weight 1. Its id, probability and priority are those of the item on offer that starts
        there; without one, the id matches no item and the other two are 0.
        """
        self._check(state)
        return _history(state)

    def end_episodes(self, state: BufferState[Data], mask: ArrayLike | None = None) -> BufferState[Data]:
        """Marks open episodes as truncated, after a reset by hand or a resume with fresh environments.

        Args:
            state: The buffer's state.
            mask: Which environments were reset; all by default.
        """
        self._check(state)
        return appends.end_episodes(state.env_shape, mask).apply(state)

    def extent(self, state: BufferState, ids: ArrayLike) -> Extent:
        """How many held steps of its episode lie on each side of each item's first step.

        With `boundary="cross"` the stream counts as one episode that has not ended. Each row costs
        O(log capacity) small reads, however long its episode is.
        """
        self._check(state)
        return _extent(state, validate_ids(ids))

    def read(self, state: BufferState, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros") -> Window:
        """The steps around items. It never shows another episode, an evicted step or an unwritten row.

        Args:
            state: The buffer's state.
            ids: Of any shape `[*B]`. For one whose item has gone, the mask is false and the data zero.
            offsets: From each item's first step: a `range`, which adds an axis after `[*B]`, or an
                integer array whose leading axes are `[*B]`.
            pad: What stands for a step outside the item's `extent`: "zeros", or with "edge" the
                nearest step inside. The mask is false there either way.

        Examples:
            >>> import jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), jnp.array([1, 2, 3, 11])
            >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
            >>> state = buffer.extend(state, Transition(obs, obs, obs, obs + 1, terminated=obs == 3, truncated=None))
            >>> window = buffer.read(state, buffer.newest(state, 2).ids, range(-1, 2))
            >>> window.data.obs.tolist(), window.mask.tolist()
            ([[2, 3, 0], [0, 11, 0]], [[True, True, False], [False, True, False]])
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
        """Draws a goal for each item: the `next_obs` of a held step of its episode, finished or not.

        Args:
            state: The buffer's state. With `boundary="cross"` it is refused.
            key: A PRNG key of either kind.
            ids: Of any shape `[*B]`. For several goals an item, repeat them along one more axis.
            strategy: By the item's `extent`, "future" draws an offset from 0 to `after`, "episode" one from
                `-before` to `after`, and "final" takes `after`.
            discount: From 0 to 1. With it "future" draws in proportion to `discount ** offset`, not uniformly.
            tail: What becomes of that draw's chance beyond `after`. "renormalize" spreads it over the offsets that
                are held, and with "clip" it falls on `after`.

        Examples:
            >>> import jaxreplay as jxr
            >>> buffer, obs = jxr.TransitionBuffer(8), jnp.array([10, 11, 12, 3])
            >>> state = buffer.init(Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
            >>> state = buffer.extend(state, Transition(obs, obs, obs, obs + 1, terminated=obs == 12, truncated=None))
            >>> ids = buffer.newest(state, 4).ids
            >>> buffer.sample_goals(state, jax.random.key(0), ids, strategy="final").obs.tolist()
            [13, 13, 13, 4]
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
        """Replaces fields of the steps around items, in place. Ids and priorities stay as they are.

        An id whose item has gone changes nothing, and nor does a step outside the item's `extent`.
        Where rows name one step, the last wins whole.

        Args:
            state: The buffer's state.
            ids: Of any shape `[*B]`.
            offsets: As for `read`. None is each item's first step, and adds no axis.
            action: With the leading axes that `read` would give. Any subtree that is None stays as it is.
            reward: Likewise, of single steps.
            extras: Likewise.
            mask: False for what is to be left alone: with those leading axes, or `[*B]` for whole rows.
        """
        self._check(state)
        write = updates.overwrite_steps(state, ids, offsets, mask, action=action, reward=reward, extras=extras)
        return write.apply(state)

    @property
    def _stacking(self) -> Stacking:
        return Stacking(self.frame_stack, self.frame_padding)

    @property
    def _grid(self) -> tuple[int, int]:
        """The number of environments, and the capacity of each."""
        envs = math.prod(env_shape(self.num_envs))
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
