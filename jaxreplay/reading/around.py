"""Where the episode of a step begins and ends, among the steps held.

Two steps that are d apart are in one episode exactly if the later one has at least d steps of its
episode before it. So one mark decides it, and no walk is needed. Here a split counts as an end.
"""

import functools

import jax
import jax.numpy as jnp

from jaxreplay.base.custom_rules import unchecked
from jaxreplay.base.loops import count_leading, varying_like
from jaxreplay.base.node import Node
from jaxreplay.storage.ring import Place, Ring, along_last_axis
from jaxreplay.storage.timeline import Mark, Timeline

Search = tuple[jax.Array, jax.Array, jax.Array]  # the least and the most that a count can be, and the next stride


class Extent(Node):
    """How far the episodes of some items reach, from each item's first step. Each field is shaped like the ids.

    Attributes:
        before: How many held steps of the same episode come before that step.
        after: How many come after it.
        ended: Whether the episode's last step is held. A split counts as an end.
        valid: False for an id whose item has gone. All else in its row is zero or false.
    """

    before: jax.Array
    after: jax.Array
    ended: jax.Array
    valid: jax.Array


def split_mark(steps: Timeline, place: Place) -> Mark:
    """The marks with each split as a truncation, after which positions start again."""
    mark = steps.mark(place)
    if steps.limit is None:
        return mark
    position = mark.position % steps.limit
    split = place.valid & (position == steps.limit - 1) & ~mark.terminated
    return Mark(position, mark.terminated, mark.truncated | split)


def at_offsets(steps: Timeline, start: Place, offsets: jax.Array, *, cross: bool) -> Place:
    """The steps `offsets` after each held `start`, valid where they are held and in its episode.

    `offsets` may have more axes than `start`. With `cross`, the stream counts as one episode.
    """
    start = start.widened(offsets.ndim - start.row.ndim)
    older, newer = _held_around(steps.ring, start)
    held = (-older <= offsets) & (offsets <= newer)
    offsets = jnp.where(held, offsets, 0)
    place = steps.ring.moved(start, offsets).only(held)
    if cross:
        return place
    later = place._replace(row=jnp.where(offsets > 0, place.row, start.row))
    return place.only(split_mark(steps, later).position >= jnp.abs(offsets))


def extent(steps: Timeline, start: Place, *, cross: bool) -> Extent:
    before, after = _held_around(steps.ring, start)
    ended = jnp.zeros_like(start.valid)
    if not cross:
        before = jnp.minimum(before, split_mark(steps, start).position)
        after = _steps_after(steps, start, jnp.where(start.valid, after, 0))
        ended = _ends(steps, steps.ring.moved(start, after))
    return Extent(jnp.where(start.valid, before, 0), jnp.where(start.valid, after, 0), ended, start.valid)


def until_end(steps: Timeline, start: Place, length: int) -> jax.Array:
    """How many of the `length` steps from each start lead up to the first end among them, that included.

    The start must be an item's, so that each step up to there is held.
    """
    if length == 1:
        return start.valid.astype(jnp.int32)
    ends = _ends(steps, steps.ring.run(start, length))
    last = jnp.min(jnp.where(ends, along_last_axis(start, length), length - 1), -1)
    return jnp.where(start.valid, last + 1, 0)


def run_from(steps: Timeline, start: Place, length: int, taken: jax.Array) -> Place:
    """`length` steps from each start along a new last axis, of which the first `taken` are valid."""
    return steps.ring.run(start, length)._replace(valid=along_last_axis(start, length) < taken[..., None])


def _steps_after(steps: Timeline, start: Place, newer: jax.Array) -> jax.Array:
    """How many of the `newer` steps that follow each start are of its episode."""
    most = (steps.limit or steps.ring.capacity) - 1
    marks = steps.without_data()
    after: jax.Array = jax.lax.platform_dependent(
        marks,
        start._replace(valid=jnp.bool_(True)),
        varying_like(jnp.minimum(newer, most), (marks, start)),
        cpu=unchecked(_by_galloping),
        default=functools.partial(_by_bisection, most=most),
    )
    return after


def _by_bisection(steps: Timeline, start: Place, newer: jax.Array, *, most: int) -> jax.Array:
    """A fixed number of trips, for an accelerator, which would have to ask its host whether to go on."""

    def within(i: jax.Array) -> jax.Array:
        return (i < newer) & (split_mark(steps, steps.ring.moved(start, i + 1)).position > i)

    return count_leading(within, most, newer, (steps, start))


def _by_galloping(steps: Timeline, start: Place, newer: jax.Array) -> jax.Array:
    """A search for a CPU, which takes few trips at any capacity.

    Each trip probes ahead by a stride that grows fourfold, but by no more than half of the range that is left. It then
    probes the far end of that range.
    """

    def probe(least: jax.Array, most: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A step of a later episode shows where that began, and the answer lies before there.
        began = offset - split_mark(steps, steps.ring.moved(start, offset)).position
        return jnp.where(began > 0, least, offset), jnp.where(began > 0, began - 1, most)

    def trip(search: Search) -> Search:
        least, most, stride = search
        least, most = probe(least, most, least + jnp.minimum(stride, (most - least + 1) // 2))
        return *probe(least, most, most), 4 * jnp.minimum(stride, 2**28)

    search = varying_like((jnp.zeros_like(newer), newer, jnp.int32(64)), newer)
    return jax.lax.while_loop(lambda search: jnp.any(search[0] < search[1]), trip, search)[0]


def _ends(steps: Timeline, place: Place) -> jax.Array:
    mark = split_mark(steps, place)
    return mark.terminated | mark.truncated


def _held_around(ring: Ring, place: Place) -> tuple[jax.Array, jax.Array]:
    """How many held rows are older than each place, and how many newer."""
    older = ring.rank_of(place)
    return older, ring.count[place.env] - 1 - older
