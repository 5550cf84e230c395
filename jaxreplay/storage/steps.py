"""The store of the stream buffers: each environment's steps in order, and where its episodes end."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxreplay.node import Node
from jaxreplay.storage.observations import Frames, Pairs
from jaxreplay.storage.ring import Place, Ring
from jaxreplay.storage.table import Table
from jaxreplay.transition import Transition

# How a step ends, in an order that lets `end_episodes` take a maximum instead of reading first.
# A split reads back as a truncation, but frame stacks run on through it.
GOES_ON, SPLIT, TRUNCATED, TERMINATED, BOTH = range(5)


class Steps(Node):
    """The ring has `frame_stack - 1` spare rows, so the oldest steps keep their whole stacks."""

    ring: Ring
    observations: Pairs | Frames
    action: Table
    reward: Table
    extras: Table
    ending: Table

    @classmethod
    def empty(cls, envs: int, capacity: int, frame_stack: int, compact: bool, spec: Transition) -> Self:
        ring = Ring.empty(envs, capacity, spare=frame_stack - 1)
        observations = (Frames if compact else Pairs).empty(ring, spec.obs)
        columns = spec.action, spec.reward, spec.extras, jax.ShapeDtypeStruct((), jnp.uint8)
        steps = cls(ring, observations, *(Table.empty(ring, column) for column in columns))
        # An end before the first step keeps frame stacks out of the unwritten rows.
        return steps.end_episodes(jnp.ones(envs, bool))

    @property
    def frame_stack(self) -> int:
        return self.ring.rows - self.ring.capacity + 1

    def spec(self) -> Transition:
        tables = self.observations.obs, self.action, self.reward, self.extras
        obs, action, reward, extras = (table.spec() for table in tables)
        flag = jax.ShapeDtypeStruct((), bool)
        return Transition(obs, action, reward, obs, terminated=flag, truncated=flag, extras=extras)

    def write(self, data: Transition, mask: jax.Array, split: jax.Array) -> Self:
        """Appends the steps of `[T, E]` that `mask` selects. They must fit in the ring together."""
        ring, place = self.ring.append(mask)
        observations, ring = self.observations.write(ring, place, data.obs, data.next_obs)
        index = ring.index(place)
        ending = jnp.where(
            data.terminated,
            jnp.where(data.truncated, BOTH, TERMINATED),
            jnp.where(data.truncated, TRUNCATED, jnp.where(split, SPLIT, GOES_ON)),
        )
        return self.replace(
            ring=ring,
            observations=observations,
            action=self.action.write(index, data.action),
            reward=self.reward.write(index, data.reward),
            extras=self.extras.write(index, data.extras),
            ending=self.ending.write(index, ending.astype(jnp.uint8)),
        )

    def end_episodes(self, mask: jax.Array) -> Self:
        newest = self.ring.slot(Place(self.ring.shift(self.ring.head, -1), self.ring.envs, mask))
        column = self.ending.columns.at[newest].max(jnp.where(mask, TRUNCATED, GOES_ON).astype(jnp.uint8))
        return self.replace(ending=self.ending.replace(columns=column))

    def is_full(self) -> jax.Array:
        return jnp.all(self.observations.is_full(self.ring))

    def clear(self) -> Self:
        return self.replace(ring=self.ring.keeping(0), observations=self.observations.clear())

    def until_end(self, start: Place, length: int) -> tuple[Place, jax.Array]:
        """The `length` steps from each start, valid through the first end among them, and how many are."""
        if length == 1:
            return self.ring.window(start, 0, 1), start.valid.astype(jnp.int32)
        window = self.ring.window(start, 0, length)
        offset = jax.lax.broadcasted_iota(jnp.int32, window.row.shape, start.row.ndim)
        last = jnp.min(jnp.where(self.ending.read(self.ring.index(window)) > GOES_ON, offset, length - 1), -1)
        return window.only(offset <= last[..., None]), jnp.where(start.valid, last + 1, 0)

    def read(self, first: Place, last: Place, *, stacked: bool = True) -> Transition:
        """Steps whose `next_obs` and flags come from `last`, and the rest from `first`."""
        ring, observations = self.ring, self.observations
        start, end = ring.index(first), ring.index(last)
        if stacked and self.frame_stack > 1:
            obs = observations.read_obs(self._stack(first, self.frame_stack))
            next_obs = observations.read_next_stack(self._stack(last, self.frame_stack - 1), end[..., None])
        else:
            obs, next_obs = observations.read_obs(start), observations.read_next_obs(end)
        ending = self.ending.read(end)
        return Transition(
            obs,
            self.action.read(start),
            self.reward.read(start),
            next_obs,
            terminated=ending >= TERMINATED,
            truncated=(ending != GOES_ON) & (ending != TERMINATED),
            extras=self.extras.read(start),
        )

    def rewards(self, place: Place) -> jax.Array:
        rewards: jax.Array = self.reward.read(self.ring.index(place))
        return rewards

    def _stack(self, newest: Place, length: int) -> jax.Array:
        """The index of the `length` steps up to each place, valid back to the start of its episode."""
        window = self.ring.window(newest, 1 - length, 1)
        offset = jax.lax.broadcasted_iota(jnp.int32, window.row.shape, newest.row.ndim)
        ended = (self.ending.read(self.ring.index(window)) >= TRUNCATED) & (offset < length - 1)
        return self.ring.index(window.only(offset > jnp.max(jnp.where(ended, offset, -1), -1, keepdims=True)))
