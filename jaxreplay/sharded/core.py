"""The private half of `Sharded`: its checks, and the programs that run a buffer's own code on each device."""

import copy
import functools
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxreplay.base.node import check_state
from jaxreplay.base.settings import Scalar, Settings, Static, check_count, compiled, is_concrete, is_tracing
from jaxreplay.base.spread import Axis, Spread, any_shard, describe_mesh, find_mesh, readable
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, AxisName, Count, PyTree, Shape
from jaxreplay.base.validation import validate_array
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import NotEnoughData
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.sampling_buffer import BatchT
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.sharded import batches, shard_ids
from jaxreplay.states.buffer_states import SPLIT, BufferState
from jaxreplay.states.compatibility import check_settings
from jaxreplay.states.sharded_states import ShardedState
from jaxreplay.storage.layout import Layout, for_platform
from jaxreplay.storage.store import Noted
from jaxreplay.storage.timeline import Timeline
from jaxreplay.writing import appends

_CONVERT = "move its data with jaxreplay.convert(state, old_buffer, new_buffer)"
_NOT_SERVED = "newest", "get_all", "history", "is_full", "overwrite", "sample_steps", "summary"


class ShardedCore(Settings, Generic[BatchT], leaves=("buffer",)):
    """Arguments are checked whole, so that an error speaks of the shapes that the caller knows."""

    buffer: Buffer[BatchT]
    mesh: Mesh
    axis_name: AxisName

    @property
    def _spread(self) -> Spread:
        names = self.mesh.axis_names if self.axis_name is None else self.axis_name
        return Spread(self.mesh, names if isinstance(names, tuple) else (names,))

    @property
    def _part(self) -> Buffer[BatchT]:
        """The buffer of one device. Its `min_size` still counts over all."""
        part = copy.copy(self.buffer)
        for name in SPLIT:
            if getattr(part, name, None) is not None:
                vars(part)[name] //= self._spread.count
        return part

    @property
    def _layout(self) -> Layout:
        return for_platform(self.mesh.devices.flat[0])

    def _check_divides(self, name: str, size: int, remedy: str = "") -> None:
        if size % (shards := self._spread.count):
            raise ValueError(f"{name}: expected a multiple of the {shards} devices that share it, got {size}.{remedy}")

    def _checked(self, state: BufferState) -> ShardedState:
        check_state(state, BufferState)
        if not isinstance(state, ShardedState):
            raise TypeError(
                f"state: expected one that Sharded.init made, got another buffer's. Use init, or {_CONVERT}."
            )
        if state.spread != self._spread:
            raise ValueError(f"mesh: the state lies on {state.spread}, got {self._spread}. Use that, or {_CONVERT}.")
        check_settings(state, state.whole_settings, self.buffer)
        if state.batch_shape[-1:] != (state.shards,):
            raise ValueError("state: expected all of a sharded state, got a part. Call Sharded outside shard_map.")
        if len(state.batch_shape) > 1:
            raise ValueError(f"state: expected one state, got a batch of shape {state.batch_shape[:-1]}. Use jax.vmap.")
        single = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), state)
        if isinstance(state.sampler, Priorities) and is_concrete(state.sampler):
            exponents = {name: any_shard(getattr(state.sampler, name)) for name in ("alpha", "epsilon")}
            single = single.replace(sampler=single.sampler.replace(**exponents))
        self._part._check(single)
        return state

    def _added(
        self,
        state: BufferState,
        data: PyTree,
        done: ArrayLike | None,
        mask: ArrayLike | None,
        priorities: ArrayLike | None,
        *,
        many: bool,
    ) -> ShardedState:
        state = self._checked(state)
        store = state.store
        if done is not None and not self.buffer._note:
            raise TypeError(f"done: only a TrajectoryBuffer takes it, and this is a {type(self.buffer).__name__}.")
        if not is_tracing():  # the checks read these
            done, mask = readable((done, mask))
            if isinstance(data, Transition):
                data = data.replace(terminated=readable(data.terminated), truncated=readable(data.truncated))
            if isinstance(store, Timeline) and store.limit is not None and is_concrete(store.position):
                store = store.replace(position=jax.device_get(readable(store.position)).ravel())
        data = Noted(data, done) if self.buffer._note else data
        data, stepped = store.validate(data, mask, self.buffer._env_shape, many)
        if self.buffer._note and done is None:  # the buffer says whether it needs one
            data = data._replace(note=None)
        if priorities is not None:
            priorities = validate_array("priorities", priorities, stepped.shape, jnp.float32)
        remedy = " Each device takes an equal part of the entries' last leading axis."
        self._check_divides("data", stepped.shape[-1] if stepped.ndim else 1, remedy)
        return self._append(state, data, stepped, priorities, many=many)

    def _require_enough(self, state: ShardedState, recent: Count | None, distinct: int) -> None:
        """As `choices.require_enough`. `distinct` is how many items each device needs, without replacement."""
        if recent is not None:
            check_count("recent", recent)
        min_size = self.buffer.min_size
        if not is_concrete(state, min_size) or not is_concrete(supply := self._supply(state, recent)):
            return
        size, most, fewest = map(int, supply)
        choices.require_supply(size, most, min_size, 1)
        if fewest < distinct:
            raise NotEnoughData(
                f"A device has {fewest} items to draw from, and its part of a batch without replacement needs "
                f"{distinct}."
            )

    def _axis_of(self, ids: jax.Array) -> Axis:
        """Ids are split as a batch is, along their last axis. If that does not divide, every device has them all."""
        return ids.ndim - 1 if ids.ndim and ids.shape[-1] % self._spread.count == 0 else None

    # A compiled method takes this object as a pytree, so it compiles once for all values of traceable settings.
    # Whatever may be traced is an argument of the function that runs on each device, not closed over by it.

    @compiled
    def _init(self, *, spec: Static, layout: Layout) -> ShardedState:
        return ShardedState.of_each(self._spread, lambda part: part._init(spec=spec, layout=layout), self._part)

    @compiled
    def _append(
        self, state: ShardedState, data: PyTree, mask: jax.Array, priorities: jax.Array | None, *, many: bool
    ) -> ShardedState:
        def append(state: ShardedState, *rows: PyTree) -> Any:
            return self._part._prepare_add(state, *rows, many=many).apply(state)

        return state.written(append, (data, mask, priorities), mask.ndim - 1 if mask.ndim else None)

    @compiled
    def _end_episodes(self, state: ShardedState, mask: jax.Array) -> ShardedState:
        def end(state: ShardedState, mask: jax.Array) -> ShardedState:
            return appends.end_episodes(state.env_shape, mask).apply(state)

        return state.written(end, (mask,), 0 if mask.ndim else None)

    @compiled
    def _clear(self, state: ShardedState) -> ShardedState:
        return state.written(appends.clear().apply)

    @compiled
    def _update(self, state: ShardedState, ids: jax.Array, priorities: jax.Array) -> ShardedState:
        def update(state: ShardedState, ids: jax.Array, priorities: jax.Array) -> ShardedState:
            return self._part._prepare_update(state, shard_ids.own(state, ids), priorities).apply(state)

        return state.written(update, (ids, jax.lax.stop_gradient(priorities)))

    @compiled
    def _sample(
        self,
        state: ShardedState,
        key: jax.Array,
        beta: Scalar | None,
        recent: Count | None,
        *,
        shape: Shape,
        replace: bool,
    ) -> Any:
        draw = functools.partial(batches.draw, shape=(*shape[:-1], shape[-1] // state.spread.count), replace=replace)
        return state.read(draw, [(shared, None) for shared in (self._part, key, beta, recent)], len(shape) - 1)

    @compiled
    def _get(self, state: ShardedState, ids: jax.Array) -> Any:
        return state.read(batches.look_up, [(self._part, None), (ids, self._axis_of(ids))], self._axis_of(ids))

    @compiled
    def _supply(self, state: ShardedState, recent: Count | None) -> Any:
        return state.read(batches.supply, [(recent, None)], None)

    @compiled
    def _size(self, state: ShardedState) -> jax.Array:
        size: jax.Array = state.read(batches.size, [], None)
        return size

    @compiled
    def _can_sample(self, state: ShardedState) -> jax.Array:
        return self._size(state) >= jnp.asarray(self.buffer.min_size, jnp.int32)

    @compiled
    def _max_priority(self, state: ShardedState) -> jax.Array:
        # All shards have the same. The copy outlives a donation of the state.
        return jnp.copy(state.read(lambda state: state.sampler.default_priority(), [], None))

    if not TYPE_CHECKING:  # which would then allow any name

        def __getattr__(self, name):
            if name in _NOT_SERVED:
                raise AttributeError(
                    f"A Sharded has no {name}. To use it, {_CONVERT} into a buffer on one device. "
                    "datasets.steps_of copies the steps to the host."
                )
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"mesh": describe_mesh(self.mesh)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, mesh=find_mesh(fields["mesh"]))
