"""The files of observations: one for each leaf, with the raw bytes of one observation in each row."""

import contextlib
import math
import mmap
import os
import sys
from pathlib import Path

import jax
import numpy as np

from jaxreplay.base.paths import flush
from jaxreplay.base.types import HostArray

PATTERN = "observations-*.bin"

_ALIGNMENT = 64  # on a CPU, JAX takes over an array that starts at such a multiple without copying it


class LeafFile:
    """Row 0 is zeros, which is what padding reads as. The file has its full length from the start, and is sparse.

    Reads go through a memory map, so that one call gathers a batch. Writes do not: on a full disk, a write to a map
    would kill the process rather than raise.
    """

    def __init__(self, folder: Path, index: int, spec: jax.ShapeDtypeStruct, rows: int, *, create: bool) -> None:
        self.path, self._spec = folder / PATTERN.replace("*", str(index)), spec
        self.width = math.prod(spec.shape) * spec.dtype.itemsize
        self._bytes = max(rows * self.width, 1)  # an empty file cannot be mapped
        if not (create or self.path.is_file()):
            raise ValueError(f"The replay is damaged: {self.path} is missing.")
        with contextlib.ExitStack() as on_failure:
            self._file = on_failure.enter_context(self.path.open("w+b" if create else "r+b", buffering=0))
            if create:
                self._file.truncate(self._bytes)
                self.write(0, np.zeros(self.width, np.uint8))
            self._opened = os.fstat(self._file.fileno())
            self._check_length(self._opened.st_size)
            self._map = mmap.mmap(self._file.fileno(), self._bytes, access=mmap.ACCESS_READ)
            on_failure.pop_all()
        if hasattr(mmap, "MADV_RANDOM"):  # or the system would read up to megabytes around each row
            self._map.madvise(mmap.MADV_RANDOM)

    def read(self, rows: HostArray) -> HostArray:
        """The observations in these rows, with their axes in front."""
        self._check_length(self._map.size())  # a read past the end of a mapped file would kill the process
        room = np.empty(rows.size * self.width + _ALIGNMENT, np.uint8)
        result = room[-room.ctypes.data % _ALIGNMENT :][: rows.size * self.width]
        if result.size:
            table = np.frombuffer(self._map, np.uint8).reshape(-1, self.width)
            table.take(rows.ravel(), 0, result.reshape(-1, self.width), mode="clip")  # "raise" would copy once more
        values: HostArray = result.view(self._spec.dtype).reshape(rows.shape + self._spec.shape)
        return values

    def request(self, first: int, count: int) -> None:
        """Has the system start to fetch these rows, without waiting for them."""
        start = first * self.width // mmap.PAGESIZE * mmap.PAGESIZE
        self._map.madvise(mmap.MADV_WILLNEED, start, (first + count) * self.width - start)

    def write(self, first: int, values: HostArray) -> None:
        """Writes consecutive rows."""
        remaining = as_bytes(values).data
        self._file.seek(first * self.width)
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def flush(self) -> None:
        if not os.path.samestat(found := self.path.stat(), self._opened):
            raise OSError(f"{self.path} has been replaced since it was opened. A save would damage that other replay.")
        self._check_length(found.st_size)
        flush(self.path)

    def close(self) -> None:
        with contextlib.suppress(BufferError):  # a traceback still has a view, and the map ends with that
            self._map.close()
        self._file.close()

    def _check_length(self, found: int) -> None:
        if found != self._bytes:
            raise ValueError(f"The replay is damaged: {self.path} has {found} bytes, and should have {self._bytes}.")


def disk_use() -> int:
    """A count that grows whenever this process reads from a disk. It is 0 on Windows, where `request` does not work."""
    if sys.platform == "win32":
        return 0
    import resource

    used = resource.getrusage(resource.RUSAGE_SELF)
    return used.ru_inblock + used.ru_majflt


def as_bytes(values: HostArray) -> HostArray:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
