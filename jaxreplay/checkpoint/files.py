"""Local paths, files that are replaced in one step, and making sure that either is on disk."""

import contextlib
import errno
import os
import pickle
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+._:-]+:/")  # pathlib leaves one slash of the two, and "C:/" is a drive


def save_object(directory: PathLike, name: str, obj: object) -> Path:
    """Pickles `obj` to `directory/name.pkl`, making the directory, and returns that path.

    The file is replaced in one step, so a failed write leaves the old one. A pickle suits small
    objects such as logs and settings, buffers and transforms among them. It does not suit states,
    whose fields may change in any release (use `save`), nor anything shared, since reading a pickle
    can run any code.
    """
    if not name or Path(name).name != name:
        raise ValueError(f"name: expected a file name without directories, got {name!r}.")
    path = absolute(directory) / f"{name}.pkl"
    make_folder(path.parent)
    with replacing(path) as file:
        pickle.dump(obj, file)
    flush(path.parent)
    return path


def absolute(path: PathLike) -> Path:
    if _URL.match(text := os.fspath(path)):
        raise ValueError(
            f"path: expected a local path, got the URL {text}. Mount the bucket, or copy the folder to and from it. "
            "For a local folder of that name, give its absolute path."
        )
    return Path(os.path.expanduser(text)).resolve()


def make_folder(path: Path) -> None:
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        flush(folder.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk. A `flush` of the folder makes that last."""
    partial = path.with_name(f".{path.name[:32]}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, would survive a power cut."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows opens no folder, and some network file systems flush none.
        if not (is_folder and error.errno in (errno.EACCES, errno.EINVAL, errno.ENOTSUP)):
            raise
