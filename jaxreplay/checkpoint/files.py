"""Files that are replaced in one step."""

import contextlib
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxreplay.base.paths import PathLike, absolute, flush, make_folder


def save_object(directory: PathLike, name: str, obj: object) -> Path:
    """Pickles `obj` to `directory/name.pkl`, making the directory, and returns that path.

    The file is replaced in one step, so a failed write leaves the old one. A pickle suits small
    objects such as logs and settings, buffers and transforms among them. It does not suit states,
    whose fields may change in any release (use `save`), nor anything shared, since reading a pickle
    can run any code.

    Args:
        directory: The folder to write in.
        name: The file's name, without directories and without `.pkl`.
        obj: Anything that pickles.

    Examples:
        >>> import tempfile, jaxreplay as jxr
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jxr.save_object(folder, "buffer", jxr.ItemBuffer(4)).name
        'buffer.pkl'
    """
    if not name or Path(name).name != name:
        raise ValueError(f"name: expected a file name without directories, got {name!r}.")
    path = absolute(directory) / f"{name}.pkl"
    make_folder(path.parent)
    with replacing(path) as file:
        pickle.dump(obj, file)
    flush(path.parent)
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole and on disk. To survive a power cut, flush the folder next."""
    partial = path.with_name(f".{path.name[:32]}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
        flush(partial)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
