"""Where a loaded array goes, as told by the leaf of `like` that it replaces: to NumPy, or to which devices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxreplay.base.types import Shape


def is_on_host(leaf: object) -> bool:
    """Whether the leaf is NumPy's."""
    return isinstance(leaf, np.ndarray | np.generic)


def in_host_memory(leaf: object) -> bool:
    """Whether the leaf is NumPy's, or a JAX array that this one process has offloaded to the host."""
    sharding = placement(leaf)
    offloaded = sharding is not None and sharding.memory_kind == "pinned_host" and sharding.is_fully_addressable
    return offloaded or is_on_host(leaf)


def placement(like: object) -> Sharding | None:
    """The sharding that a loaded leaf must get, or None for JAX's default device without a commitment to it."""
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh)):
        return sharding
    # `jax.eval_shape` keeps a mesh's axes and drops its devices. Under `jax.set_mesh`, any new array has them.
    current = jnp.zeros(()).sharding
    if not (isinstance(current, NamedSharding) and current.mesh.abstract_mesh == sharding.mesh):
        raise ValueError(
            f"like: expected shardings that name their devices, got one on {sharding.mesh}. "
            "Call load under jax.set_mesh(mesh), or give each leaf a NamedSharding on that mesh."
        )
    return NamedSharding(current.mesh, sharding.spec)


def placed(array: Any, like: Any) -> Any:
    """The array, moved to where `like` is."""
    if is_on_host(like):
        return np.require(array, requirements="W")
    # XLA replicates an empty array, and older JAX then cannot move it between processes, so it is made anew.
    return jax.device_put(array, placement(like)) if array.size else zeros_on_device(like)


def zeros_on_device(like: Any) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=placement(like))


def stand_in(like: Any, shape: Shape, sharding: Sharding | None) -> Any:
    """A leaf that takes no memory, with the dtype of `like`. It is NumPy's if `like` is."""
    if is_on_host(like):
        return np.broadcast_to(np.zeros((), like.dtype), shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
