"""A buffer that keeps its own state and key, for Python loops."""

# Which methods the buffer has is known only at run time, so the signatures here give their results' types.
# mypy: no-warn-return-any

from collections.abc import Callable
from typing import Any, Generic, cast, overload

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxreplay.base.paths import PathLike
from jaxreplay.base.settings import Scalar, check_size, compiled, env_shape, is_concrete
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.validation import as_array, spec_of
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.episode import EpisodeBatch, StepBatch
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.buffers.transition import TransitionBatch
from jaxreplay.checkpoint import directory, file_format, saving
from jaxreplay.reading.around import Extent
from jaxreplay.reading.windows import Window
from jaxreplay.states.kinds import State
from jaxreplay.writing import appends, rollouts, updates
from jaxreplay.writing.write import NOTHING, Write

BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Batch[Data])
StreamBatch = TypeVar("StreamBatch", bound=Batch)
Result = TypeVar("Result")


class Stateful(Generic[Data, BatchT]):
    """Every method of a buffer, less `state` and `key`. Each compiles once, and writes are in place.

    The first `add` or `extend` allocates the store for data like its own. For an `ItemBuffer`, that
    `add` is taken as one item and that `extend` as many along one axis. A call raises whatever the
    buffer's would on a concrete state, and then has changed nothing. It is not for use under `jit`,
    where a call raises `TypeError`. For a type checker, `Stateful[Step]` holds data in a `Step`; around
    a stream buffer it is inferred, as in `Stateful[Transition, TransitionBatch]`.

    Args:
        buffer: Any buffer.
        seed: Of the draws.
        device: Where the state lives; JAX's default device if None.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> replay = Stateful(jxr.ItemBuffer(100))
        >>> for step in range(3):
        ...     replay.add({"obs": np.full(2, step)})
        >>> len(replay), replay.sample(5).data["obs"].shape
        (3, (5, 2))
    """

    @overload
    def __init__(
        self: "Stateful[Transition, StreamBatch]",
        buffer: StreamBuffer[StreamBatch],
        *,
        seed: int = 0,
        device: Any = None,
    ) -> None: ...
    @overload
    def __init__(self, buffer: Buffer | RolloutBuffer, *, seed: int = 0, device: Any = None) -> None: ...
    def __init__(self, buffer: Buffer | RolloutBuffer, *, seed: int = 0, device: Any = None) -> None:
        if not isinstance(buffer, Buffer | RolloutBuffer):
            raise TypeError(f"buffer: expected a buffer such as ItemBuffer(1000), got {buffer!r}.")
        check_size("seed", seed, 0)
        self._buffer: Any = buffer
        self._state: Any = None
        self._device = device
        self._key = jax.device_put(jax.random.key(seed), device)

    @property
    def state(self) -> Any:
        """The buffer's state, or None before it is allocated. The next write donates it: copy what you keep."""
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._buffer.size(state)  # raises unless this buffer could have made it
        self._state = _untraced(self._placed(state))

    def __len__(self) -> int:
        return int(self.size())

    def __repr__(self) -> str:
        return f"Stateful({self._buffer if self._state is None else self._state!r})"

    def init(self, example: PyTree) -> None:
        """Allocates an empty store for data like `example`, in place of any other."""
        self._state = self._allocate(example)

    def add(self, data: PyTree, *, mask: ArrayLike | None = None, priorities: ArrayLike | None = None) -> None:
        """The buffer's `add`."""
        state = self._state_for(data, self._env_axes)
        if isinstance(self._buffer, Buffer):
            self._commit(state, appends.add(state, data, mask, priorities, many=False))
        elif priorities is None:
            self._commit(state, rollouts.add(state, data, mask))
        else:
            raise TypeError("priorities: a RolloutBuffer has none.")

    def extend(self, data: PyTree, *, mask: ArrayLike | None = None, priorities: ArrayLike | None = None) -> None:
        """The buffer's `extend`. It compiles once for each number of steps."""
        self._needs(Buffer.extend)
        state = self._state_for(data, self._env_axes + 1)
        self._commit(state, appends.add(state, data, mask, priorities, many=True))

    def add_at(self, data: PyTree, step: ArrayLike, env: ArrayLike | None = None) -> None:
        """`RolloutBuffer.add_at`."""
        self._needs(RolloutBuffer.add_at)
        axes = as_array("step", step).ndim
        state = self._state_for(data, axes + self._env_axes if env is None else max(axes, as_array("env", env).ndim))
        self._commit(state, rollouts.add_at(state, data, step, env))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """The buffer's `update_priorities`."""
        self._needs(Buffer.update_priorities)
        self._commit(self._state, updates.update_priorities(self._allocated(), ids, priorities))

    def overwrite(
        self,
        ids: ArrayLike,
        data: PyTree = None,
        *,
        offsets: range | ArrayLike | None = None,
        action: PyTree = None,
        reward: ArrayLike | None = None,
        extras: PyTree = None,
        mask: ArrayLike | None = None,
    ) -> None:
        """The buffer's `overwrite`: an `ItemBuffer` takes `data`, and a stream buffer the four after it."""
        self._needs(ItemBuffer.overwrite)
        state, is_stream = self._allocated(), isinstance(self._buffer, StreamBuffer)
        if is_stream and data is None:
            write = updates.overwrite_steps(state, ids, offsets, mask, action=action, reward=reward, extras=extras)
        elif not is_stream and all(given is None for given in (offsets, action, reward, extras)):
            write = updates.overwrite_entries(state, ids, data, mask)
        else:
            takes = "offsets, action, reward and extras by name" if is_stream else "data"
            raise TypeError(f"overwrite: beside ids and mask, {type(self._buffer).__name__} takes only {takes}.")
        self._commit(state, write)

    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """The buffer's `end_episodes`."""
        self._needs(StreamBuffer.end_episodes)
        write = appends.end_episodes(env_shape(self._buffer.num_envs), mask)
        if self._state is not None:
            self._commit(self._state, write)

    def clear(self) -> None:
        """The buffer's `clear`."""
        if self._state is not None:
            self._commit(self._state, appends.clear() if isinstance(self._buffer, Buffer) else rollouts.clear())

    def sample(
        self,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | None = None,
    ) -> BatchT:
        """The buffer's `sample`, with a fresh key."""
        return self._draw(self._buffer.sample, batch_size, beta=beta, replace=replace, recent=recent)

    def sample_steps(self, batch_size: int | tuple[int, int], *, recent: int | None = None) -> StepBatch:
        """`EpisodeBuffer.sample_steps`, with a fresh key."""
        return self._draw(self._buffer.sample_steps, batch_size, recent=recent)

    def sample_goals(
        self,
        ids: ArrayLike,
        *,
        strategy: Strategy = "future",
        discount: Scalar | None = None,
        tail: Tail = "renormalize",
    ) -> Goals:
        """The buffer's `sample_goals`, with a fresh key."""
        return self._draw(self._buffer.sample_goals, ids, strategy=strategy, discount=discount, tail=tail)

    def relabel(
        self,
        batch: TransitionBatch,
        fn: Callable[..., Transition],
        goals: PyTree = None,
        *,
        where: ArrayLike | None = None,
    ) -> TransitionBatch:
        """`TransitionBuffer.relabel`."""
        return self._read(self._buffer.relabel, batch, fn, goals, where=where)

    def get(self, ids: ArrayLike) -> BatchT:
        """The buffer's `get`."""
        return self._read(self._buffer.get, ids)

    def newest(self, n: int) -> BatchT:
        """The buffer's `newest`."""
        return self._read(self._buffer.newest, n)

    def get_all(self) -> BatchT:
        """The buffer's `get_all`."""
        return self._read(self._buffer.get_all)

    @overload
    def history(self: "Stateful[Transition, EpisodeBatch]") -> StepBatch: ...
    @overload
    def history(self) -> Batch[Transition]: ...
    def history(self) -> Batch[Transition]:
        """The buffer's `history`."""
        return self._read(self._buffer.history)

    def extent(self, ids: ArrayLike) -> Extent:
        """The buffer's `extent`."""
        return self._read(self._buffer.extent, ids)

    def read(self, ids: ArrayLike, offsets: range | ArrayLike, *, pad: Padding = "zeros") -> Window:
        """The buffer's `read`."""
        return self._read(self._buffer.read, ids, offsets, pad=pad)

    def summary(self) -> dict[str, jax.Array]:
        """`EpisodeBuffer.summary`."""
        counts, means = dict.fromkeys(["episodes", "steps", "splits"], 0), {"mean_total": 0.0, "mean_length": 0.0}
        return self._ask(self._buffer.summary, counts | means)

    def size(self) -> jax.Array:
        """The buffer's `size`; `len` gives it as an int."""
        return self._ask(self._buffer.size, 0)

    def can_sample(self) -> jax.Array:
        """The buffer's `can_sample`."""
        return self._ask(self._buffer.can_sample, False)

    def is_full(self) -> jax.Array:
        """The buffer's `is_full`."""
        return self._ask(self._buffer.is_full, False)

    def max_priority(self) -> jax.Array:
        """The buffer's `max_priority`."""
        return self._ask(self._buffer.max_priority, 1.0)

    def dropped(self) -> jax.Array:
        """`RolloutBuffer.dropped`."""
        return self._ask(self._buffer.dropped, 0)

    def save(self, path: PathLike) -> None:
        """Saves the state as `jaxreplay.save` does, and the key with it."""
        key = {"data": jax.random.key_data(self._key).tolist(), "impl": str(jax.random.key_impl(self._key))}
        saving.save_with_notes(path, self._allocated(), {"key": key})

    def load(self, path: PathLike) -> None:
        """Continues from what `save` wrote, or from a bare state that `jaxreplay.save` wrote.

        Before anything is allocated, the file gives the data's structure if that is arrays in a
        `Transition`, dicts, lists or tuples. For other containers, call `init` first.
        """
        with directory.opened(path) as manifest, jax.default_device(self._device):
            if "" not in manifest["states"]:
                raise ValueError(
                    f"{path} holds a pytree, not the bare state of one buffer. Use jaxreplay.load, then set .state."
                )
            like = self._state
            if like is None:
                like = jax.eval_shape(self._buffer.init, file_format.decode_example(manifest["states"][""]["example"]))
            self.state = saving.load_opened(path, manifest, like)
        if key := manifest["notes"].get("key"):
            self._key = self._placed(jax.random.wrap_key_data(jnp.array(key["data"], jnp.uint32), impl=key["impl"]))

    @property
    def _env_axes(self) -> int:
        return len(env_shape(getattr(self._buffer, "num_envs", None)))

    def _needs(self, method: Callable[..., object]) -> None:
        """Raises `AttributeError`, as a read does by itself, if the buffer has no such method."""
        getattr(self._buffer, method.__name__)

    def _placed(self, tree: Result) -> Result:
        return tree if self._device is None else cast(Result, jax.device_put(tree, self._device))

    def _allocate(self, example: PyTree) -> Any:
        with jax.default_device(self._device):
            return _untraced(self._placed(self._buffer.init(example)))

    def _allocated(self) -> Any:
        if self._state is None:
            raise NotEnoughData("The buffer has 0 items and no store yet, and this call needs 1. Call add or init.")
        return self._state

    def _state_for(self, data: PyTree, leading_axes: int) -> Any:
        """The state, or a new one that is kept only if the call succeeds."""
        if self._state is not None:
            return self._state
        spec = spec_of("data", data)
        if leading_axes and type(data) is list:
            raise TypeError(
                "data: a list is one pytree here, not a list of steps. Stack the steps along a leading axis, "
                "or call init(example) first if each step is a list."
            )
        for path, leaf in jax.tree_util.tree_leaves_with_path(spec):
            if leaf.ndim < leading_axes:
                raise ValueError(
                    f"data{jax.tree_util.keystr(path)}: expected {leading_axes} leading axes for time and "
                    f"environments, got shape {leaf.shape}. Stack every leaf alike."
                )
        return self._allocate(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading_axes:], x.dtype), spec))

    def _commit(self, state: State, write: Write) -> None:
        if write is not NOTHING:
            write = self._placed(_untraced(write))  # under vmap, the call would donate before it is refused
            self._state = _untraced(_apply_in_place(write, state))

    def _read(self, method: Callable[..., Result], *arguments: PyTree, **options: PyTree) -> Result:
        arguments, options = jax.tree.map(
            lambda given: self._placed(given) if isinstance(given, jax.Array) else given, (arguments, options)
        )
        return _untraced(method(self._allocated(), *arguments, **options))

    def _draw(self, method: Callable[..., Result], argument: PyTree, **options: PyTree) -> Result:
        following, key = _split(self._key)
        batch = self._read(method, key, argument, **options)
        self._key = following
        return batch

    def _ask(self, method: Callable[..., Result], unallocated: PyTree) -> Result:
        return _untraced(jax.tree.map(jnp.asarray, unallocated) if self._state is None else method(self._state))


def _untraced(result: Result) -> Result:
    """A trace would keep today's state and key for good, and so return the same batch at every call."""
    if not is_concrete(result):
        raise TypeError(
            "Stateful is for Python loops, and was called under jit or another trace. Call it outside and "
            "pass the batch in, or use the buffer's own methods with a state."
        )
    return result


_apply_in_place = jax.jit(Write.apply, donate_argnums=1)


@compiled
def _split(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))
