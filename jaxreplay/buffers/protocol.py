"""The public methods of every buffer that samples."""

import abc

import jax
import jax.numpy as jnp

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import Scalar, check_size
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, PyTree
from jaxreplay.base.validation import check_key
from jaxreplay.buffers import choices
from jaxreplay.buffers.sampling_buffer import BatchT, SamplingBuffer
from jaxreplay.states.buffer_states import BufferState


class Buffer(SamplingBuffer[BatchT]):
    """The methods of `ItemBuffer`, `TransitionBuffer`, `SequenceBuffer`, `TrajectoryBuffer` and `EpisodeBuffer`.

    You add *steps* and sample *items*. An item is what one row of a batch holds: an entry, an n-step transition, a
    sequence or an episode. It is *on offer*, which means that it can be sampled, from when its last step is added until
    its first step is evicted. Each item has an *id*, by which you can name it later.

    A buffer holds only settings. The data is in a *state*, which `init` makes and the other methods take as their first
    argument. A method that writes returns a new state. Under `jit`, a donated state is updated in place, whereas an
    eager call copies it.

    Use this class in annotations. It is not for subclassing.
    """

    @abc.abstractmethod
    def init(self, example: PyTree) -> BufferState:
        """Makes an empty state, with room for `capacity` steps like `example`.

        Args:
            example: One step of one environment, without batch axes. Only the shapes and dtypes are used, so its leaves
                may be `jax.ShapeDtypeStruct`s.
        """

    def add(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Adds one step of each environment, and returns the new state. In a full buffer, the oldest steps make room.

        Some dtypes are cast to those of the example given to `init`, and others are refused:

        - Another width of the same kind is cast, such as float64 for float32. So is a bool for an int, and a bool or an
          int for a float. A concrete integer outside the field's range raises an error. A float is rounded, to infinity
          if it is too large.
        - An int or a float is cast to a flag or a mask. A concrete value must be 0 or 1, and a traced one is true
          unless it is 0.
        - A float for an int is refused. So is anything but a bool for any other bool field, and a wider integer array
          for 8 or 16 bits.
        - A NumPy masked array with a masked entry is refused. Pass `x.filled(value)`.

        Those checks of values need a call outside `jit`, because `jit` itself narrows int64 arguments and drops a NumPy
        mask. To check the range of a wider integer array on a device, the call has to wait for that array. Cast it
        yourself to avoid the wait.

        Args:
            state: The buffer's state.
            data: A pytree like the example given to `init`. If the buffer has `num_envs`, every leaf has a leading axis
                `[num_envs]`. An `ItemBuffer` takes any leading axes.
            mask: Bools with the same leading axes as `data`, so `[num_envs]`, or a scalar without `num_envs`. Nothing
                is added where it is false. In a buffer of `Transition`s, false means that the environment did not step.
                It is no filter there: the steps that an environment does take must follow each other.
            priorities: The priorities of the items that start at this step, shaped like `mask`. An item without one
                gets `max_priority` when it is first on offer. NaN or infinity counts as not given.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.TransitionBuffer(8, num_envs=2)
            >>> state = buffer.init(jxr.Transition(0, 0, 0.0, 0, terminated=False, truncated=None))
            >>> obs, action, reward = np.array([1, 11]), np.zeros(2, int), np.ones(2)
            >>> step = jxr.Transition(obs, action, reward, obs + 1, terminated=np.zeros(2, bool), truncated=None)
            >>> int(buffer.size(buffer.add(state, step)))
            2
            >>> int(buffer.size(buffer.add(state, step, mask=[True, False])))  # the second did not step
            1
        """
        self._check(state)
        return self._prepare_add(state, data, mask, priorities, many=False).apply(state)

    def extend(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> BufferState[Data]:
        """Adds `T` steps of each environment at once, and returns the state that `T` calls of `add` would.

        Args:
            state: The buffer's state.
            data: A pytree like the example, whose leaves have the leading axes `[T]`, or `[T, num_envs]` if the buffer
                has `num_envs`. The oldest step comes first, and `T` may exceed the capacity.
            mask: Bools `[T]` or `[T, num_envs]`, with the meaning that they have in `add`.
            priorities: Numbers `[T]` or `[T, num_envs]`, with the meaning that they have in `add`.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(4)
            >>> state = buffer.extend(buffer.init(0), np.array([7, 8, 9]))
            >>> int(buffer.size(state)), bool(buffer.is_full(state))
            (3, False)
        """
        self._check(state)
        return self._prepare_add(state, data, mask, priorities, many=True).apply(state)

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
        """Draws a random batch of items. Its rows are in no storage order, so any slice of it is a fair sample.

        Args:
            state: The buffer's state.
            key: One PRNG key, from `jax.random.key` or `jax.random.PRNGKey`.
            batch_size: The number of rows, or `(num_batches, batch_size)` for several batches at once. It fixes shapes,
                so under `jit` it must be static.
            beta: A scalar that replaces the sampler's `beta` in this call, for annealing. `Uniform` ignores it.
            replace: If false, no item comes twice in a batch, nor across batches if there are enough. Only `Uniform`
                allows that.
            recent: If given, only each environment's newest `recent` items are drawn from. Only `Uniform` allows that.
            axis_name: The name of a mapped axis, as of `shard_map`, whose shards each draw from their own state. The
                probabilities and weights then hold for all shards together.

        Returns:
            The buffer's kind of `Batch`. Every leaf starts with the axes `[batch_size]` or `[num_batches, batch_size]`,
                and none has an axis for environments.

        Raises:
            NotEnoughData: If a concrete state has fewer than `min_size` items, none with a chance of being drawn, or
                fewer than one batch with `replace=False`. Under a trace nothing is raised: no row is `valid`, and every
                weight is 0.

        Examples:
            >>> import jax, numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(4)
            >>> state = buffer.extend(buffer.init(0), np.array([7, 8, 9]))
            >>> batch = buffer.sample(state, jax.random.key(0), 5)
            >>> batch.data.shape, batch.ids.shape, batch.weights.tolist()
            ((5,), (5,), [1.0, 1.0, 1.0, 1.0, 1.0])
        """
        self._check(state)
        shape = self._check_draw(batch_size, beta, replace, recent)
        check_key(key)
        choices.require_enough(state, self.min_size, recent, 1 if replace else shape[-1])
        return self._sample(state, key, beta, recent, shape=shape, replace=replace, axis_name=axis_name)

    def update_priorities(self, state: BufferState[Data], ids: ArrayLike, priorities: ArrayLike) -> BufferState[Data]:
        """Sets the priorities of the items that `ids` name, and returns the new state.

        An id whose item has been evicted changes nothing, so it is safe to add between `sample` and this call. That
        holds for at least `2^30 / num_envs` further steps of its environment. If an id occurs several times, its
        largest priority wins. Under `Uniform` the state stays as it is.

        An item's chance follows its *mass*, as [`Prioritized`][jaxreplay.Prioritized] explains. One of zero mass counts
        in `size`, but is never drawn. Masses are float32, and are summed in a tree. So that no sum overflows or loses
        one, they stop at float32's largest value, and a positive mass is raised to at least 2e-28 (less in a small
        buffer). Each level of the tree makes a fresh 24-bit draw.

        Args:
            state: The buffer's state.
            ids: The `ids` of a batch, of any shape `[*B]`.
            priorities: One number for each id, `[*B]`, such as its TD error. The sign is dropped, and NaN or infinity
                leaves the item's priority as it was.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(2, sampler=jxr.Prioritized())
            >>> state = buffer.extend(buffer.init(0), np.array([7, 8]), priorities=[1.0, 1.0])
            >>> state = buffer.update_priorities(state, buffer.get_all(state).ids, [0.5, -3.0])
            >>> buffer.get_all(state).priorities.tolist(), float(buffer.max_priority(state))
            ([0.5, 3.0], 3.0)
        """
        self._check(state)
        return self._prepare_update(state, ids, priorities).apply(state)

    def get(self, state: BufferState, ids: ArrayLike) -> BatchT:
        """Reads the items that `ids` name.

        To update their priorities in the same compiled step, pass `update_priorities` the `ids` of the batch that this
        returns, rather than those that you gave here. That keeps the update in place.

        Args:
            state: The buffer's state.
            ids: The `ids` of an earlier batch, of any shape `[*B]`.

        Returns:
            A batch whose leaves start with the axes `[*B]`. A row whose item has been evicted is not `valid`.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(4)
            >>> state = buffer.extend(buffer.init(0), np.array([7, 8, 9]))
            >>> ids = buffer.newest(state, 2).ids  # of 8 and 9
            >>> batch = buffer.get(buffer.extend(state, np.array([10, 11, 12])), ids)  # 7 and 8 are evicted
            >>> batch.data.tolist(), batch.valid.tolist()
            ([0, 9], [False, True])
        """
        self._check(state)
        return self._get(state, validate_ids(ids))

    def newest(self, state: BufferState, n: int) -> BatchT:
        """Reads each environment's newest `n` items, the oldest of them first.

        Args:
            state: The buffer's state.
            n: How many items to read of each environment. It fixes shapes, so under `jit` it must be static.

        Returns:
            A batch whose leaves start with the axes `[n]`, or `[n, num_envs]` if the buffer has `num_envs`. If an
                environment has fewer than `n` items, its last rows are not `valid`.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(4)
            >>> state = buffer.extend(buffer.init(0), np.array([7, 8, 9]))
            >>> buffer.newest(state, 2).data.tolist()
            [8, 9]
        """
        self._check(state)
        check_size("n", n, 0)
        return self._newest(state, n=int(n))

    def get_all(self, state: BufferState) -> BatchT:
        """Reads every item, the oldest first.

        A sequence or an episode takes a whole row, so for those the batch is their length times as large as the stored
        data. Prefer `history` there.

        Returns:
            A batch whose leaves start with the axes `[capacity]`, or `[ceil(capacity / num_envs), num_envs]` if the
                buffer has `num_envs`. The rows after an environment's last item are not `valid`.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> buffer = jxr.ItemBuffer(4)
            >>> batch = buffer.get_all(buffer.extend(buffer.init(0), np.array([7, 8, 9])))
            >>> batch.data.tolist(), batch.valid.tolist()
            ([7, 8, 9, 0], [True, True, True, False])
        """
        self._check(state)
        return self._newest(state, n=state.store.ring.capacity)

    def size(self, state: BufferState) -> jax.Array:
        """Returns how many items, not steps, are on offer over all environments, as an int32 scalar.

        It reads no stored data, so it is cheap at any capacity.
        """
        self._check(state)
        return state.count_items()

    def can_sample(self, state: BufferState) -> jax.Array:
        """Returns whether `size` has reached `min_size`, as a bool scalar."""
        self._check(state)
        return choices.has_min_size(state, self.min_size)

    def is_full(self, state: BufferState) -> jax.Array:
        """Returns whether every environment is so full that its next step may evict one, as a bool scalar."""
        self._check(state)
        return state.store.is_full()

    def max_priority(self, state: BufferState) -> jax.Array:
        """Returns the priority that a new item gets if it is given none, as a float32 scalar.

        An item gets the value that this had just before the item's last step came in.
        """
        self._check(state)
        # A copy, which outlives a donation of the state.
        return jnp.copy(state.sampler.default_priority())

    def clear(self, state: BufferState[Data]) -> BufferState[Data]:
        """Returns the state emptied, without rewriting the stored data.

        Earlier ids then name no item, and `max_priority` is 1 again. Unfinished episodes go on: their frame stacks stay
        true, and none is offered as a whole episode without its start.
        """
        self._check(state)
        return self._prepare_clear().apply(state)
