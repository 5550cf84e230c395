"""Two ways to keep a step's `obs` and `next_obs`: side by side, or shared with the neighbouring steps."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxreplay.loops import read_first
from jaxreplay.node import Node
from jaxreplay.numerics import running_count, running_max_from, widen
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
        index = steps.index(place)
        return type(self)(self.obs.write(index, obs), self.next_obs.write(index, next_obs)), steps

    def read_obs(self, step: jax.Array) -> PyTree:
        return self.obs.read(step)

    def read_next_obs(self, step: jax.Array) -> PyTree:
        return self.next_obs.read(step)

    def read_next_stack(self, earlier: jax.Array, last: jax.Array) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the indices' last axis."""
        parts = self.obs.read(earlier), self.next_obs.read(last)
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, last.ndim - 1), *parts)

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
    frame: Table  # by step: the slots of its `obs` and `next_obs`, plus 1 so that 0 is none
    first_step: Table  # by frame: the oldest step that appended nothing before this frame
    newest: PyTree  # leaves [E, ...]; comparing with the frame in `obs` would make XLA copy that table

    @classmethod
    def empty(cls, steps: Ring, spec: PyTree) -> Self:
        envs = len(steps.head)
        # The oldest step's `obs` may be an evicted frame, and each earlier step of its stack took up to two.
        ring = Ring.empty(envs, steps.capacity, spare=max(1, 2 * (steps.rows - steps.capacity)))
        row, pair = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((2,), jnp.int32)
        newest = jax.tree.map(lambda leaf: jnp.zeros((envs, *leaf.shape), leaf.dtype), spec)
        return cls(ring, Table.empty(ring, spec), Table.empty(steps, pair), Table.empty(ring, row), newest)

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
        at_first, at_second = ring.index(first), ring.index(second)
        first_step = self.first_step.write(at_first, place.row)
        first_step = first_step.write(at_second, jnp.where(fresh, steps.shift(place.row, 1), place.row))

        def oldest_step(head: jax.Array) -> PyTree:
            return first_step.read(ring.index(Place(ring.shift(head, -ring.count), ring.envs, ring.count > 0)))

        oldest, head = read_first(oldest_step, ring.head, (ring, first_step))
        frames = self.replace(
            ring=ring.replace(head=head),
            obs=self.obs.write(at_first, obs).write(at_second, next_obs),
            frame=self.frame.write(steps.index(place), jnp.stack([ring.slot(first), ring.slot(second)], -1) + 1),
            first_step=first_step,
            newest=jax.tree.map(lambda leaf: leaf[0], self._next_obs_at(latest[-1:], next_obs)),
        )
        return frames, steps.keeping(steps.shift(steps.shift(steps.head, -1), -oldest) + 1)

    def read_obs(self, step: jax.Array) -> PyTree:
        return self._read(self.frame.read(step)[..., 0])

    def read_next_obs(self, step: jax.Array) -> PyTree:
        return self._read(self.frame.read(step)[..., 1])

    def read_next_stack(self, earlier: jax.Array, last: jax.Array) -> PyTree:
        """The `obs` of `earlier`, then the `next_obs` of `last`, joined along the indices' last axis."""
        return self._read(jnp.concatenate([self.frame.read(earlier)[..., 0], self.frame.read(last)[..., 1]], -1))

    def is_full(self, steps: Ring) -> jax.Array:
        return self.ring.count + 2 > self.ring.capacity

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0))

    def _read(self, frame: jax.Array) -> PyTree:
        return self.obs.read(jnp.where(frame > 0, frame - 1, self.ring.slots).astype(jnp.uint32))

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
        x, y = _bits(x), _bits(y)
        flat = *like.shape, x.size // like.size  # XLA reduces one axis much faster than several
        differ |= jnp.any(x.reshape(flat) != y.reshape(flat), -1)
    return differ


def _bits(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        leaf = jnp.stack([leaf.real, leaf.imag], -1)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return jax.lax.bitcast_convert_type(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return leaf
