"""Two ways to keep a step's `obs` and `next_obs`: side by side, or shared with the neighbouring steps."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxreplay.loops import read_first, running_count, running_max_from, widen
from jaxreplay.node import Node
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import Table
from jaxreplay.validation import PyTree


class Pairs(Node):
    """Both observations of every step, in the rows of the ring of steps."""

    obs: Table
    next_obs: Table

    @classmethod
    def empty(cls, steps: Ring, spec: PyTree) -> Self:
        return cls(Table.empty(steps, spec), Table.empty(steps, spec))

    def write(self, steps: Ring, place: Place, obs: PyTree, next_obs: PyTree) -> tuple[Self, Ring]:
        """Stores the steps that `steps` has just taken. Returns that ring too, less any that no longer fit."""
        written = self.obs.write(steps, place, obs), self.next_obs.write(steps, place, next_obs)
        return type(self)(*written), steps

    def read(self, steps: Ring, place: Place, *, successor: bool) -> PyTree:
        return (self.next_obs if successor else self.obs).read(steps, place)

    def read_next_stack(self, steps: Ring, earlier: Place, last: Place) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the places' last axis."""
        parts = self.obs.read(steps, earlier), self.next_obs.read(steps, last)
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, last.row.ndim - 1), *parts)

    def is_full(self, steps: Ring) -> jax.Array:
        return steps.count == steps.capacity

    def clear(self) -> Self:
        return self


class Frames(Node):
    """A ring of single observations, in which a step's `next_obs` follows its `obs`.

    A step appends its `next_obs`, after its `obs` unless that is the newest frame already. It is held
    while all that it appended is among the newest `capacity` frames.
    """

    ring: Ring
    obs: Table  # by frame
    obs_row: Table  # by step: the frame that is its `obs`
    first_step: Table  # by frame: the oldest step that appended nothing before this frame
    newest: PyTree  # leaves [E, ...]; comparing with the frame in `obs` would make XLA copy that table

    @classmethod
    def empty(cls, steps: Ring, spec: PyTree) -> Self:
        envs = len(steps.head)
        # The oldest step's `obs` may be an evicted frame, and each earlier step of its stack took up to two.
        ring = Ring.empty(envs, steps.capacity, spare=max(1, 2 * (steps.rows - steps.capacity)))
        row = jax.ShapeDtypeStruct((), jnp.int32)
        newest = jax.tree.map(lambda leaf: jnp.zeros((envs, *leaf.shape), leaf.dtype), spec)
        return cls(ring, Table.empty(ring, spec), Table.empty(steps, row), Table.empty(ring, row), newest)

    def write(self, steps: Ring, place: Place, obs: PyTree, next_obs: PyTree) -> tuple[Self, Ring]:
        """Stores the steps that `steps` has just taken. Returns that ring too, less any that no longer fit."""
        mask = place.valid
        times = jnp.indices(mask.shape, jnp.int32)[0]
        latest = running_max_from(jnp.full_like(steps.head, -1), jnp.where(mask, times, -1))
        nothing_before = (latest[:-1] < 0) & (self.ring.count == 0)[None]
        fresh = mask & (nothing_before | _differ(obs, self._next_obs_at(latest[:-1], next_obs), mask))

        appended = running_count(mask) + running_count(fresh)
        second = Place(self.ring.shift(self.ring.head[None], appended - 1), place.env, mask)
        first = Place(self.ring.shift(second.row, -1), place.env, fresh)
        ring = self.ring.advance(appended[-1])
        first_step = self.first_step.write(ring, first, place.row).write(
            ring, second, jnp.where(fresh, steps.shift(place.row, 1), place.row)
        )

        def oldest_step(head: jax.Array) -> PyTree:
            return first_step.read(ring, Place(ring.shift(head, -ring.count), ring.envs, ring.count > 0))

        oldest, head = read_first(oldest_step, ring.head, (ring, first_step))
        frames = self.replace(
            ring=ring.replace(head=head),
            obs=self.obs.write(ring, first, obs).write(ring, second, next_obs),
            obs_row=self.obs_row.write(steps, place, first.row),
            first_step=first_step,
            newest=jax.tree.map(lambda leaf: leaf[0], self._next_obs_at(latest[-1:], next_obs)),
        )
        return frames, steps.keeping(steps.shift(steps.shift(steps.head, -1), -oldest) + 1)

    def read(self, steps: Ring, place: Place, *, successor: bool) -> PyTree:
        return self.obs.read(self.ring, self._frame(steps, place, successor))

    def read_next_stack(self, steps: Ring, earlier: Place, last: Place) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the places' last axis."""
        older, newest = self._frame(steps, earlier, False), self._frame(steps, last, True)
        row, valid = (jnp.concatenate([older[i], newest[i]], -1) for i in (0, 2))
        return self.obs.read(self.ring, Place(row, last.env, valid))

    def is_full(self, steps: Ring) -> jax.Array:
        return self.ring.count + 2 > self.ring.capacity

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0))

    def _frame(self, steps: Ring, place: Place, successor: bool) -> Place:
        row = self.ring.shift(self.obs_row.read(steps, place), int(successor))
        return Place(row, place.env, jnp.broadcast_to(place.valid, row.shape))

    def _next_obs_at(self, times: jax.Array, next_obs: PyTree) -> PyTree:
        """Each environment's `next_obs` at the given times of this write; -1 is the one before it."""

        def pick(newest: jax.Array, leaf: jax.Array) -> jax.Array:
            taken = leaf if len(leaf) == 1 else leaf[jnp.maximum(times, 0), self.ring.envs[None]]
            return jnp.where(widen(times < 0, leaf), newest[None], taken)

        return jax.tree.map(pick, self.newest, next_obs)


def _differ(a: PyTree, b: PyTree, like: jax.Array) -> jax.Array:
    """Whether any bit differs, for each entry of `like`. Unlike `!=`, 0.0 is not -0.0 and NaN is itself."""
    differ = jnp.zeros_like(like)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        unequal = _bits(x) != _bits(y)
        differ |= jnp.any(unequal, axis=tuple(range(like.ndim, unequal.ndim)))
    return differ


def _bits(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        leaf = jnp.stack([leaf.real, leaf.imag], -1)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return leaf
