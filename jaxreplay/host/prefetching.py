"""Batches that a thread draws ahead of their use."""

import atexit
import queue
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import jax

from jaxreplay.host.waiting import Closed, Errand

Item = TypeVar("Item", covariant=True)

_RUNNING: weakref.WeakSet["_Drawer"] = weakref.WeakSet()


class Batches(Iterator[Item], Generic[Item]):
    """An endless iterator. Its thread ends with its `with` block, at `close`, at an error or when it is dropped."""

    def __init__(self, draw: Callable[[], Item], prefetch: int, wake: Callable[[], None]) -> None:
        """`draw` may wait, and `wake` makes it see at once that its thread has been called off."""
        self._wanted: queue.SimpleQueue[None] = queue.SimpleQueue()  # an entry for each batch to draw
        self._ready: queue.SimpleQueue[Item | BaseException] = queue.SimpleQueue()
        for _ in range(prefetch):
            self._wanted.put(None)
        # The thread has no reference to this object, which can therefore be dropped.
        thread = _Drawer(draw, self._wanted, self._ready)
        thread.start()
        self._stop = weakref.finalize(self, thread.call_off)
        self._stop.atexit = False
        _RUNNING.add(thread)
        self._thread, self._wake = thread, wake

    def __next__(self) -> Item:
        if not self._stop.alive:
            raise StopIteration
        self._wanted.put(None)
        if isinstance(item := self._ready.get(), BaseException):
            self._ready.put(StopIteration())  # for any other consumer
            self.close()
            raise item
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the thread, once any draw that is under way has."""
        self._stop()
        self._wake()
        self._thread.join()


class _Drawer(Errand):
    def __init__(self, draw: Callable[[], Any], wanted: queue.SimpleQueue[None], ready: queue.SimpleQueue[Any]) -> None:
        super().__init__(target=self._draw_ahead, args=(draw, ready), name="jaxreplay-batches", daemon=True)
        self._wanted = wanted

    def call_off(self) -> None:
        """It takes no lock, since the garbage collector may call it anywhere."""
        self.is_called_off = True
        self._wanted.put(None)

    def _draw_ahead(self, draw: Callable[[], Any], ready: queue.SimpleQueue[Any]) -> None:
        try:
            while self._wanted.get() is None and not self.is_called_off:
                ready.put(jax.block_until_ready(draw()))
            ready.put(StopIteration())
        except BaseException as error:
            ready.put(StopIteration() if isinstance(error, Closed) else error)


@atexit.register
def _end_all() -> None:
    """A thread that is inside XLA when Python exits can abort the process."""
    for thread in list(_RUNNING):
        thread.call_off()
        thread.join()
