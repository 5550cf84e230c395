"""Local paths, and making sure that a file or folder is on disk."""

import errno
import os
import re
import sys
from pathlib import Path

PathLike = str | os.PathLike[str]

# How a mount says that it lacks an operation. 524 is Linux's internal ENOTSUPP, which Cray's DVS lets through.
UNSUPPORTED = errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+._:-]+:/")  # pathlib leaves one slash of the two, and "C:/" is a drive


def absolute(path: PathLike, remedy: str = "Mount the bucket, or copy the folder to and from it.") -> Path:
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"path: expected a local path, got the URL {text}. {remedy} "
            "For a local folder of that name, give its absolute path."
        )
    return Path(os.path.expanduser(text)).resolve()


def make_folder(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        flush(folder.parent)


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would survive a power cut."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows opens no folder, and some network file systems flush none.
        if not (is_folder and error.errno in (errno.EACCES, errno.EINVAL, *UNSUPPORTED)):
            raise


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # On macOS, `fsync` leaves the data in the drive's own cache. Some mounts offer nothing more.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTTY, *UNSUPPORTED):
                raise
    os.fsync(descriptor)
