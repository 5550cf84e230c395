"""One buffer on many devices."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreplay.base.indices import validate_ids
from jaxreplay.base.settings import Scalar, Static, is_tracing
from jaxreplay.base.spread import readable
from jaxreplay.base.types import ArrayLike, AxisName, Count, Data, PyTree
from jaxreplay.base.validation import check_key, validate_array, validate_mask
from jaxreplay.buffers.ordered import OrderedBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sampling_buffer import BatchT
from jaxreplay.sharded.reads import ShardedReads
from jaxreplay.states.buffer_states import BufferState
from jaxreplay.states.sharded_states import ShardedState


@dataclasses.dataclass(frozen=True)
class Sharded(ShardedReads[BatchT]):
    """Splits a buffer over the devices of a mesh, so that the same training step runs on one device or on many.

    Each device holds an equal part of the environments, and draws an equal part of each batch from their steps. The
    methods take and return what those of `buffer` do, with every size counted over all devices. Call them eagerly or
    under plain `jit`, not inside `shard_map`. With several processes, each makes every call.

    Attributes:
        buffer: An `ItemBuffer`, `TransitionBuffer`, `SequenceBuffer`, `TrajectoryBuffer` or `EpisodeBuffer`, with
            either sampler. Its `capacity` and `num_envs` must be multiples of the number of devices.
        mesh: A `jax.sharding.Mesh`, whose axes may be Auto or Explicit.
        axis_name: The axis of the mesh to split over, or a tuple of them. None means all. Along any other axis, each
            device holds a copy.

    Examples:
        >>> import jax, numpy as np, jaxreplay as jxr
        >>> mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        >>> buffer = jxr.Sharded(jxr.ItemBuffer(64), mesh)
        >>> state = buffer.add(buffer.init(0), np.arange(16))
        >>> int(buffer.size(state)), buffer.sample(state, jax.random.key(0), 8).data.shape
        (16, (8,))
    """

    buffer: Buffer[BatchT]
    mesh: Mesh
    axis_name: AxisName = None

    def __post_init__(self) -> None:
        if not isinstance(self.buffer, Buffer):
            raise TypeError(
                "buffer: expected an ItemBuffer, TransitionBuffer, SequenceBuffer, TrajectoryBuffer or EpisodeBuffer, "
                f"got {type(self.buffer).__name__}. For another kind, give each device its own under jax.shard_map."
            )
        if not isinstance(self.mesh, Mesh):
            raise TypeError(f"mesh: expected a jax.sharding.Mesh, as from jax.make_mesh, got {self.mesh!r}.")
        axes, names = self._spread.axes, self.mesh.axis_names
        if not axes or any(name not in names for name in axes) or len(set(axes)) < len(axes):
            raise ValueError(
                f"axis_name: expected one of the mesh's axes {names}, a tuple of distinct ones, or None for all, got "
                f"{self.axis_name!r}."
            )
        self._check_divides("capacity", self.buffer.capacity)
        if isinstance(self.buffer, OrderedBuffer):
            self._check_divides("num_envs", self.buffer.num_envs or 1, " Each holds whole environments.")

    def init(self, example: PyTree) -> ShardedState:
        """Makes an empty state for steps like `example`. Each device allocates only its own part."""
        spec = jax.eval_shape(lambda: self._part.init(example)).store.spec()
        return self._init(spec=Static.of(spec), layout=self._layout)

    def add(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        done: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> ShardedState[Data]:
        """Adds one step of each environment, and returns the new state. `done` is for a `TrajectoryBuffer`.

        The first device takes the first `num_envs / devices` environments, and so on. An `ItemBuffer`'s entries are
        split likewise along their last leading axis, which must be a multiple of the number of devices. Data that lies
        otherwise on the mesh, or on the host, is moved first.
        """
        return self._added(state, data, done, mask, priorities, many=False)

    def extend(
        self,
        state: BufferState[Data],
        data: PyTree,
        *,
        done: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        priorities: ArrayLike | None = None,
    ) -> ShardedState[Data]:
        """Adds `T` steps of each environment at once, and returns the state that `T` calls of `add` would."""
        return self._added(state, data, done, mask, priorities, many=True)

    def sample(
        self,
        state: BufferState,
        key: jax.Array,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: Count | None = None,
    ) -> BatchT:
        """Draws a batch that is sharded along its last batch axis. Each device draws its rows from its own items.

        `probabilities` are the chances with which the rows were drawn. `weights` are in proportion to
        `P / probabilities * P ** -beta`, where `P` is the item's chance in one buffer that holds everything, and the
        largest is 1. A device with nothing to draw gives rows that are not `valid`.

        Args:
            state: The buffer's state.
            key: One PRNG key, the same in every process.
            batch_size: The number of rows, which is a multiple of the number of devices, or `(num_batches,
                batch_size)`. The rows come device by device, so use that form rather than slices of a larger batch.
            beta: A scalar that replaces the sampler's `beta` in this call.
            replace: If false, no item comes twice in a batch. Every device then needs items for all of its rows.
            recent: If given, only each environment's newest `recent` items are drawn from. In an `ItemBuffer`, those
                are each device's newest `recent / devices`.

        Raises:
            NotEnoughData: If a concrete state has too little, as for [`Buffer.sample`][jaxreplay.Buffer.sample].
        """
        sharded, shape = self._checked(state), self.buffer._check_draw(batch_size, beta, replace, recent)
        self._check_divides("batch_size", shape[-1])
        check_key(key)
        self._require_enough(sharded, recent, 0 if replace else shape[-1] // self._spread.count)
        batch: BatchT = self._sample(sharded, key, beta, recent, shape=shape, replace=replace)
        return batch

    def update_priorities(self, state: BufferState[Data], ids: ArrayLike, priorities: ArrayLike) -> ShardedState[Data]:
        """Sets the priorities of the items that `ids` name, in any order and shape, and returns the new state."""
        sharded, named = self._checked(state), validate_ids(ids)
        priorities = validate_array("priorities", priorities, named.shape, np.float32)
        return self._update(sharded, named, priorities) if self.buffer._keeps_priorities else sharded

    def end_episodes(self, state: BufferState[Data], mask: ArrayLike | None = None) -> ShardedState[Data]:
        """Marks unfinished episodes as truncated, if `buffer` has this method, and returns the new state."""
        envs = self._require("end_episodes")._env_shape
        ends = validate_mask(mask if is_tracing() else readable(mask), envs)
        return self._end_episodes(self._checked(state), ends)

    def size(self, state: BufferState) -> jax.Array:
        """Returns how many items are on offer over all devices, as an int32 scalar."""
        return self._size(self._checked(state))

    def can_sample(self, state: BufferState) -> jax.Array:
        """Returns whether `size` has reached `min_size`, as a bool scalar."""
        return self._can_sample(self._checked(state))

    def max_priority(self, state: BufferState) -> jax.Array:
        """Returns the priority that a new item gets if it is given none, which is the largest of any device."""
        return self._max_priority(self._checked(state))

    def clear(self, state: BufferState[Data]) -> ShardedState[Data]:
        """Returns the state emptied, without rewriting the stored data."""
        return self._clear(self._checked(state))


def whole(buffer: Buffer | Sharded) -> Buffer:
    """The buffer itself, or the one that a `Sharded` splits."""
    return buffer.buffer if isinstance(buffer, Sharded) else buffer
