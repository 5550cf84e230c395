"""Where the leaves of a batch of states have the batch's axis. A checkpoint always has it in front.

It is elsewhere after `vmap(..., out_axes=1)`, and `shard_map` may merge it with the next axis. Such a batch is stacked
along a leading axis before it is saved, and put back after it is loaded, which takes a second copy of it.
"""

from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.base.types import PyTree
from jaxreplay.checkpoint.destinations import placement, stand_in
from jaxreplay.states.buffer_states import State
from jaxreplay.storage.table import Table


class BatchAxes(NamedTuple):
    """The defaults describe a single state, or states that are stacked along leading axes."""

    moved_to: int | None = None  # the axis of the batch, as after `vmap(..., out_axes=1)`
    joined_on: int | None = None  # the axis along which `shard_map` has concatenated its shards' leaves
    shards: int = 1

    def stack(self, leaf: PyTree) -> PyTree:
        if self.joined_on is not None:
            return leaf.reshape(self.stacked(leaf.shape))
        return leaf if self.moved_to is None else leaf.transpose(self.stacked(tuple(range(leaf.ndim))))

    def unstack(self, leaf: PyTree, like: PyTree) -> PyTree:
        if self.moved_to is None:
            return leaf if self.joined_on is None else leaf.reshape(like.shape)
        return leaf.transpose(tuple(map(self.stacked(tuple(range(leaf.ndim))).index, range(leaf.ndim))))

    def stack_like(self, like: PyTree) -> PyTree:
        """The shape, dtype and sharding that `stack` would give, without the values."""
        if self == STACKED:
            return like
        sharding, at = placement(like), self.joined_on
        if isinstance(sharding, NamedSharding):
            spec = (*sharding.spec, *[None] * (like.ndim - len(sharding.spec)))
            spec = self.stacked(spec) if at is None else (*spec[: at + 1], None, *spec[at + 1 :])
            sharding = NamedSharding(sharding.mesh, PartitionSpec(*spec))
        return stand_in(like, self.stacked(like.shape), sharding)

    def stacked(self, shape: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        """The shape after `stack`. With a moved axis, it reorders anything that has one entry for each axis."""
        if (at := self.joined_on) is not None:
            return (*shape[:at], self.shards, shape[at] // self.shards, *shape[at + 1 :])
        rest = list(shape)
        return shape if self.moved_to is None else (rest.pop(self.moved_to), *rest)


STACKED = BatchAxes()


def batch_axes_of(name: str, state: State) -> BatchAxes:
    """Tries each way to hold a batch, and returns the first in which every table has the size that it should."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Table))
    tables, axes = [node for node in nodes if isinstance(node, Table)], len(state.batch_shape)
    found = [leaf.shape for leaf in jax.tree.leaves(tables)]
    single = [leaf.shape for table in tables for leaf in jax.tree.leaves(table.column_spec())]
    candidates = [STACKED]
    if all(leaf.ndim > axes for leaf in jax.tree.leaves(state)):  # a scalar leaf could only have been stacked
        candidates += [BatchAxes(joined_on=axes, shards=max(found[0][axes] // single[0][0], 1))]
        candidates += [BatchAxes(moved_to=1), BatchAxes(moved_to=-1)] * (axes == 1)
    for candidate in candidates:
        batch = candidate.stacked(found[0])[: axes + (candidate.joined_on is not None)]
        if [candidate.stacked(shape) for shape in found] == [batch + shape for shape in single]:
            return candidate
    raise ValueError(
        f"{name}: expected a state, or states stacked along leading axes, got tables of shapes {found} where one "
        f"state has {single}. Stack states as jax.vmap does, and use each with the settings that made it."
    )
