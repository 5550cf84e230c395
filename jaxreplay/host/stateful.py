"""A buffer that keeps its own state and key, for Python loops. Here it is put together, saved and copied."""

import copy
from collections.abc import Callable
from typing import Any, Generic, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import TypeVar

from jaxreplay.base.paths import PathLike
from jaxreplay.base.step import Transition
from jaxreplay.base.types import Data
from jaxreplay.buffers.batch import Batch
from jaxreplay.buffers.protocol import Buffer
from jaxreplay.buffers.queue import Queue
from jaxreplay.buffers.ranked import RankedBuffer
from jaxreplay.buffers.reservoir import Reservoir
from jaxreplay.buffers.rollout import RolloutBuffer
from jaxreplay.buffers.sequence import SequenceBatch
from jaxreplay.buffers.stream import StreamBuffer
from jaxreplay.buffers.trajectory import TrajectoryBuffer
from jaxreplay.checkpoint import directory, file_format, loading, saving
from jaxreplay.host import device_names
from jaxreplay.host.calls import Key
from jaxreplay.host.core import Core, in_turn
from jaxreplay.host.draw_methods import DrawMethods
from jaxreplay.host.write_methods import WriteMethods
from jaxreplay.storage.bits import is_key

BatchT = TypeVar("BatchT", bound=Batch, covariant=True, default=Batch[Data])
StreamBatch = TypeVar("StreamBatch", bound=Batch)

AnyKind = Buffer | RolloutBuffer | Queue | Reservoir | RankedBuffer

_REMADE = "_lock", "_placement", "_routers", "_in_place", "_settings", "_waiting", "_ratio"  # a copy makes its own
_DEVICES = "_device", "_batch_device"


class Stateful(WriteMethods[BatchT], DrawMethods[BatchT], Generic[Data, BatchT]):
    """A buffer that keeps its own state and key, for Python loops and threads. Its writes are in place.

    It has the methods of the buffer that it wraps, without their `state` and `key` arguments. Shapes are the same, and
    a method that writes returns None. A call raises whatever the buffer's would on a concrete state, and then has
    changed nothing. It is not for use under `jit`, where a call other than `save` raises `TypeError`.

    You need not call `init`: the first `add` or `extend` allocates the state for data like its own. For an
    `ItemBuffer`, a `Queue` or a `Reservoir`, that first `add` is taken as one entry, and that first `extend` as many
    along one axis.

    Any number of threads may call it. Each call happens whole, and no two draws share a key. After any exception,
    `KeyboardInterrupt` included, the state is usable and holds that call's data wholly or not at all.

    `copy.copy`, `copy.deepcopy` and `pickle` each take a snapshot of the state and the key, also while other threads
    write. The copy is independent of the original.

    For a type checker, `Stateful[Step]` holds data in a `Step`. Around a buffer of `Transition`s the type is inferred,
    as in `Stateful[Transition, TransitionBatch]`.

    Args:
        buffer: Any buffer, or a `Queue`.
        seed: The seed of the random draws.
        device: Where the state lives, as a device or a sharding that replicates. None means JAX's default device.
        batch_device: Where batches go, as a device or a sharding for their leading axes. If None they stay beside the
            state, except that from a CPU they go to JAX's default device if that is an accelerator.
        samples_per_insert: How many rows are to be drawn for each step that is added, from the moment that the buffer
            can first sample. A call of the side that is ahead waits for another thread's. Masked steps do not count.
            The count starts anew after `clear`, `init` or an assignment of `state`, and is kept by `save` and copies.
        tolerance: By how many rows the draws may be ahead or behind. It is required with `samples_per_insert`. Once the
            count has started, a call that is worth more rows than this raises `ValueError`.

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
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self: "Stateful[Data, SequenceBatch[Data]]",
        buffer: TrajectoryBuffer,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        buffer: AnyKind,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
    ) -> None: ...
    def __init__(
        self,
        buffer: AnyKind,
        *,
        seed: int = 0,
        device: Any = None,
        batch_device: Any = None,
        samples_per_insert: float | None = None,
        tolerance: float | None = None,
    ) -> None:
        Core.__init__(self, buffer, seed, device, batch_device)
        self._keep_ratio(samples_per_insert, tolerance)

    def save(self, path: PathLike, *, local: bool = False) -> None:
        """Saves the state as `jaxreplay.save` does, and the key with it. Other threads' calls wait meanwhile.

        A signal handler may call it, also during another call or while JAX is tracing. A call that the signal
        interrupted is saved wholly or not at all. Inside a jitted function it saves once, while that is traced.

        Under `jax.distributed`, pass `local=True` and a path of this process's own, here and to `load`.

        Raises:
            NotEnoughData: If nothing is allocated yet, as before the first `init`, `add` or `load`.
            RuntimeError: If a signal handler calls it during a `load` of the same path.
        """
        with self._lock:
            notes = {"key": self._key.as_json()} | ({"rows_owed": self._ratio.owed} if self._ratio else {})
            saving.save_with_notes(path, self._allocated().state(), notes, local=local)

    @in_turn
    def load(self, path: PathLike, *, local: bool = False) -> None:
        """Continues from what `save` wrote, or from a bare state that `jaxreplay.save` wrote.

        Before anything is allocated, the file gives the data's structure if that is arrays in a
        `Transition`, dicts, lists or tuples. For other containers, call `init` first.

        A store that has been written or assigned stays until the new one is whole, so that a failed load loses
        nothing. That needs room for both. One that is fresh from `init` is freed first.
        """
        # The folder stays locked until the new state is in place, or a signal handler could save the old one over it.
        with directory.opened(path) as manifest:
            if "" not in manifest["states"]:
                raise ValueError(
                    f"{path} holds a pytree, not the bare state of one buffer. Use jaxreplay.load, then set .state."
                )
            with jax.default_device(self._placement.device_for_new_state()):
                if self._in_place is None:
                    example = file_format.decode_example(manifest["states"][""]["example"])
                    like = jax.eval_shape(self._buffer.init, example)
                else:
                    like = self._in_place.like if self._in_place.release_if_empty() else self._in_place.state()
                in_place = self._taken_over(loading.load_opened(path, manifest, like, local=local))
            saved = manifest["notes"].get("key")
            self._go_on_with(in_place, (Key.from_json(saved) if saved else self._key).typed())
            self._count_from(manifest["notes"].get("rows_owed"))

    def __repr__(self) -> str:
        if "_key" not in vars(self):  # a debugger may print one whose constructor has raised
            return "Stateful(unfinished)"
        with self._lock:
            return f"Stateful({self._in_place or self._buffer!r})"

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new._restore(self._snapshot(jnp.copy))
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = object.__new__(type(self))
        snapshot = self._snapshot(jnp.copy)
        ready = {name: snapshot.pop(name) for name in ("_state", *_DEVICES)}
        new._restore(copy.deepcopy(snapshot, memo) | ready)
        return new

    def __getstate__(self) -> dict[str, Any]:
        snapshot = self._snapshot(_own_host_copy)
        return snapshot | {name: device_names.name_of(snapshot[name]) for name in _DEVICES}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._restore(pickled | {name: device_names.find(pickled.get(name)) for name in _DEVICES})

    @in_turn
    def _snapshot(self, copy_of: Callable[[jax.Array], Any]) -> dict[str, Any]:
        """All attributes, a user's too, under the names that every release has pickled.

        The state is copied under the lock, because another thread's next write donates it.
        """
        attributes = {name: value for name, value in vars(self).items() if name not in _REMADE}
        if (ratio := self._ratio) is not None:
            attributes["_ratio"] = ratio.samples_per_insert, ratio.tolerance, ratio.owed
        return attributes | {"_state": jax.tree.map(copy_of, self.state), "_key": self.key}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        Core.__init__(self, snapshot["_buffer"], 0, snapshot["_device"], snapshot["_batch_device"])
        vars(self).update((name, value) for name, value in snapshot.items() if name not in ("_state", "_key", "_ratio"))
        self.key = snapshot["_key"]
        if snapshot["_state"] is not None:
            self.state = snapshot["_state"]
        samples_per_insert, tolerance, owed = snapshot.get("_ratio", (None, None, None))
        self._keep_ratio(samples_per_insert, tolerance)
        self._count_from(owed)


def _own_host_copy(array: jax.Array) -> Any:
    """On a CPU, NumPy would otherwise get a view of the very memory that the next write changes."""
    if is_key(array.dtype):  # which NumPy cannot hold
        return jnp.copy(array)
    return np.array(array) if any(device.platform == "cpu" for device in array.devices()) else np.asarray(array)
