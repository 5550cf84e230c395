"""How a call of `Stateful` waits for another thread's, and all that ends such a wait."""

import sys
import threading
import time
from collections.abc import Callable

from jaxreplay.base.settings import check_number

# A wait looks up this often by itself. An interrupt may have cut off the call that was to wake it, and Ctrl-C does not
# reach a sleeping thread on every platform.
_NAP_SECONDS = 0.2


class Closed(RuntimeError):
    """The `Stateful` has been closed, or the `Errand` that made the call has been called off."""


class Errand(threading.Thread):
    """A thread whose waits end once it is called off."""

    is_called_off = False


def deadline_of(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    check_number("timeout", timeout, 0)
    return time.monotonic() + float(timeout)


def seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


class Line:
    """Calls that wait, in the order in which they came. Otherwise small ones could keep a large one out for ever.

    A call holds a lock as its place, since no interrupt can leave the `with` block of a lock without releasing it.
    """

    def __init__(self) -> None:
        self._places: list[threading.Lock] = []

    @property
    def first(self) -> object:
        return next((place for place in self._places if place.locked()), None)

    def join(self, place: threading.Lock) -> None:
        self._places = [*(other for other in self._places if other.locked()), place]


class Waiting:
    """The caller of a method that waits holds the lock, at any depth. It is released entirely meanwhile."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self._condition = lock, threading.Condition(lock)
        self._has_sleepers = self.is_closed = False

    def wake(self) -> None:
        """Call it after any change that a call may be waiting for."""
        if self._has_sleepers:
            with self._lock:
                self._condition.notify_all()
                self._has_sleepers = False

    def check_open(self) -> None:
        if self.is_closed:
            raise Closed("This replay has been closed, so it adds and draws no more.")

    def sleep(self, deadline: float | None, what: str) -> None:
        """Waits for one `wake`, or for a moment."""
        self._check_wanted()
        if (left := seconds_until(deadline)) == 0:
            raise TimeoutError(f"timeout: it ran out while the call waited for {what}. Nothing has changed.")
        self._has_sleepers = True
        self._condition.wait(min(left or _NAP_SECONDS, _NAP_SECONDS))
        self._check_wanted()

    def until(self, is_ready: Callable[[], bool], deadline: float | None, what: str) -> None:
        while not is_ready():
            self.sleep(deadline, what)

    def in_line(self, line: Line, is_ready: Callable[[], bool], deadline: float | None, what: str) -> bool:
        """Like `until`, but after the calls that are in the line already. Tells whether it had to join them."""
        if is_ready() and line.first is None:
            return False
        place = threading.Lock()
        try:
            with place:
                line.join(place)
                self.until(lambda: line.first is place and is_ready(), deadline, what)
        finally:
            self.wake()
        return True

    def _check_wanted(self) -> None:
        self.check_open()
        if isinstance(thread := threading.current_thread(), Errand) and thread.is_called_off:
            raise Closed
        # Python raises Ctrl-C in the main thread alone. Once that has died of it, Python waits for all the others.
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not threading.main_thread().is_alive():
            raise SystemExit
