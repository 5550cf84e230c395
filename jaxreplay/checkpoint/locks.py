"""The lock on a checkpoint. Threads take turns, and among processes there is one writer or any number of readers."""

import contextlib
import contextvars
import errno
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from jaxreplay.base.paths import UNSUPPORTED
from jaxreplay.base.warn import warn
from jaxreplay.checkpoint.own_thread import stop_if_cancelled

LOCK = "jaxreplay.lock"  # a file, since a lock on a folder does not reach the other machines of an NFS mount

_HAS_FLOCK = os.name == "posix"

# The folders that this thread has locked. A signal handler sees those of the code that it interrupted.
_mine: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("mine", default=())
# A lock for each process and folder. A forked child needs its own, since it inherits its parent's locked.
_turns: dict[tuple[int, Path], threading.Lock] = {}


@contextlib.contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[bool]:
    """Waits for its turn. Gives True if the mount has refused to lock, so that only this process's threads wait."""
    if folder in _mine.get():
        raise RuntimeError(
            f"{folder} is being loaded by the code that this call interrupted, so it would wait for itself. The "
            "checkpoint is unchanged. In a signal handler, save only once the load has returned."
        )
    with contextlib.ExitStack() as release:
        release.callback(_mine.set, _mine.get())
        _mine.set((*_mine.get(), folder))
        turn = _turns.setdefault((os.getpid(), folder), threading.Lock())
        with turn, _among_processes(folder / LOCK, writing) as mount_lacks_locks:
            yield mount_lacks_locks


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Holds the lock on a file until the block or the process ends. It raises if another has that lock."""
    taken = BlockingIOError(f"{path.parent} is open already, in this process or another. Close it there first.")
    turn = _turns.setdefault((process := os.getpid(), path), threading.Lock())
    if not turn.acquire(blocking=False):
        raise taken
    with contextlib.ExitStack() as release:
        release.callback(turn.release)
        if _HAS_FLOCK:
            import fcntl

            file = release.enter_context(path.open("ab"))
            if has_lock := _flock(file.fileno(), fcntl.LOCK_EX, taken):
                # Closing is not enough if a child was forked meanwhile, and a child that exits must not unlock.
                release.callback(lambda: fcntl.flock(file, fcntl.LOCK_UN) if os.getpid() == process else None)
        if not (_HAS_FLOCK and has_lock):
            warn(f"{path.parent} cannot be locked on this system. Make sure that no other process opens it.")
        yield


@contextlib.contextmanager
def _among_processes(path: Path, writing: bool) -> Iterator[bool]:
    """The lock ends with its process. A reader writes nothing, so it takes none if no writer has made the file."""
    if not _HAS_FLOCK or not (writing or path.is_file()):
        yield False
        return
    import fcntl

    with path.open("ab" if writing else "rb") as file:
        try:
            yield not _flock(file.fileno(), fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile


def _flock(descriptor: int, kind: int, if_taken: Exception | None = None) -> bool:
    """Takes the lock, or returns False on a mount that has none. It polls, so that Ctrl-C can cancel a waiting save."""
    import fcntl

    while True:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if if_taken is not None:
                raise if_taken from None
            stop_if_cancelled()
            time.sleep(0.02)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EINVAL, *UNSUPPORTED):
                raise
            return False
