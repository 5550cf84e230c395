"""Which stream takes which episodes. Nothing here knows of states."""

import heapq
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.base.types import HostArray


class Episodes(NamedTuple):
    """Runs of consecutive steps. Each field is `[episodes]`."""

    first: HostArray
    lengths: HostArray

    @classmethod
    def ending_at(cls, ends: HostArray) -> "Episodes":
        """From a flag for each step, of which the last is set."""
        stops = np.flatnonzero(ends) + 1
        lengths = np.diff(stops, prepend=0)
        return cls(stops - lengths, lengths)

    def take(self, which: HostArray) -> "Episodes":
        return Episodes(self.first[which], self.lengths[which])


class Deal(NamedTuple):
    """The steps that each stream takes."""

    steps: HostArray  # [N], their indices, stream after stream and oldest first
    counts: HostArray  # [streams]

    @classmethod
    def of(cls, episodes: Episodes, stream: HostArray, streams: int) -> "Deal":
        """Each stream takes its episodes in the order in which they are given."""
        first, lengths = episodes.take(np.argsort(stream, kind="stable"))
        steps = np.repeat(first - starts_of(lengths), lengths)
        steps += np.arange(len(steps))
        return cls(steps, totals(stream, episodes.lengths, streams))

    @property
    def offsets(self) -> HostArray:
        return starts_of(self.counts)

    def newest(self, n: int) -> "Deal":
        counts = np.minimum(self.counts, n)
        return Deal(self.steps[np.repeat(self.offsets + self.counts - counts, counts) + counting_up(counts)], counts)

    def span(self, start: int, n: int) -> tuple[HostArray, HostArray]:
        """`[n, streams]`: each stream's steps from its `start`-th on, and where it has that many."""
        time = np.arange(start, start + n)[:, None]
        return self.steps.take(self.offsets + time, mode="clip"), time < self.counts


def to_the_emptiest(sizes: HostArray, order: HostArray, streams: int, leads: Collection[int] = ()) -> HostArray:
    """The stream of each episode, if they go in `order` to the one with the least load. No two `leads` share one."""
    stream = np.zeros(len(sizes), np.int64)
    if streams == 1:
        return stream
    free, led = [(0, index) for index in range(streams)], [(math.inf, -1)]  # heaps, without a lead and with one
    for episode, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        heap: list[Any] = free if episode in leads or (free and free[0] < led[0]) else led
        load, stream[episode] = emptiest = heapq.heappop(heap)
        heapq.heappush(led if episode in leads else heap, (load + size, emptiest[1]))
    return stream


def largest_first(sizes: HostArray) -> HostArray:
    """In this order, the fullest stream gets at most 4/3 of the least possible (Graham, 1969)."""
    return np.argsort(-sizes, kind="stable")


def totals(stream: HostArray, sizes: HostArray, streams: int) -> HostArray:
    return np.bincount(stream, sizes, streams).astype(np.int64)


def starts_of(counts: HostArray) -> HostArray:
    """Where each of these runs begins, when they lie end to end."""
    starts: HostArray = np.cumsum(counts) - counts
    return starts


def counting_up(counts: HostArray) -> HostArray:
    """From 0 to just below each count, one after another."""
    numbers: HostArray = np.arange(counts.sum()) - np.repeat(starts_of(counts), counts)
    return numbers
