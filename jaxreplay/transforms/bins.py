"""What `TwoHot` and `HLGauss` share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.base.settings import compiled, is_concrete
from jaxreplay.base.sharding import gathered, is_split
from jaxreplay.base.types import ArrayLike, PyTree
from jaxreplay.base.validation import validate_floats


def validate_increasing(name: str, points: ArrayLike) -> Any:
    """Requires two or more finite numbers that increase. Concrete ones become a read-only NumPy array."""
    given: Any = validate_floats(name, points)
    if given.ndim != 1 or len(given) < 2:
        raise ValueError(f"{name}: expected two or more along one axis, got shape {given.shape}.")
    if is_concrete(given):
        given = np.broadcast_to(np.array(given), given.shape)
        with np.errstate(over="ignore"):
            rounded = given.astype(np.float32)
        if not (np.isfinite(rounded).all() and (rounded[:-1] < rounded[1:]).all()):
            raise ValueError(f"{name}: expected finite numbers that increase in float32, got {rounded}.")
    return given


def validate_probabilities(probabilities: ArrayLike, count: int) -> jax.Array:
    """Requires floats whose last axis has `count` bins."""
    given = validate_floats("probabilities", probabilities)
    if given.shape[-1:] != (count,):
        raise ValueError(f"probabilities: expected a last axis of {count} bins, got shape {given.shape}.")
    return given


@compiled
def by_rows(settings: PyTree, *arrays: jax.Array, function: Callable[..., jax.Array], axes: int) -> jax.Array:
    """`function(settings, *arrays)`, which must treat each entry of the arrays' leading `axes` on its own.

    On a mesh's `Explicit` axes JAX refuses to look up bins for sharded data, so each device runs it on its own rows.
    """
    settings = gathered(settings)
    sharding = next((jax.typeof(array).sharding for array in arrays if is_split(array, slice(axes))), None)
    if sharding is None:
        return function(settings, *gathered(arrays))
    mesh, rows = sharding.mesh, PartitionSpec(*sharding.spec[:axes])
    specs = (PartitionSpec(), *[rows] * len(arrays))
    local = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=rows, axis_names=set(mesh.explicit_axes))
    result: jax.Array = local(settings, *jax.sharding.reshard(arrays, NamedSharding(mesh, rows)))
    return result


def mean_over(bins: jax.Array, probabilities: jax.Array) -> jax.Array:
    """The means `[*B]` of distributions `[*B, N]` over the values `[N]`."""
    bins = jnp.broadcast_to(bins.astype(probabilities.dtype), probabilities.shape)
    # DreamerV3's bins reach 5e8, whose rounding would swamp a mean near 0. So mirrored ones cancel first.
    net = jnp.where(bins == -bins[..., ::-1], (probabilities - probabilities[..., ::-1]) / 2, probabilities)
    return jnp.sum(net * bins, -1)
