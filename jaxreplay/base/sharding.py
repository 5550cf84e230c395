"""Data that is sharded over a mesh's `Explicit` axes, on which JAX refuses whatever needs an exchange."""

from typing import TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def gathered(tree: Tree) -> Tree:
    """The same values, whole on each device, as the compiler arranges by itself on `Auto` axes."""

    def whole(leaf: jax.Array) -> jax.Array:
        if not is_split(leaf):
            return leaf
        mesh = (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding.mesh  # type: ignore[union-attr]
        everywhere: jax.Array = jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))
        return everywhere

    return jax.tree.map(whole, tree) if any(map(is_split, jax.tree.leaves(tree))) else tree


def is_split(leaf: object, axes: slice = slice(None)) -> bool:
    return isinstance(leaf, jax.Array) and any(part is not None for part in tuple(jax.typeof(leaf).sharding.spec)[axes])
