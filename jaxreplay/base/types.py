"""The names of the types that recur in signatures."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from typing_extensions import TypeVar

PyTree = Any
Shape = tuple[int, ...]
DType = np.dtype[Any]
HostArray = np.ndarray[Any, DType]

ArrayLike = jax.typing.ArrayLike | Sequence[Any]
"""An argument that is one array, and so may be a scalar or a nested list."""

Count = int | jax.Array
"""A number of things that fixes no shape, and so may be traced."""

Padding = Literal["zeros", "edge"]
"""What stands for a step outside an episode: zeros, or the nearest one inside."""

AxisName = Hashable
"""An axis of `vmap` or `shard_map`, several in a tuple, or None."""

Data = TypeVar("Data", covariant=True, default=Any)
"""The container that a buffer stores. The default lets an annotation leave it out."""

# An example's scalars and NumPy arrays read back as JAX arrays, so `init` tells bare leaves and dicts from the rest.
Leaf = jax.typing.ArrayLike | jax.ShapeDtypeStruct
DictKey = TypeVar("DictKey")
Example = TypeVar("Example")
