"""One writer or any number of readers of a checkpoint, among threads and processes. A lock dies with its process."""

import contextlib
import contextvars
import errno
import os
from collections.abc import Iterator
from pathlib import Path

LOCK = "jaxreplay.lock"  # a file, since a lock on a folder does not reach the other machines of an NFS mount

_held: contextvars.ContextVar[tuple[Path, ...]] = contextvars.ContextVar("held", default=())  # by this thread


@contextlib.contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Waits for its turn. A reader writes nothing, so a folder that no writer has locked yet stays unlocked."""
    if os.name != "posix" or not (writing or (folder / LOCK).is_file()):
        yield
        return
    import fcntl

    if folder in _held.get():
        raise RuntimeError(
            f"{folder} is being saved or loaded by this very thread, which would wait for itself. In a signal "
            "handler, set a flag and save from the loop, or save to another path."
        )
    with (folder / LOCK).open("ab" if writing else "rb") as file, contextlib.ExitStack() as release:
        release.callback(_held.set, _held.get())
        _held.set((*_held.get(), folder))
        try:
            fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            release.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # a mount without locks
                raise
        yield
