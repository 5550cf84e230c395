"""Keeping the rows that are drawn in step with the steps that are added."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from jaxreplay.base.settings import check_number
from jaxreplay.host.waiting import Line, Waiting

_ROUNDING = 1e-6  # rows. Ten steps at a ratio of 0.1 must be worth one


class Ratio:
    """Its methods are called under the lock of the `Stateful`.

    A call may be worth at most `tolerance` rows. So a write waits only while `owed` is positive and a draw only while
    it is negative, and the two never wait for each other. Nor does a write wait for a draw that finds too little.

    Attributes:
        owed: The ratio times the steps added, less the rows drawn. It is None until the buffer can first sample.
    """

    def __init__(self, waiting: Waiting, samples_per_insert: float, tolerance: float) -> None:
        check_number("samples_per_insert", samples_per_insert, 0, ends="()")
        check_number("tolerance", tolerance, max(float(samples_per_insert), 1), ends="[)")
        self.samples_per_insert, self.tolerance = float(samples_per_insert), float(tolerance)
        self.owed: float | None = None
        self._waiting, self._writers, self._drawers = waiting, Line(), Line()
        self._is_starved = False  # whether a draw has found too little since the last write
        self._reserved: dict[int, int] = {}  # by thread, the rows that it may still draw without waiting

    def start_from(self, owed: float | None) -> None:
        """`owed` may come from a run with a wider tolerance."""
        self.owed = None if owed is None else min(max(owed, -self.tolerance), self.tolerance)
        self._is_starved = False

    def has_room_now(self, steps: int) -> bool:
        """Whether a write of up to so many steps may skip `wait_to_add`."""
        worth = steps * self.samples_per_insert
        return self.owed is not None and max(self.owed, 0) + worth <= self.tolerance and self._writers.first is None

    def wait_to_add(self, steps: int, can_sample: Callable[[], bool], deadline: float | None) -> bool:
        """Tells whether other calls may have run meanwhile."""
        worth = steps * self.samples_per_insert

        def is_ready() -> bool:
            if self.owed is None:
                if not can_sample():
                    return True
                self.owed = 0.0
            self._check_size(worth, f"data: {steps} steps are worth {worth:g} rows", "Add fewer at a time")
            return self.owed + worth <= self.tolerance + _ROUNDING or self._is_starved or not can_sample()

        return bool(steps) and self._waiting.in_line(self._writers, is_ready, deadline, "draws (samples_per_insert)")

    def added(self, steps: int) -> None:
        """Steps that went in beyond the tolerance, since nothing could be drawn, are not counted."""
        if self.owed is not None:
            self.owed = min(self.owed + steps * self.samples_per_insert, self.tolerance)
        self._is_starved = False

    def wait_to_draw(self, rows: int, deadline: float | None) -> None:
        def is_ready() -> bool:
            return rows + sum(self._reserved.values()) - (self.owed or 0) <= self.tolerance + _ROUNDING

        self._check_size(rows, f"batch_size: this call draws {rows} rows", "Draw fewer at a time")
        if self._reserved.get(threading.get_ident(), 0) < rows:
            self._waiting.in_line(self._drawers, is_ready, deadline, "steps (samples_per_insert)")

    def drawn(self, rows: int) -> None:
        self.owed, self._is_starved = (self.owed or 0) - rows, False
        if (thread := threading.get_ident()) in self._reserved:
            self._reserved[thread] -= rows
        self._waiting.wake()

    def starved(self) -> None:
        """Takes note that a draw has found too little."""
        if not self._is_starved:
            self._is_starved = True
            self._waiting.wake()

    @contextlib.contextmanager
    def reserving(self, rows: int, lock: threading.RLock, deadline: float | None) -> Iterator[None]:
        """Waits once for the rows of several draws, which this thread then makes. It takes the lock itself."""
        try:
            with lock:
                self.wait_to_draw(rows, deadline)
                self._reserved[threading.get_ident()] = rows
            yield
        finally:
            with lock:
                if self._reserved.pop(threading.get_ident(), 0):
                    self._waiting.wake()

    def _check_size(self, rows: float, fault: str, remedy: str) -> None:
        if rows > self.tolerance + _ROUNDING:
            raise ValueError(
                f"{fault}, more than tolerance={self.tolerance:g}, so writers and learners could end up waiting for "
                f"each other. {remedy}, or raise tolerance."
            )
