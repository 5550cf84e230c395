"""One writer or any number of readers of a checkpoint, among threads and processes. A lock dies with its process."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

LOCK = "jaxreplay.lock"  # a file, since a lock on a folder does not reach the other machines of an NFS mount


@contextlib.contextmanager
def locked(folder: Path, *, writing: bool) -> Iterator[None]:
    """Waits for its turn. A reader writes nothing, so a folder that no writer has locked yet stays unlocked."""
    if os.name != "posix" or not (writing or (folder / LOCK).is_file()):
        yield
        return
    import fcntl

    with (folder / LOCK).open("ab" if writing else "rb") as file, contextlib.ExitStack() as release:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            release.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough if a child was forked meanwhile
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # a mount without locks
                raise
        yield
