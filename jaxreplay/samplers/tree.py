"""A 16-ary tree over slots, whose nodes hold the mean or the maximum of their children.

The children of a level's node i are nodes 16i to 16i + 15 of the level below. Parents are recomputed from
their children, so they never drift. They hold means rather than sums, so they never overflow.

Only the lower levels are stored, since each costs every write a scatter. A read derives the few nodes above them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.custom_rules import with_derivative_of
from jaxreplay.base.loops import repeat, varying_like
from jaxreplay.base.node import Node, static
from jaxreplay.base.ordering import in_hidden_loop
from jaxreplay.base.scatters import scatter
from jaxreplay.base.types import PyTree

_BITS = 4
FAN_OUT = 1 << _BITS
_WIDEST_TOP = 5000  # the first level with no more nodes than this is the last that is stored: 16^3, and spare rows

Family = Sequence[jax.Array]  # a node's children
Combine = Callable[[Family], jax.Array]
Walk = tuple[jax.Array, jax.Array, jax.Array]  # a node, and an interval as shares of its mass


def mean(children: Family) -> jax.Array:
    return _in_pairs(jax.lax.add, _shares(children))[-1][0]


def maximum(children: Family) -> jax.Array:
    return _in_pairs(jax.lax.max, children)[-1][0]


class Tree(Node):
    levels: tuple[jax.Array, ...]  # float32, from the leaves up, each padded to whole families
    slots: int = static()
    padding: float = static()  # what a slot holds while it has no item: no more than any that has one
    combine: Combine = static()

    @classmethod
    def empty(cls, slots: int, padding: float, combine: Combine) -> Self:
        widths = _widths(slots)
        stored = widths[: 1 + sum(width > _WIDEST_TOP for width in widths)]
        return cls(tuple(jnp.full(width, padding, jnp.float32) for width in stored), slots, padding, combine)

    def grown_from(self, leaves: jax.Array) -> Self:
        """A tree of this kind over `[slots]` leaves, bit for bit as repairs would have left it."""
        levels = [self._padded(leaves)]
        while len(levels) < len(self.levels):
            levels.append(self._above(levels[-1]))
        return self.replace(levels=tuple(levels))

    @property
    def depth(self) -> int:
        return len(_widths(self.slots))

    @property
    def root(self) -> jax.Array:
        root: jax.Array = _parents(self._all_levels()[-1], self.combine, 0)
        return root

    @property
    def repaired(self) -> jax.Array:
        """Always true, but XLA cannot know that before it has written the top stored level.

        So a write whose index depends on this comes after all the reads of the previous `assign`. Without that order,
        XLA would copy the arrays that those reads use.
        """
        return ~(self.levels[-1][0] < self.padding)

    def cleared(self) -> Self:
        return self.replace(levels=tuple(jnp.full_like(level, self.padding) for level in self.levels))

    def leaves(self, slot: jax.Array) -> jax.Array:
        return self.levels[0].at[slot.astype(jnp.uint32)].get(mode="promise_in_bounds")

    def assign(self, slot: jax.Array, valid: jax.Array, values: jax.Array, cover: list[jax.Array]) -> Self:
        """Sets the valid leaves, equal slots to equal values, and recomputes their ancestors.

        `cover` has an array of slots for each level above the leaves, and says which nodes of that level to recompute:
        the parents of the slots in `cover[0]`, the grandparents of those in `cover[1]`, and so on. The last entry
        serves all higher levels. Naming a slot twice, or an unchanged one, is harmless.
        """

        def write(tree: Self, slot: jax.Array, valid: jax.Array, values: jax.Array, cover: list[jax.Array]) -> Self:
            leaves, *upper = tree.levels
            levels = [scatter(leaves, jnp.where(valid & tree.repaired, slot, len(leaves)).astype(jnp.uint32), values)]
            for height, level in enumerate(upper, 1):
                node = cover[min(height, len(cover)) - 1].ravel().astype(jnp.uint32) >> _BITS * height
                levels.append(scatter(level, node, _parents(_children(levels[-1], node), tree.combine, 0)))
            return tree.replace(levels=tuple(levels))

        def on_cpu(tree: Self, *change: PyTree) -> Self:
            """Inside a `cond`, XLA copies a level that is read before and after its write. A loop prevents that."""
            return in_hidden_loop(lambda tree: write(tree, *change), varying_like(tree, change))

        if len(self.levels) == 1:
            return write(self, slot, valid, values, cover)
        tree: Self = jax.lax.platform_dependent(
            self, slot, valid, values, cover, cpu=with_derivative_of(write, on_cpu), default=write
        )
        return tree

    def descend(self, low: jax.Array, high: jax.Array, draws: jax.Array) -> jax.Array:
        """Draws a slot in proportion to its mass from between each `low` and `high`, as shares of all mass.

        One float32 cannot tell 10^7 slots apart, so every level makes a draw of its own, from what
        is left of the interval inside the node. A node without mass is never entered.

        Args:
            low: `[*B]`, in `[0, 1]`.
            high: `[*B]`, in `[low, 1]`.
            draws: `[depth, *B]`, uniform in `[0, 1]`.
        """
        levels = self._all_levels()[::-1]

        def in_a_loop(walk: Walk) -> Walk:
            # A loop keeps XLA from fusing the levels, so each trip gathers first and then computes on whole vectors.
            gathers = [functools.partial(_by_element, level) for level in levels]
            return repeat(self.depth, lambda i, w: _enter(jax.lax.switch(i, gathers, w[0]), w, draws[i]), walk, ())

        def unrolled(walk: Walk) -> Walk:
            for i, level in enumerate(levels):
                walk = _enter(_children(level, walk[0]), walk, draws[i])
            return walk

        start = varying_like((jnp.zeros(low.shape, jnp.uint32), low, high), (levels, draws))
        slot: jax.Array = jax.lax.platform_dependent(start, cpu=in_a_loop, default=unrolled)[0]
        return slot.astype(jnp.int32)

    def _all_levels(self) -> list[jax.Array]:
        """From the leaves to the root's children."""
        levels = list(self.levels)
        while len(levels) < self.depth:
            levels.append(jax.lax.optimization_barrier(self._above(levels[-1])))  # or each user derives it again
        return levels

    def _above(self, level: jax.Array) -> jax.Array:
        return self._padded(_parents(level.reshape(-1, FAN_OUT), self.combine, 1))

    def _padded(self, nodes: jax.Array) -> jax.Array:
        return jnp.pad(nodes, (0, -len(nodes) % FAN_OUT), constant_values=self.padding)


# These two are many small operations, and are called for each level. Under `jit` JAX traces and lowers them once.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _parents(children: jax.Array, combine: Combine, axis: int) -> jax.Array:
    return combine(jnp.unstack(children, axis=axis))


@jax.jit
def _enter(children: jax.Array, walk: Walk, draw: jax.Array) -> Walk:
    """One level down, by halving a node's `[16, *B]` children until one is left."""
    (node, low, high), (*halves, (total,)) = walk, _in_pairs(jax.lax.add, _shares(jnp.unstack(children)))
    low, high, before = low * total, high * total, jnp.zeros_like(total)
    target = low + draw * (high - low)
    while halves:
        first, second = halves.pop()
        later = (target >= before + first) & (second > 0)
        node, before = 2 * node + later.astype(jnp.uint32), jax.lax.select(later, before + first, before)
        mass = jax.lax.select(later, second, first)
        halves = [[jax.lax.select(later, b, a) for a, b in zip(x, x[len(x) // 2 :], strict=False)] for x in halves]
    mass = jnp.where(mass > 0, mass, 1)  # it is 0 only in an empty tree, whose draws are not used
    return node, jnp.clip((low - before) / mass, 0, 1), jnp.clip((high - before) / mass, 0, 1)


def _shares(children: Family) -> Family:
    """It divides, since XLA would move a common factor behind the sum, which could then overflow."""
    return [jax.lax.div(child, np.float32(FAN_OUT)) for child in children]


def _in_pairs(join: Callable[[jax.Array, jax.Array], jax.Array], children: Family) -> list[Family]:
    """The 16 children, their 8 pairs, and so on to the whole. Unlike a reduction, this rounds alike everywhere."""
    groups = [children]
    while len(groups[-1]) > 1:
        groups.append(list(map(join, groups[-1][::2], groups[-1][1::2])))
    return groups


def _widths(slots: int) -> list[int]:
    """Of each level, from the leaves to the root's children."""
    families = -(-slots // FAN_OUT)
    return [families * FAN_OUT, *(_widths(families) if families > 1 else [])]


def _children(level: jax.Array, node: jax.Array) -> jax.Array:
    """The children of each node, as `[16, ...]`.

    Gathering them as one slice saves a GPU kernels. A TPU gathers single elements, the one form that is known to be in
    place there: `level.reshape(-1, 16)` would copy the level.
    """
    children: jax.Array = jax.lax.platform_dependent(level, node, tpu=_by_element, default=_by_slice)
    return children


def _by_slice(level: jax.Array, node: jax.Array) -> jax.Array:
    if len(level) == FAN_OUT:
        return _by_element(level, node)
    axes = jax.lax.GatherDimensionNumbers(offset_dims=(0,), collapsed_slice_dims=(), start_index_map=(0,))
    return jax.lax.gather(level, FAN_OUT * node[..., None], axes, (FAN_OUT,), mode="promise_in_bounds")


def _by_element(level: jax.Array, node: jax.Array) -> jax.Array:
    shape = FAN_OUT, *node.shape
    if len(level) == FAN_OUT:  # the root's children
        return varying_like(jax.lax.broadcast_in_dim(level, shape, (0,)), node)
    within = jax.lax.broadcasted_iota(jnp.uint32, shape, 0)
    return level.at[FAN_OUT * node[None] + within].get(mode="promise_in_bounds")
