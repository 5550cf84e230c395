"""Runs a save, or a call of Orbax, in a thread of its own, so that a signal handler can save as well.

Python runs a handler in the main thread, between any two steps of whatever that thread is doing. If it were saving, it
could hold locks that the handler's save needs, and would not release them until the handler returned. So the caller
only waits, and its save goes on while a handler runs. A new thread is also outside any trace that the caller is in.
"""

import contextlib
import contextvars
import queue
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxreplay.base.settings import enable_x64, is_x64

Result = TypeVar("Result")

# What Python says when a thread, or a task for a pool of threads, comes too late.
_EXITING = re.compile("interpreter shutdown|atexit after shutdown")
_caller = threading.local()  # its `worker` is the one that this thread is waiting for


def run(function: Callable[[], Result]) -> Result:
    """Calls the function in a new thread, and waits for it.

    An exception in the waiting thread, such as `KeyboardInterrupt`, is passed on once the function has reached its next
    `stop_if_cancelled` or its end. A second one is passed on at once.
    """
    worker = _Worker(function)
    if interrupted := getattr(_caller, "worker", None):
        interrupted.finish()  # we are in a signal handler, and the save that was asked for later must be the last
    try:
        try:
            worker.start()
            _caller.worker = worker
            worker.finish()
        except BaseException:
            worker.cancel()
            raise
        finally:
            _caller.worker = interrupted
        result: Result = worker.take_result()
        return result
    except (RuntimeError, OSError) as error:
        if not _EXITING.search(str(error)):
            raise
        raise RuntimeError(
            "Python is exiting, and no longer runs the threads that a checkpoint needs. Any earlier checkpoint is "
            "unchanged. Make this call in a `finally` block around the training loop, rather than in an atexit handler "
            "or in a thread that outlives the main one."
        ) from error


def stop_if_cancelled() -> None:
    """Raises if the caller of `run` has been interrupted, and so no longer wants the result."""
    if getattr(threading.current_thread(), "cancelled", False):
        raise InterruptedError("The caller was interrupted.")


class _Worker(threading.Thread):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(name="jaxreplay-checkpoint")
        self.cancelled = False
        self._function, self._variables = function, contextvars.copy_context()
        self._jax_settings = is_x64(), jax.config.jax_default_device  # type: ignore[attr-defined]
        self._outcome: tuple[Any, BaseException | None] | None = None
        # The threads signal each other with a queue and a lock. Both are written in C, so no interrupt leaves them half
        # changed, as it can an `Event` or `Thread.join`. The end is signalled by a lock and not by a second queue,
        # because a queue's `get` never returns if a signal handler runs past its timeout.
        self._may_begin: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        self._may_begin.get()
        try:
            stop_if_cancelled()
            with _jax_settings(*self._jax_settings):
                outcome: tuple[Any, BaseException | None] = self._variables.run(self._function), None
        except BaseException as error:
            outcome = None, error
        del self._function  # it holds arrays, which the caller may want to free as soon as it goes on
        self._outcome = outcome
        del outcome
        self._unfinished.release()

    def finish(self) -> None:
        """Lets the function begin, if it has not, and waits for its end."""
        self._may_begin.put(None)
        while self._outcome is None:
            # With a timeout, handlers also run for a signal that another thread received, and on Windows.
            self._unfinished.acquire(timeout=0.05)

    def cancel(self) -> None:
        self.cancelled = True
        self._may_begin.put(None)
        if self.ident is not None:  # or else it has not started, and will do nothing if it does
            self.finish()

    def take_result(self) -> Any:
        assert self._outcome is not None
        (result, error), self._outcome = self._outcome, (None, None)
        if error is not None:
            raise error
        return result


@contextlib.contextmanager
def _jax_settings(x64: bool, device: Any) -> Iterator[None]:
    """JAX keeps its settings for each thread, so the caller's `x64` and default device are handed over."""
    with (
        enable_x64(x64 or is_x64()),
        jax.default_device(device),
        jax.debug_nans(False),  # a NaN that is only copied is no fault to report
        jax.debug_infs(False),
        # JAX makes a thread wait if another is tracing the same function for the same shapes and settings. That other
        # one may be the interrupted thread, which waits for us. A save multiplies no matrices, so this changes nothing
        # but that its settings differ from those of any other code.
        jax.default_matmul_precision("BF16_BF16_F32_X3"),
    ):
        yield
