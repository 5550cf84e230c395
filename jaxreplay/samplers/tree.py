"""A flat 4-ary tree over slots, whose nodes hold the mean or the maximum of their children.

The children of a level's node i are nodes 4i to 4i + 3 of the level below. Parents are recomputed from
their children, so they never drift. They hold means rather than sums, so they never overflow.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from jaxreplay.loops import repeat
from jaxreplay.node import Node, static

Combine = Callable[[jax.Array], jax.Array]


def mean(children: jax.Array) -> jax.Array:
    a, b, c, d = jnp.unstack(children * 0.25, axis=-1)
    return (a + b) + (c + d)


def maximum(children: jax.Array) -> jax.Array:
    a, b, c, d = jnp.unstack(children, axis=-1)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


class Tree(Node):
    nodes: jax.Array  # [n] float32: the levels end to end, each only as long as the slots need
    root: jax.Array  # []; a read of the root in `nodes` that no write waits for would make XLA copy them
    slots: int = static()
    combine: Combine = static()

    @classmethod
    def full(cls, slots: int, value: float, combine: Combine) -> Self:
        nodes = jnp.full(_offsets(slots)[-1], value, jnp.float32)
        return cls(nodes, jnp.float32(value), slots, combine)

    @property
    def depth(self) -> int:
        return len(_offsets(self.slots)) - 2

    def filled(self, value: float) -> Self:
        return self.replace(nodes=jnp.full_like(self.nodes, value), root=jnp.full_like(self.root, value))

    def leaves(self, slot: jax.Array) -> jax.Array:
        return self.nodes.at[slot.astype(jnp.uint32)].get(mode="promise_in_bounds")

    def assign(self, slot: jax.Array, valid: jax.Array, values: jax.Array | float) -> Self:
        """Sets the valid leaves, equal slots to equal values. `repair` must follow."""
        index = jnp.where(valid, slot, len(self.nodes)).astype(jnp.uint32)
        return self.replace(nodes=self.nodes.at[index].set(values, mode="drop"))

    def repair(self, slot: jax.Array) -> Self:
        """Recomputes the ancestors of these slots. Naming one twice, or one that is unchanged, is harmless."""
        offsets = jnp.array(_offsets(self.slots), jnp.uint32)
        slot = slot.ravel().astype(jnp.uint32)

        def lift(level: jax.Array, tree: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            nodes, _ = tree
            parent = slot >> (2 * level + 2).astype(jnp.uint32)
            values = self.combine(_children(nodes, offsets[level], parent))
            return nodes.at[offsets[level + 1] + parent].set(values, mode="promise_in_bounds"), values

        nodes, roots = repeat(self.depth, lift, (self.nodes, jnp.zeros(slot.shape, jnp.float32)), slot)
        return self.replace(nodes=nodes, root=roots[0])

    def descend(self, low: jax.Array, high: jax.Array, draws: jax.Array) -> jax.Array:
        """Draws a slot in proportion to its mass from between each `low` and `high`, as shares of all mass.

        One float32 cannot tell 10^7 slots apart, so every level makes a draw of its own, from what
        is left of the interval inside the node. A node without mass is never entered.

        Args:
            low: `[*B]`, in `[0, 1]`.
            high: `[*B]`, in `[low, 1]`.
            draws: `[depth, *B]`, uniform in `[0, 1]`.
        """
        offsets = jnp.array(_offsets(self.slots), jnp.uint32)
        Walk = tuple[jax.Array, jax.Array, jax.Array]

        def step(i: jax.Array, walk: Walk) -> Walk:
            node, low, high = walk
            a, b, c, d = jnp.unstack(_children(self.nodes, offsets[self.depth - 1 - i], node) * 0.25, axis=-1)
            total = (a + b) + (c + d)
            low, high = low * total, high * total
            target = low + draws[i] * (high - low)
            right = (target >= a + b) & (c + d > 0)
            before, a, b = jnp.where(right, a + b, 0), jnp.where(right, c, a), jnp.where(right, d, b)
            second = (target >= before + a) & (b > 0)
            before, mass = jnp.where(second, before + a, before), jnp.where(second, b, a)
            node = 4 * node + 2 * right.astype(jnp.uint32) + second.astype(jnp.uint32)
            return node, jnp.clip((low - before) / mass, 0, 1), jnp.clip((high - before) / mass, 0, 1)

        start = jnp.zeros(low.shape, jnp.uint32), low, high
        return repeat(self.depth, step, start, (self.nodes, draws))[0].astype(jnp.int32)


def _offsets(slots: int) -> list[int]:
    """Where each level starts, from the leaves to the root, and where the root's level ends."""
    offsets, width = [0], slots
    while width > 1 or len(offsets) == 1:
        width = -(-width // 4)
        offsets.append(offsets[-1] + 4 * width)
    return [*offsets, offsets[-1] + 4]


def _children(nodes: jax.Array, offset: jax.Array, parent: jax.Array) -> jax.Array:
    return nodes.reshape(-1, 4).at[(offset >> 2) + parent].get(mode="promise_in_bounds")
