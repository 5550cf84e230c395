"""What the methods of `Stateful` share: the lock, the buffer, the key and the state."""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from typing_extensions import TypeVar

from jaxreplay.base.settings import check_size, is_tracing
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import spec_of
from jaxreplay.buffers.any_buffer import AnyBuffer
from jaxreplay.buffers.batch import Batch, NotEnoughData
from jaxreplay.host.calls import FlatBuffer, Key, ask
from jaxreplay.host.in_place_state import InPlaceState, Supply
from jaxreplay.host.placement import Placement, Router
from jaxreplay.host.ratio import Ratio
from jaxreplay.host.waiting import Waiting
from jaxreplay.writing.write import NOTHING, Write

BatchT = TypeVar("BatchT", bound=Batch, covariant=True)
Method = TypeVar("Method", bound=Callable[..., Any])


def in_turn(method: Method) -> Method:
    """Makes a method wait for its turn among threads, and refuse to run under a trace."""

    @functools.wraps(method)
    def locked(self: "Core", *arguments: Any, **options: Any) -> Any:
        refuse_traces((arguments, options))
        with self._lock:
            return method(self, *arguments, **options)

    return cast(Method, locked)


def refuse_traces(arguments: PyTree) -> None:
    """A trace would keep today's state and key for good, and so return the same batch at every call."""
    if is_tracing() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        raise TypeError(
            "Stateful is for Python loops, and was called under jit or another trace. Call it outside and "
            "pass the batch in, or use the buffer's own methods with a state."
        )


class Core:
    """The classes in `write_methods`, `read_methods` and `draw_methods` build on this, and `Stateful` joins them."""

    def __init__(self, buffer: AnyBuffer, seed: int, device: Any, batch_device: Any) -> None:
        check_size("seed", seed, 0)
        self._lock, self._device, self._batch_device = threading.RLock(), device, batch_device
        self._placement, self._routers = Placement(device, batch_device), (Router(), Router())  # for add and extend
        self._in_place: InPlaceState | None = None
        self._waiting = Waiting(self._lock)
        self._ratio: Ratio | None = None
        self.buffer, self.key = buffer, jax.random.key(seed)

    @property
    def buffer(self) -> Any:
        """The wrapped buffer.

        You may assign another. Once there is a state, it may differ only in settings that are applied when reading,
        such as `gamma`.
        """
        return self._buffer

    @buffer.setter
    @in_turn
    def buffer(self, buffer: AnyBuffer) -> None:
        if not isinstance(buffer, AnyBuffer):
            raise TypeError(f"buffer: expected a buffer such as ItemBuffer(1000), got {buffer!r}.")
        if self._in_place is not None:
            buffer._check(self._in_place.state())
            self._in_place.supply = Supply()
        # The buffer's numbers, such as `gamma`, go to the device once here rather than with every draw.
        self._buffer, self._settings = cast(Any, buffer), self._placement.state(FlatBuffer(*jax.tree.flatten(buffer)))
        self._waiting.wake()

    @property
    @in_turn
    def key(self) -> jax.Array:
        """The key from which the next draws come. It may be set, and `save` keeps it."""
        return jnp.copy(self._key.typed())

    @key.setter
    @in_turn
    def key(self, key: jax.Array) -> None:
        self._key = self._placement.state(Key.of(key))

    @property
    def state(self) -> Any:
        """The buffer's state, or None before it is allocated. The next write donates it: copy what you keep."""
        with self._lock:
            return self._in_place and self._in_place.state()

    @state.setter
    @in_turn
    def state(self, state: Any) -> None:
        self._go_on_with(self._taken_over(state), self._key.typed())

    def close(self) -> None:
        """Wakes every call that waits with a `RuntimeError`, and ends the iterators of `batches`.

        From then on `add`, `extend`, `sample`, `sample_steps` and `learn` raise that error too. The data stays: you may
        still read it, `save` it, and `take` what is left in a `Queue`. A signal handler may call this.
        """
        with self._lock:
            self._waiting.is_closed = True
            self._waiting.wake()

    def _keep_ratio(self, samples_per_insert: float | None, tolerance: float | None) -> None:
        if samples_per_insert is None and tolerance is None:
            return
        if samples_per_insert is None or tolerance is None:
            raise TypeError(
                "samples_per_insert and tolerance: give both or neither. The tolerance is in rows, and must cover the "
                "largest draw, and samples_per_insert times the steps of the largest write."
            )
        if not hasattr(self._buffer, "sample"):
            raise TypeError(f"samples_per_insert: a {type(self._buffer).__name__} is not sampled. Use timeout alone.")
        self._ratio = Ratio(self._waiting, samples_per_insert, tolerance)

    def _count_from(self, owed: float | None) -> None:
        """Sets the count of the ratio, if there is one. With None it starts when the buffer can next sample."""
        if self._ratio is not None:
            self._ratio.start_from(owed)

    def _can_sample(self) -> bool:
        if (in_place := self._in_place) is None:
            return False
        return in_place.supply.lasts(in_place.steps) or bool(in_place.run(ask("can_sample"), self._settings))

    def _needs(self, method: Callable[..., object]) -> None:
        """Raises `AttributeError`, as a read does by itself, if the buffer has no such method."""
        getattr(self._buffer, method.__name__)

    @in_turn
    def _update(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        in_place = self._allocated()
        if (write := self._buffer._prepare_update(in_place.like, ids, priorities)) is not NOTHING:
            self._write(in_place, write)

    def _write(self, in_place: InPlaceState, write: Write) -> None:
        in_place.write(self._placement.arguments(write))
        self._in_place = in_place
        self._waiting.wake()

    def _go_on_with(self, in_place: InPlaceState, key: jax.Array) -> None:
        """Replaces the state. The key is placed anew, since a draw leaves it on the device of the old state."""
        self._in_place, self._key = in_place, self._placement.state(Key.of(key))
        self._count_from(None)
        self._waiting.wake()

    def _taken_over(self, state: Any) -> InPlaceState:
        self._buffer._check(state)
        return InPlaceState(self._placement.state(state))

    def _allocate(self, example: PyTree) -> InPlaceState:
        buffer, placement, spec = self._buffer, self._placement, spec_of("example", example)
        device = placement.device_for_new_state()

        def init() -> Any:
            with jax.default_device(device):
                return placement.state(buffer.init(spec))

        return InPlaceState(init(), again=init)

    def _allocated(self) -> InPlaceState:
        if self._in_place is None:
            raise NotEnoughData("The buffer has 0 items and no store yet, and this call needs 1. Call add or init.")
        return self._in_place
