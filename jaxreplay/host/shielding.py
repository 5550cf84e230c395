"""Steps that no interrupt can cut in two.

Between donating a state and keeping its successor, an exception would lose both. Python runs signal handlers in the
main thread alone, so the main thread hands such a step to another and waits. That holds for any signal, and
changes no handler.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any


class Shield:
    """Runs one step at a time. A step whose caller was interrupted goes on, and `settle` waits for it."""

    def __init__(self) -> None:
        self._open: _Step | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        self._open = step = _Step(function)
        self.settle()
        if step.error is not None:
            raise step.error
        return step.result

    def settle(self) -> None:
        if (step := self._open) is None:
            return
        if threading.current_thread() is threading.main_thread():
            _HELPER.finish(step)
        else:
            step.finish()
        self._open = None


class _Step:
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function: Callable[[], Any] | None = function
        self.result: Any = None
        self.error: Exception | None = None
        self._lock = threading.Lock()

    def finish(self) -> None:
        """Calls the function, unless an earlier call of this has."""
        with self._lock:
            function, self.function = self.function, None
            try:
                self.result = self.result if function is None else function()
            except Exception as error:
                self.error = error


class _Helper:
    """The thread that runs the main thread's steps.

    They talk only through queues that are written in C, since an interrupt can leave a `Future` or `Condition` locked.
    """

    def __init__(self) -> None:
        self._steps: queue.SimpleQueue[tuple[_Step, queue.SimpleQueue[None]]] = queue.SimpleQueue()
        self._thread = threading.Thread()

    def finish(self, step: _Step) -> None:
        if not self._thread.is_alive():
            self._thread = threading.Thread(target=self._serve, name="jaxreplay-shield", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # Python is exiting, and may be running a handler that saves
                step.finish()
                return
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._steps.put((step, done))
        done.get()

    def _serve(self) -> None:
        while True:
            step, done = self._steps.get()
            step.finish()
            del step  # its result is the caller's to free
            done.put(None)


_HELPER = _Helper()
