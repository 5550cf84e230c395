"""What an HDF5 or npz file declares about its arrays, which is known before any of their data is read.

A small file can declare any number of rows, so the loaders check these declarations first.
"""

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxreplay.base.types import DType, Shape

# HDF5 reads a part that was never written as zeros. A writer may rely on that for flags, but not for this many bytes.
_MOST_UNWRITTEN = 2**26


@dataclasses.dataclass(frozen=True)
class Declared:
    """One array of a file that is open."""

    shape: Shape
    dtype: DType
    read: Callable[[], NDArray[Any]]
    unwritten: int = 0  # how many of a large array's bytes the file does not hold

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Puts `name`, which starts with the file's path, on whatever another library raises for a damaged file.

    Those libraries raise errors of a dozen types for it, so all are caught.
    """
    try:
        yield
    except (PermissionError, ImportError, Warning):
        raise
    except MemoryError as error:
        raise MemoryError(f"{name}: it does not fit in memory ({error}).") from error
    except Exception as error:
        raise ValueError(
            f"{name}: it cannot be read ({type(error).__name__}: {error}). The file is damaged or incomplete, so "
            "download or write it again."
        ) from error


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
    # A small array is not worth the questions below, and a virtual or external one has its data in other files.
    if declared.nbytes <= _MOST_UNWRITTEN or array.is_virtual or array.external:
        return declared
    if array.chunks is None:
        written = array.id.get_storage_size()
    else:
        written = array.id.get_num_chunks() * math.prod(array.chunks) * array.dtype.itemsize
    return dataclasses.replace(declared, unwritten=max(declared.nbytes - written, 0))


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


def check_written(name: str, array: Declared) -> None:
    """Refuses a large array that the file declares and does not hold."""
    if array.unwritten > _MOST_UNWRITTEN:
        raise ValueError(
            f"{name}: it declares shape {array.shape}, but {array.unwritten:,} of those {array.nbytes:,} bytes were "
            "never written. The file is incomplete, so download or write it again."
        )
