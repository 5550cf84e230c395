"""Batches that a thread draws ahead of their use."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

import jax

Item = TypeVar("Item", covariant=True)

_WAIT_SECONDS = 0.01  # between tries, while there is too little to sample
_RUNNING: weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[bool]] = weakref.WeakKeyDictionary()


class Batches(Iterator[Item], Generic[Item]):
    """An endless iterator. Its thread ends with its `with` block, at `close`, at an error or when it is dropped."""

    def __init__(self, draw: Callable[[], Item | None], prefetch: int) -> None:
        """`draw` gives None while there is too little."""
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True for each batch to draw, False to stop
        self._ready: queue.SimpleQueue[Item | BaseException] = queue.SimpleQueue()
        for _ in range(prefetch):
            self._wanted.put(True)
        # The thread has no reference to this object, which can therefore be dropped.
        thread = threading.Thread(
            target=_draw_ahead, args=(draw, self._wanted, self._ready), name="jaxreplay-batches", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, self._wanted.put, False)
        self._stop.atexit = False
        _RUNNING[thread] = self._wanted
        self._thread = thread

    def __next__(self) -> Item:
        if not self._stop.alive:
            raise StopIteration
        self._wanted.put(True)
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
        self._thread.join()


def _draw_ahead(
    draw: Callable[[], Item | None], wanted: queue.SimpleQueue[bool], ready: queue.SimpleQueue[Item | BaseException]
) -> None:
    owed, is_starved = 0, False
    try:
        while True:
            try:
                if not wanted.get(timeout=None if not owed else _WAIT_SECONDS * is_starved):
                    break
                owed += 1
            except queue.Empty:
                if not (is_starved := (batch := draw()) is None):
                    ready.put(jax.block_until_ready(batch))
                    owed -= 1
                del batch
        ready.put(StopIteration())
    except Exception as error:
        ready.put(error)


@atexit.register
def _end_all() -> None:
    """A thread that is inside XLA when Python exits can abort the process."""
    for thread, wanted in list(_RUNNING.items()):
        wanted.put(False)
        thread.join()
