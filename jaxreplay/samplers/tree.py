"""A flat 4-ary tree over slots, whose nodes hold the mean or the maximum of their children.

The children of a level's node i are nodes 4i to 4i + 3 of the level below. Parents are recomputed from
their children, so they never drift. They hold means rather than sums, so they never overflow.
"""

import itertools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.loops import repeat, repeat_briefly, varying_like
from jaxreplay.base.node import Node, static
from jaxreplay.base.scatters import scatter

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
    padding: float = static()  # what a slot holds while it has no item
    combine: Combine = static()

    @classmethod
    def empty(cls, slots: int, padding: float, combine: Combine) -> Self:
        nodes, root = (jnp.full(shape, padding, jnp.float32) for shape in (_offsets(slots)[-1], ()))
        return cls(nodes, root, slots, padding, combine)

    def grown_from(self, leaves: jax.Array) -> Self:
        """A tree of this kind over `[slots]` leaves, bit for bit as repairs would have left it."""
        level, levels = leaves, []
        for width in np.diff(_offsets(self.slots)).tolist():
            levels.append(jnp.pad(level, (0, width - len(level)), constant_values=self.padding))
            level = self.combine(levels[-1].reshape(width // 4, 4))
        return self.replace(nodes=jnp.concatenate(levels), root=levels[-1][0])

    @property
    def depth(self) -> int:
        return len(_offsets(self.slots)) - 2

    def cleared(self) -> Self:
        return self.replace(nodes=jnp.full_like(self.nodes, self.padding), root=jnp.full_like(self.root, self.padding))

    def leaves(self, slot: jax.Array) -> jax.Array:
        return self.nodes.at[slot.astype(jnp.uint32)].get(mode="promise_in_bounds")

    def assign(self, slot: jax.Array, valid: jax.Array, values: jax.Array | float) -> Self:
        """Sets the valid leaves, equal slots to equal values. `repair` must follow."""
        index = jnp.where(valid, slot, len(self.nodes)).astype(jnp.uint32)
        return self.replace(nodes=scatter(self.nodes, index, values))

    def repair(self, slots: list[jax.Array]) -> Self:
        """Recomputes ancestors: the parents of `slots[0]`, the grandparents of `slots[1]`, and so on.

        The last entry serves all higher levels. Naming a slot twice, or an unchanged one, is harmless.
        """
        # A scatter of one element becomes an update that XLA fuses with the read, and then it copies the tree.
        slots = [jnp.resize(slot.ravel(), (max(slot.size, 2),)).astype(jnp.uint32) for slot in slots[: self.depth]]
        nodes, roots = jax.lax.platform_dependent(
            varying_like(self.nodes, slots), slots, cpu=self._repair_by_level, default=self._repair_by_block
        )
        return self.replace(nodes=nodes, root=roots[0])

    def _repair_by_level(self, nodes: jax.Array, slots: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The least work, for a CPU."""
        offsets = jnp.array(_offsets(self.slots), jnp.uint32)

        def lift(nodes: jax.Array, level: jax.Array, slot: jax.Array) -> tuple[jax.Array, jax.Array]:
            parent = slot >> 2 * level + 2
            values = self.combine(_runs(nodes, offsets[level] + 4 * parent, 4))
            return scatter(nodes, offsets[level + 1] + parent, values), values

        *lower, slot = slots
        for level, some in enumerate(lower):
            nodes, _ = lift(nodes, jnp.uint32(level), some)
        start = nodes, jnp.zeros(slot.shape, jnp.float32)
        return repeat(
            self.depth - len(lower), lambda i, c: lift(c[0], i.astype(jnp.uint32) + len(lower), slot), start, slot
        )

    def _repair_by_block(self, nodes: jax.Array, slots: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The fewest kernels, for an accelerator: no loop, and three levels from each gather."""
        offsets = [np.uint32(offset) for offset in _offsets(self.slots)]
        for level in range(0, self.depth, 3):
            span = min(3, self.depth - level)
            top = slots[min(level + span, len(slots)) - 1] >> 2 * (level + span)
            values, writes = _runs(nodes, offsets[level] + 4**span * top, 4**span), []
            for above in range(level + 1, level + span + 1):
                values = self.combine(values.reshape(len(top), -1, 4))
                within = np.arange(values.shape[1], dtype=np.uint32)[None]
                writes.append((offsets[above] + top[:, None] * values.shape[1] + within, values))
            index, written = jax.lax.optimization_barrier([jnp.hstack(part) for part in zip(*writes, strict=True)])
            nodes = scatter(nodes, index, written)
        return nodes, jnp.resize(written[0, -1], slots[-1].shape)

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
            a, b, c, d = jnp.unstack(_runs(self.nodes, offsets[self.depth - 1 - i] + 4 * node, 4) * 0.25, axis=-1)
            total = (a + b) + (c + d)
            low, high = low * total, high * total
            target = low + draws[i] * (high - low)
            right = (target >= a + b) & (c + d > 0)
            before, a, b = jnp.where(right, a + b, 0), jnp.where(right, c, a), jnp.where(right, d, b)
            second = (target >= before + a) & (b > 0)
            before, mass = jnp.where(second, before + a, before), jnp.where(second, b, a)
            mass = jnp.where(mass > 0, mass, 1)  # of a tree without any, whose draws are not used
            node = 4 * node + 2 * right.astype(jnp.uint32) + second.astype(jnp.uint32)
            return node, jnp.clip((low - before) / mass, 0, 1), jnp.clip((high - before) / mass, 0, 1)

        start = jnp.zeros(low.shape, jnp.uint32), low, high
        return repeat_briefly(self.depth, step, start, (self.nodes, draws))[0].astype(jnp.int32)


def _offsets(slots: int) -> list[int]:
    """Where each level starts, from the leaves to the root, and where the root's level ends.

    Each is padded to whole blocks of 64 nodes.
    """
    widths = [slots, -(-slots // 4)]
    while widths[-1] > 1:
        widths.append(-(-widths[-1] // 4))
    return [0, *itertools.accumulate(-(-width // 64) * 64 for width in widths)]


def _runs(nodes: jax.Array, first: jax.Array, width: int) -> jax.Array:
    """`[..., width]`: the nodes from each `first` on. `nodes.reshape(-1, width)` would copy them all on a TPU."""

    def by_slice(nodes: jax.Array, first: jax.Array) -> jax.Array:
        axes = jax.lax.GatherDimensionNumbers(offset_dims=(first.ndim,), collapsed_slice_dims=(), start_index_map=(0,))
        return jax.lax.gather(nodes, first[..., None], axes, (width,), mode="promise_in_bounds")

    def by_element(nodes: jax.Array, first: jax.Array) -> jax.Array:
        within = jax.lax.broadcasted_iota(jnp.uint32, (*first.shape, width), first.ndim)
        return nodes.at[first[..., None] + within].get(mode="promise_in_bounds")

    # Slices take less time on a CPU and fewer kernels on a GPU. On a TPU only the plain gather is known to be in place.
    runs: jax.Array = jax.lax.platform_dependent(nodes, first, tpu=by_element, default=by_slice)
    return runs
