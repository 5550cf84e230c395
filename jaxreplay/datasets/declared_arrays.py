"""What an HDF5 or npz file declares about its arrays, which is known before any of their data is read.

A small file can declare any number of rows, so the loaders check these declarations first.
"""

import contextlib
import dataclasses
import errno
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.types import DType, Shape

# HDF5 reads a part that was never written as zeros. A writer may rely on that for flags, but not for more than this
# many bytes of one file.
_MOST_UNWRITTEN = 2**26

UNREADABLE = (
    "It may need a compression plugin, a newer library or another file, or still be being written. If not, it is "
    "damaged or incomplete, so download or write it again."
)


@dataclasses.dataclass(frozen=True)
class Declared:
    """One array of a file that is open."""

    shape: Shape
    dtype: DType
    read: Callable[[], NDArray[Any]]
    unwritten: int = 0  # how many of its bytes the file does not hold

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Puts `name`, which starts with the file's path, on whatever another library raises while it reads the file.

    Those libraries raise errors of a dozen types for it, so all are caught.
    """
    try:
        yield
    except (ImportError, Warning):
        raise
    except MemoryError as error:
        raise MemoryError(f"{name}: it does not fit in memory ({error}).") from error
    except Exception as error:
        raise_if_from_system(name, error)
        raise ValueError(f"{name}: it cannot be read ({type(error).__name__}: {error}). {UNREADABLE}") from error


def raise_if_from_system(name: str, error: Exception) -> None:
    """Raises an error of the operating system again with `name`, since it says nothing against the file's content."""
    # EINVAL is what a seek to a damaged offset gives.
    if isinstance(error, OSError) and error.errno not in (None, 0, errno.EINVAL):
        remedy = ". Another process has it open for writing: wait until it closes the file."
        message = f"{name}: {error.strerror}{remedy if isinstance(error, BlockingIOError) else ''}"
        raise type(error)(error.errno, message, error.filename) from error


def in_hdf5(name: str, group: Any, key: str) -> Declared:
    """The array under `key` of an open HDF5 group."""
    with reading(name):
        link, array = group.get(key, getlink=True), group.get(key)
        if getattr(array, "shape", None) is not None:
            return of_hdf5(array)
    if array is None and hasattr(link, "path"):
        target = f"{link.path} in {link.filename}" if hasattr(link, "filename") else link.path
        raise ValueError(f"{name}: it is a link to {target}, which is missing. Restore what it points to.")
    if array is None:
        raise ValueError(f"{name}: it cannot be opened. The file is damaged, so download or write it again.")
    raise ValueError(f"{name}: expected one numeric array, got an HDF5 {type(array).__name__}. Store it as one.")


def of_hdf5(array: Any) -> Declared:
    """What an h5py `Dataset` declares."""
    declared = Declared(array.shape, array.dtype, lambda: array[...])
    if array.is_virtual:
        _check_sources(array)
    if array.is_virtual or array.external:  # Its data is in other files.
        return declared
    if array.chunks is None:
        written = array.id.get_storage_size()
    else:
        written = array.id.get_num_chunks() * math.prod(array.chunks) * array.dtype.itemsize
    return dataclasses.replace(declared, unwritten=max(declared.nbytes - written, 0))


def _check_sources(array: Any) -> None:
    """Refuses a virtual array if one of its sources is missing, since HDF5 would read that part as zeros."""
    # h5py's own `virtual_sources()` raises if a source fills no rows, as an empty shard does.
    layout = array.id.get_create_plist()
    parts = range(layout.get_virtual_count())
    used = [part for part in parts if layout.get_virtual_vspace(part).get_select_type()]  # 0 selects nothing
    for file, key in dict.fromkeys((layout.get_virtual_filename(i), layout.get_virtual_dsetname(i)) for i in used):
        if "%b" in (file + key).replace("%%", ""):
            continue  # This is a pattern for numbered sources, and the array ends where they do.
        file, key = file.replace("%%", "%"), key.replace("%%", "%")
        path = _find_source(Path(array.file.filename), file)
        with type(array.file)(path, "r") if path else contextlib.nullcontext({}) as source:
            if not isinstance(source.get(key), type(array)):
                raise ValueError(f"{array.name} is virtual, and needs {key} in {path or file}, which is missing")
            if source[key].is_virtual:
                _check_sources(source[key])


def _find_source(virtual: Path, name: str) -> Path | None:
    """The file that a virtual array in the file `virtual` means by `name`. The places and their order are HDF5's."""
    if name == ".":
        return virtual
    source = Path(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", f"{virtual.parent}/").split(os.pathsep)
    folders: list[str | Path] = [*filter(None, prefixes), virtual.parent, ".", virtual.resolve().parent]
    paths = [Path(folder, source.name if source.is_absolute() else source) for folder in folders]
    return next(filter(os.path.isfile, [source, *paths] if source.is_absolute() else paths), None)


def in_npz(name: str, archive: zipfile.ZipFile, member: str) -> Declared:
    """The array in one member of an open npz file."""

    def read() -> NDArray[Any]:
        with archive.open(member) as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
        return array

    with reading(name), archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        declared, held = Declared(shape, dtype, read), archive.getinfo(member).file_size - file.tell()
        # Too few declared bytes are damage too: zipfile checks a member's CRC only if it is read to its end.
        if not dtype.hasobject and declared.nbytes != held:
            raise ValueError(f"its header declares {declared.nbytes:,} bytes, in shape {shape}, and it holds {held:,}")
    return declared


def check_directory(name: str, archive: zipfile.ZipFile) -> None:
    """Refuses a zip file whose list of members is damaged. No checksum covers that list, so an array could vanish."""
    with reading(name):
        for member in archive.infolist():
            archive.open(member).close()  # A zip file stores each name twice, and opening compares the two.
            # A wrong length makes the entries that follow, which start with these bytes, part of this one.
            if b"PK\x01\x02" in member.comment + member.extra:
                raise zipfile.BadZipFile(f"the entry of {member.filename} runs into the next")


def check_written(name: str, array: Declared, before: int) -> int:
    """Refuses a file that declares much more than it holds.

    `before` counts the unwritten bytes of the file's earlier arrays, and the result adds those of `array` to it.
    """
    if before + array.unwritten > _MOST_UNWRITTEN:
        others = f", nor were {before:,} of the arrays before it" if before else ""
        raise ValueError(
            f"{name}: it declares shape {array.shape}, but {array.unwritten:,} of those {array.nbytes:,} bytes were "
            f"never written{others}. The file is incomplete, so download or write it again."
        )
    return before + array.unwritten
