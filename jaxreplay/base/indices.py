"""The checks of arguments that name places: ids, offsets and indices."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, Shape
from jaxreplay.base.validation import as_array

_MOST = 2**31 - 1


def validate_ids(ids: ArrayLike) -> jax.Array:
    if isinstance(ids, Node) and hasattr(ids, "ids"):
        raise TypeError(f"ids: expected a batch's ids, got the whole {type(ids).__name__}. Pass batch.ids.")
    array: jax.Array = gathered(as_array("ids", ids))
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"ids: expected the integer ids of a batch, got dtype {array.dtype}. They precede priorities.")
    if array.size and array.dtype.itemsize > 4:
        # Ids that have passed through int32 may be negative. Any other that would wrap to an item's must name none.
        where = np.where if isinstance(array, np.ndarray) else jnp.where
        array = where((array >> 32 == 0) | (array >> 31 == -1 if array.dtype.kind == "i" else False), array, 2**32 - 1)
    return array if isinstance(array, jax.Array) and array.dtype == np.uint32 else array.astype(jnp.uint32)


def validate_index(name: str, index: ArrayLike) -> jax.Array:
    """Integers as int32. One beyond that range stays out of any buffer's, rather than wrapping into it."""
    array: jax.Array = gathered(as_array(name, index))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name}: expected an int or an integer array, got dtype {array.dtype}.")
    if (limits := np.iinfo(array.dtype)).max > _MOST:
        array = array.clip(*np.array([max(limits.min, -_MOST), _MOST], array.dtype))
    return array.astype(jnp.int32)


def validate_offsets(offsets: range | ArrayLike, ids: Shape) -> jax.Array:
    """Offsets with the axes of the ids in front. A `range` is the same for each id, along one more axis."""
    if isinstance(offsets, range):
        offsets = np.broadcast_to(np.arange(offsets.start, offsets.stop, offsets.step), (*ids, len(offsets)))
    elif offsets is None or isinstance(offsets, slice):
        raise TypeError(f"offsets: expected a range or an integer array, got {offsets!r}.")
    array = validate_index("offsets", offsets)
    if array.shape[: len(ids)] != ids:
        raise ValueError(
            f"offsets: expected leading axes {ids} like the ids, got shape {array.shape}. Nothing is broadcast: "
            "for the same offsets in each row, pass a range."
        )
    return array
