"""The rows of one episode in a Parquet file that may hold many."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.base.types import HostArray
from jaxreplay.datasets.libraries import require


class EpisodeRows:
    """It reads on from where it stopped. A file may be one row group, which can only be read from its start."""

    def __init__(self, path: Path, columns: list[str], rows_at_once: int) -> None:
        self._columns, self._rows_at_once = columns, rows_at_once
        # Without these options, pyarrow holds a whole row group in memory.
        self._file = require("pyarrow.parquet", extra="lerobot").ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        if missing := {"episode_index", *columns} - set(self._file.schema_arrow.names):
            raise ValueError(f"it has no column {min(missing)}")
        index = as_array("episode_index", self._file.read(["episode_index"]).column(0).combine_chunks()).ravel()
        starts = np.flatnonzero(np.diff(index, prepend=-1)).tolist()
        self._spans = dict(
            zip(index[starts].tolist(), zip(starts, [*starts[1:], len(index)], strict=False), strict=False)
        )
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = ()  # the one that was read last
        self._first = len(index)  # its first row

    def read(self, episode: int, length: int) -> Any:
        """The episode's rows, as a pyarrow table."""
        start, stop = self._spans.get(episode, (0, 0))
        if stop - start != length:
            raise ValueError(f"it has {stop - start} rows of this episode, and the metadata declares {length}")
        group = int(np.searchsorted(self._group_starts, start, "right")) - 1
        if start < self._first or self._group_starts[group] > self._first + len(self._batch):
            self._batches, self._batch, self._first = self._batches_from(group), (), int(self._group_starts[group])
        parts = []
        while start < stop:
            while start >= self._first + len(self._batch):
                self._first += len(self._batch)
                self._batch = next(self._batches)
            parts.append(self._batch.slice(start - self._first, stop - start))
            start += len(parts[-1])
        return require("pyarrow", extra="lerobot").Table.from_batches(parts)

    def close(self) -> None:
        self._file.close()

    def _batches_from(self, first: int) -> Iterator[Any]:
        for group in range(first, self._file.num_row_groups):
            yield from self._file.iter_batches(self._rows_at_once, [group], self._columns, use_threads=False)


def as_array(name: str, column: Any) -> HostArray:
    """A pyarrow array of numbers, or of lists of them to any depth, with an axis for each depth."""
    shape = [len(column)]
    while True:
        column = getattr(column, "storage", column)  # once `datasets` is imported, a matrix has a type of its own
        if column.null_count:
            raise ValueError(f"{name} has missing values")
        if not hasattr(column, "value_lengths"):
            values: HostArray = column.to_numpy(zero_copy_only=False, writable=True).reshape(shape)
            return values
        if len(sizes := np.unique(column.value_lengths())) > 1:
            raise ValueError(f"{name} has rows of several lengths, {sizes.tolist()}")
        shape, column = [*shape, int(sizes.max(initial=0))], column.flatten()
