"""A buffer that keeps its own state and key, for Python loops."""

# Which methods the buffer has is known only at run time, so the signatures here give their results' types.
# mypy: no-warn-return-any

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, cast, overload

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxreplay.base.paths import PathLike
from jaxreplay.base.settings import Scalar, check_size, enable_x64, env_shape, is_tracing, is_x64
from jaxreplay.base.step import Transition
from jaxreplay.base.types import ArrayLike, Data, Padding, PyTree
from jaxreplay.base.validation import as_array, spec_of
from jaxreplay.buffers import choices
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.buffers.episode import EpisodeBatch, EpisodeBuffer, StepBatch
from jaxreplay.buffers.goals import Goals, Strategy, Tail
from jaxreplay.buffers.item import ItemBuffer
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.queue import Queue
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.buffers.transition import TransitionBatch
from jaxreplay.checkpoint import directory, file_format, saving
from jaxreplay.host import calls
from jaxreplay.host.calls import Flat, Key
from jaxreplay.host.in_place_state import Call, InPlaceState, Supply
from jaxreplay.host.placement import Placement, Router
from jaxreplay.host.prefetching import Batches
from jaxreplay.reading.around import Extent
from jaxreplay.reading.windows import Window
from jaxreplay.writing import appends, queues, rollouts, updates
from jaxreplay.writing.write import NOTHING, Append, Write

AnyBuffer = Buffer | RolloutBuffer | Queue
BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Batch[Data])
StreamBatch = TypeVar("StreamBatch", bound=Batch)
Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])

_REMADE = "_lock", "_placement", "_routers", "_keeper", "_settings"  # when a pickle is read


def _whole(method: Method) -> Method:
    """The method in its turn among threads, and never under a trace."""

    @functools.wraps(method)
    def locked(self: "Stateful", *arguments: Any, **options: Any) -> Any:
        _refuse_traces((arguments, options))
        with self._lock:
            return method(self, *arguments, **options)

    return cast(Method, locked)


class Stateful(Generic[Data, BatchT]):
    """A buffer that keeps its own state and key, for Python loops and threads. Its writes are in place.

    It has the methods of the buffer that it wraps, without their `state` and `key` arguments. Shapes are the same, and
    a method that writes returns None. A call raises whatever the buffer's would on a concrete state, and then has
    changed nothing. It is not for use under `jit`, where a call raises `TypeError`.

    You need not call `init`: the first `add` or `extend` allocates the state for data like its own. For an `ItemBuffer`
    or a `Queue`, that first `add` is taken as one entry, and that first `extend` as many along one axis.

    Any number of threads may call it. Each call happens whole, and no two draws share a key. After any exception,
    `KeyboardInterrupt` included, the state is usable and holds that call's data wholly or not at all.

    For a type checker, `Stateful[Step]` holds data in a `Step`. Around a buffer of `Transition`s the type is inferred,
    as in `Stateful[Transition, TransitionBatch]`.

    Args:
        buffer: Any buffer, or a `Queue`.
        seed: The seed of the random draws.
        device: Where the state lives, as a device or a sharding that replicates. None means JAX's default device.
        batch_device: Where batches go, as a device or a sharding for their leading axes. If None they stay beside the
            state, except that from a CPU they go to JAX's default device if that is an accelerator.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> replay = jxr.Stateful(jxr.ItemBuffer(100))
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
        batch_device: Any = None,
    ) -> None: ...
    @overload
    def __init__(self, buffer: AnyBuffer, *, seed: int = 0, device: Any = None, batch_device: Any = None) -> None: ...
    def __init__(self, buffer: AnyBuffer, *, seed: int = 0, device: Any = None, batch_device: Any = None) -> None:
        check_size("seed", seed, 0)
        self._lock, self._device, self._batch_device = threading.RLock(), device, batch_device
        self._placement, self._routers = Placement(device, batch_device), (Router(), Router())
        self._keeper: InPlaceState | None = None
        self.buffer, self.key = buffer, jax.random.key(seed)

    @property
    def buffer(self) -> Any:
        """The wrapped buffer.

        You may assign another. Once there is a state, it may differ only in settings that are applied when reading,
        such as `gamma`.
        """
        return self._buffer

    @buffer.setter
    @_whole
    def buffer(self, buffer: AnyBuffer) -> None:
        if not isinstance(buffer, Buffer | RolloutBuffer | Queue):
            raise TypeError(f"buffer: expected a buffer such as ItemBuffer(1000), got {buffer!r}.")
        if self._keeper is not None:
            buffer._check(self._keeper.state())
            self._keeper.supply = Supply()
        # On the device already, its numbers cost a draw no transfers.
        self._buffer, self._settings = cast(Any, buffer), self._placement.state(Flat(*jax.tree.flatten(buffer)))

    @property
    @_whole
    def key(self) -> jax.Array:
        """The key from which the next draws come. It may be set, and `save` keeps it."""
        return jnp.copy(self._key.typed())

    @key.setter
    @_whole
    def key(self, key: jax.Array) -> None:
        self._key = self._placement.state(Key.of(key))

    @property
    def state(self) -> Any:
        """The buffer's state, or None before it is allocated. The next write donates it: copy what you keep."""
        with self._lock:
            return self._keeper and self._keeper.state()

    @state.setter
    @_whole
    def state(self, state: Any) -> None:
        self._hold(self._keeper_of(state), self._key.typed())

    def __len__(self) -> int:
        return int(self.size())

    def __repr__(self) -> str:
        with self._lock:
            return f"Stateful({self._keeper or self._buffer!r})"

    @_whole
    def __getstate__(self) -> dict[str, Any]:
        """Under the names that every release has pickled, with any attributes of the user's."""
        held = {name: value for name, value in vars(self).items() if name not in _REMADE}
        return held | {"_state": self.state, "_key": self.key}

    def __setstate__(self, held: dict[str, Any]) -> None:
        Stateful.__init__(self, held["_buffer"], device=held["_device"], batch_device=held.get("_batch_device"))
        vars(self).update((name, value) for name, value in held.items() if name not in ("_state", "_key"))
        self.key = held["_key"]
        if held["_state"] is not None:
            self.state = held["_state"]

    @_whole
    def init(self, example: PyTree) -> None:
        """Allocates an empty state in place of any other. `example` is one step without batch axes."""
        self._hold(self._allocate(example), self._key.typed())

    def add(self, data: PyTree, *, mask: ArrayLike | None = None, priorities: ArrayLike | None = None) -> None:
        """Adds one step of each environment, as [`Buffer.add`][jaxreplay.Buffer.add] does.

        If the buffer has `num_envs`, then `mask`, `priorities` and the leaves of `data` have a leading axis
        `[num_envs]`.
        """
        with self._lock:
            if self._keeper is None or is_tracing() or not self._keeper.stage_if_validated((data, mask, priorities)):
                self._append(data, mask, priorities, many=False)

    def extend(self, data: PyTree, *, mask: ArrayLike | None = None, priorities: ArrayLike | None = None) -> None:
        """Adds `T` steps of each environment, as [`Buffer.extend`][jaxreplay.Buffer.extend] does.

        `mask`, `priorities` and the leaves of `data` have the leading axes `[T]` or `[T, num_envs]`. A few compiled
        programs serve every `T`.
        """
        self._needs(Buffer.extend)
        self._append(data, mask, priorities, many=True)

    @_whole
    def add_at(self, data: PyTree, step: ArrayLike, env: ArrayLike | None = None) -> None:
        """Writes cells of a rollout, as [`RolloutBuffer.add_at`][jaxreplay.RolloutBuffer.add_at] does.

        `step` and `env` are ints or arrays `[*B]`. The leaves of `data` start with `[*B]`, or with `[*B, num_envs]` if
        the buffer has `num_envs` and `env` is None.
        """
        self._needs(RolloutBuffer.add_at)
        axes = as_array("step", step).ndim
        keeper = self._keeper_for(data, axes + self._env_axes if env is None else max(axes, as_array("env", env).ndim))
        self._write(keeper, rollouts.add_at(keeper.state(), data, *self._placement.arguments((step, env))))

    @_whole
    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Sets priorities, as [`Buffer.update_priorities`][jaxreplay.Buffer.update_priorities] does.

        `ids` and `priorities` have one shape, `[*B]`.
        """
        self._needs(Buffer.update_priorities)
        keeper = self._allocated()
        if (write := updates.update_priorities(keeper.like, ids, priorities)) is not NOTHING:
            self._write(keeper, write)

    @_whole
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
        """Replaces stored data at the `ids` `[*B]`, with new values whose leaves start with `[*B]`.

        An `ItemBuffer` takes `data`, as in [`ItemBuffer.overwrite`][jaxreplay.ItemBuffer.overwrite]. A buffer of
        `Transition`s takes the four arguments after it, as in
        [`TransitionBuffer.overwrite`][jaxreplay.TransitionBuffer.overwrite].
        """
        self._needs(ItemBuffer.overwrite)
        state, is_stream = self._allocated().like, isinstance(self._buffer, StreamBuffer)
        if is_stream and data is None:
            write = updates.overwrite_steps(state, ids, offsets, mask, action=action, reward=reward, extras=extras)
        elif not is_stream and all(given is None for given in (offsets, action, reward, extras)):
            write = updates.overwrite_entries(state, ids, data, mask)
        else:
            takes = "offsets, action, reward and extras by name" if is_stream else "data"
            raise TypeError(f"overwrite: beside ids and mask, {type(self._buffer).__name__} takes only {takes}.")
        self._write(self._allocated(), write)

    @_whole
    def end_episodes(self, mask: ArrayLike | None = None) -> None:
        """Marks unfinished episodes as truncated, after you have reset environments in mid-episode.

        `mask` is `[num_envs]` or None for all, as in
        [`TransitionBuffer.end_episodes`][jaxreplay.TransitionBuffer.end_episodes].
        """
        self._needs(StreamBuffer.end_episodes)
        write = appends.end_episodes(env_shape(self._buffer.num_envs), mask)
        if self._keeper is not None:
            self._write(self._keeper, write)

    @_whole
    def clear(self) -> None:
        """Empties the buffer, as [`Buffer.clear`][jaxreplay.Buffer.clear] does."""
        if self._keeper is not None:
            kind = (
                appends if isinstance(self._buffer, Buffer) else queues if isinstance(self._buffer, Queue) else rollouts
            )
            self._keeper.supply = Supply()
            self._write(self._keeper, kind.clear())

    @_whole
    def take(self, n: int) -> BatchT:
        """Removes a queue's oldest `n` entries, as [`Queue.take`][jaxreplay.Queue.take] does.

        It returns only the batch, whose leaves start with the axis `[n]`.
        """
        self._needs(Queue.take)
        self._buffer._check_take(self._allocated().state(), n)
        return self._placement.batch(self._allocated().run(calls.take(int(n))))

    def sample(
        self,
        batch_size: int | tuple[int, int],
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        recent: int | None = None,
    ) -> BatchT:
        """Draws a batch with a fresh key, as [`Buffer.sample`][jaxreplay.Buffer.sample] does.

        Its leaves start with the axes `[batch_size]`, or `[num_batches, batch_size]` if you pass that pair.
        """
        self._needs(Buffer.sample)
        shape = self._buffer._check_draw(batch_size, beta, replace, recent)
        return self._draw(calls.sample(shape, bool(replace)), beta, recent, 1 if replace else shape[-1])

    def sample_steps(self, batch_size: int | tuple[int, int], *, recent: int | None = None) -> StepBatch:
        """Draws steps with a fresh key, as [`EpisodeBuffer.sample_steps`][jaxreplay.EpisodeBuffer.sample_steps] does.

        The batch's leaves start with the axes `[batch_size]`, or `[num_batches, batch_size]` if you pass that pair.
        """
        self._needs(EpisodeBuffer.sample_steps)
        return self._draw(calls.sample_steps(choices.batch_shape(batch_size)), None, recent, 0)

    def batches(self, batch_size: int | tuple[int, int], *, prefetch: int = 2, **options: Any) -> Batches[BatchT]:
        """Returns an endless iterator of batches like those of `sample`, which a thread draws ahead.

        The thread waits until `can_sample` is true. Use the iterator in a `with` block, whose end ends the thread. An
        error in that thread is raised by `next`.

        Args:
            batch_size: The number of rows, or `(num_batches, batch_size)`, which every leaf of a batch starts with.
            prefetch: How many batches to keep ready on `batch_device`. Each was drawn by the priorities and from the
                steps of that many batches ago. With 0, `next` waits for a new draw.
            **options: The keyword arguments of `sample`. To anneal `beta`, leave it out and assign `buffer` now and
                then.

        Examples:
            >>> import numpy as np, jaxreplay as jxr
            >>> replay = jxr.Stateful(jxr.ItemBuffer(100))
            >>> replay.extend(np.arange(10))
            >>> with replay.batches(4) as batches:
            ...     next(batches).data.shape
            (4,)
        """
        self._needs(Buffer.sample)
        check_size("prefetch", prefetch, 0)
        choices.batch_shape(batch_size)
        is_ready = False

        def draw() -> BatchT | None:
            nonlocal is_ready
            if is_ready:
                with contextlib.suppress(NotEnoughData):  # as after a `clear`
                    return self.sample(batch_size, **options)
            with self._lock:
                is_ready = bool(self.can_sample())
                return self.sample(batch_size, **options) if is_ready else None

        return Batches(enable_x64(is_x64())(draw), prefetch)  # a thread starts with JAX's global settings

    @_whole
    def sample_goals(
        self,
        ids: ArrayLike,
        *,
        strategy: Strategy = "future",
        discount: Scalar | None = None,
        tail: Tail = "renormalize",
    ) -> Goals:
        """Draws one goal for each of the `ids` `[*B]`, with a fresh key. Every leaf of the result starts with `[*B]`.

        The options are those of [`TransitionBuffer.sample_goals`][jaxreplay.TransitionBuffer.sample_goals].
        """
        following, key = self._key.split()
        goals = self._read(self._buffer.sample_goals, key, ids, strategy=strategy, discount=discount, tail=tail)
        self._key = following
        return goals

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
    def history(self: "Stateful[Transition, EpisodeBatch]") -> StepBatch: ...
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

    @_whole
    def save(self, path: PathLike) -> None:
        """Saves the state as `jaxreplay.save` does, and the key with it. Other threads' calls wait meanwhile."""
        key = {"data": self._key.data.tolist(), "impl": str(self._key.impl)}
        saving.save_with_notes(path, self._allocated().state(), {"key": key})

    @_whole
    def load(self, path: PathLike) -> None:
        """Continues from what `save` wrote, or from a bare state that `jaxreplay.save` wrote.

        Before anything is allocated, the file gives the data's structure if that is arrays in a
        `Transition`, dicts, lists or tuples. For other containers, call `init` first.

        A store that has been written or assigned stays until the new one is whole, so that a failed load loses
        nothing. That needs room for both. One that is fresh from `init` is freed first.
        """
        with directory.opened(path) as manifest, self._placement.as_default():
            if "" not in manifest["states"]:
                raise ValueError(
                    f"{path} holds a pytree, not the bare state of one buffer. Use jaxreplay.load, then set .state."
                )
            if self._keeper is None:
                like = jax.eval_shape(self._buffer.init, file_format.decode_example(manifest["states"][""]["example"]))
            else:
                like = self._keeper.like if self._keeper.release_if_empty() else self._keeper.state()
            keeper, key = self._keeper_of(saving.load_opened(path, manifest, like)), self._key.typed()
        if saved := manifest["notes"].get("key"):
            key = jax.random.wrap_key_data(jnp.array(saved["data"], jnp.uint32), impl=saved["impl"])
        self._hold(keeper, key)

    @property
    def _env_axes(self) -> int:
        return len(env_shape(getattr(self._buffer, "num_envs", None)))

    def _needs(self, method: Callable[..., object]) -> None:
        """Raises `AttributeError`, as a read does by itself, if the buffer has no such method."""
        getattr(self._buffer, method.__name__)

    def _hold(self, keeper: InPlaceState, key: jax.Array) -> None:
        """The key is placed anew, since it has gone wherever the last state was."""
        self._keeper, self._key = keeper, self._placement.state(Key.of(key))

    def _keeper_of(self, state: Any) -> InPlaceState:
        self._buffer._check(state)
        return InPlaceState(self._placement.state(state))

    def _allocate(self, example: PyTree) -> InPlaceState:
        buffer, placement, spec = self._buffer, self._placement, spec_of("example", example)

        def init() -> Any:
            with placement.as_default():
                return placement.state(buffer.init(spec))

        return InPlaceState(init(), again=init)

    def _allocated(self) -> InPlaceState:
        if self._keeper is None:
            raise NotEnoughData("The buffer has 0 items and no store yet, and this call needs 1. Call add or init.")
        return self._keeper

    def _keeper_for(self, data: PyTree, leading_axes: int) -> InPlaceState:
        """The keeper, or a new one that is kept only if the call succeeds."""
        return self._keeper or self._allocate(calls.example_from(data, leading_axes))

    @_whole
    def _append(self, data: PyTree, mask: ArrayLike | None, priorities: ArrayLike | None, *, many: bool) -> None:
        if self._keeper is None and isinstance(self._buffer, StreamBuffer):
            calls.check_first_steps(data, self._buffer.num_envs, many)
        keeper, buffer = self._keeper_for(data, self._env_axes + many), self._buffer
        if priorities is not None and not isinstance(buffer, Buffer):
            raise TypeError(f"priorities: a {type(buffer).__name__} has none.")
        given, ignores_state = (data, mask, priorities), isinstance(buffer, Buffer) and not buffer._rule.splits
        (data, mask, priorities), on_host = self._routers[many].route(given)
        # A queue's room, a rollout's cells and an episode's length are checked against the state itself.
        if isinstance(buffer, Buffer):
            write: Write = appends.add(
                keeper.like if ignores_state else keeper.state(), data, mask, priorities, many=many
            )
        elif isinstance(buffer, Queue):
            write = queues.add(keeper.state(), data, mask)
        else:
            write = rollouts.add(keeper.state(), data, self._placement.arguments(mask))
        if on_host and isinstance(write, Append):
            keeper.stage(write, given if ignores_state and not many else None)
            self._keeper = keeper
        else:
            self._write(keeper, write)

    def _write(self, keeper: InPlaceState, write: Write) -> None:
        keeper.write(self._placement.arguments(write))
        self._keeper = keeper

    @_whole
    def _read(self, method: Callable[..., Result], *arguments: PyTree, **options: PyTree) -> Result:
        placed = jax.tree.map(
            lambda given: self._placement.arguments(given) if isinstance(given, jax.Array) else given,
            (arguments, options),
        )
        return self._placement.batch(method(self._allocated().state(), *placed[0], **placed[1]))

    def _draw(self, call: Call, beta: Scalar | None, recent: int | None, needed: int) -> Any:
        _refuse_traces(options := (beta, recent))
        if beta is not None or recent is not None:
            options = self._placement.arguments(calls.draw_options(beta, recent))
        while True:
            with self._lock:
                keeper = self._allocated()
                self._key, batch, spare = keeper.run(call, self._key, self._settings, *options)
                if self._key.data.committed and not keeper.is_committed:  # it would draw the store to its device
                    self._key = Key.of(self._key.typed())
                steps, supply = keeper.steps, keeper.supply
            # Only `int` waits for the device, and so it is outside the lock.
            if needed <= 1 and supply.lasts(steps):
                return self._placement.batch(batch)
            if (spare := int(spare)) >= 0:
                supply.note(steps, spare)
                return self._placement.batch(batch)
            with self._lock:  # raises, unless another thread has added enough since
                choices.require_enough(self._allocated().state(), self._buffer.min_size, recent, needed)

    @_whole
    def _ask(self, method: Callable[..., Result], unallocated: PyTree) -> Result:
        if self._keeper is None:
            return jax.tree.map(jnp.asarray, unallocated)
        return self._keeper.run(calls.ask(method.__name__), self._settings)


def _refuse_traces(arguments: PyTree) -> None:
    """A trace would keep today's state and key for good, and so return the same batch at every call."""
    if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        raise TypeError(
            "Stateful is for Python loops, and was called under jit or another trace. Call it outside and "
            "pass the batch in, or use the buffer's own methods with a state."
        )
