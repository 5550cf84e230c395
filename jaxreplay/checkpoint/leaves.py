"""One leaf of a saved pytree: its entry in the manifest, and the plain array that stands for it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from jaxreplay.base.node import is_donated
from jaxreplay.base.settings import is_concrete
from jaxreplay.base.types import DType
from jaxreplay.base.validation import refuse_masked
from jaxreplay.checkpoint.destinations import is_on_host, placement
from jaxreplay.checkpoint.file_format import Json
from jaxreplay.checkpoint.orbax_io import Spans
from jaxreplay.storage.bits import is_key

_PLAIN = (bool, int, float, str)  # kept in the manifest


def entry_for(leaf: Any) -> tuple[Json, Any]:
    """The leaf's entry in the manifest, and the array to store for it. A Python scalar needs no array."""
    if type(leaf) in _PLAIN:
        return {"value": leaf}, None
    entry = {"type": type_of(leaf), "weak": getattr(leaf, "weak_type", False)}
    if is_key(leaf.dtype):
        return entry | {"key_impl": str(jax.random.key_impl(leaf))}, jax.random.key_data(leaf)
    return entry, leaf if isinstance(leaf, Spans) else _storable(np.asarray(leaf) if is_on_host(leaf) else leaf)


def check_savable(name: str, leaf: Any) -> None:
    if type(leaf) in _PLAIN:
        return
    if not (is_concrete(leaf) and (isinstance(leaf, jax.Array) or (is_on_host(leaf) and _is_portable(leaf.dtype)))):
        got = f"dtype {leaf.dtype}" if is_on_host(leaf) else type(leaf).__name__
        raise TypeError(
            f"tree{name}: expected a concrete numeric array of a dtype that JAX knows, or a Python scalar, got {got}. "
            "Call save outside jit, and keep other objects with save_object."
        )
    if is_donated(leaf):
        raise ValueError(f"tree{name}: it was donated to an earlier call, and is gone. Save what that call returned.")
    refuse_masked(f"tree{name}", leaf)
    if is_key(leaf.dtype) and not isinstance(jax.random.key_impl(leaf), str):
        raise TypeError(f"tree{name}: expected a key of one of JAX's own kinds. Save its jax.random.key_data.")


def restore(entry: Json, array: Any, target: Any) -> Any:
    """The loaded leaf, of the kind that `target` is."""
    if "value" in entry:
        if wants_python_scalar(target):
            return entry["value"]
        value = entry["value"]
        return np.array(value, target.dtype) if is_on_host(target) else jax.device_put(value, placement(target))
    if "key_impl" in entry:
        return jax.random.wrap_key_data(array, impl=entry["key_impl"])
    if array.dtype != (dtype := np.dtype(entry["type"].partition("[")[0])):
        array = _from_storable(array, dtype)
    if entry["weak"] and not is_on_host(target):
        # A weak type decides how later arithmetic promotes, so an exact resume needs it back.
        return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)
    return array


def wants_python_scalar(target: Any) -> bool:
    """Whether a leaf of `like` is a Python scalar, or the weakly typed one that `jax.eval_shape` makes of a number."""
    return type(target) in _PLAIN or (
        isinstance(target, jax.ShapeDtypeStruct) and target.weak_type and not target.shape
    )


def type_of(leaf: Any) -> str:
    """Such as `float32[2, 3]`. A Python number has the type of the JAX scalar into which `jit` would turn it."""
    if type(leaf) in (bool, int, float):
        return f"{jax.dtypes.canonicalize_dtype(type(leaf))}[]"
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__


def _is_portable(dtype: DType) -> bool:
    numeric = dtype.kind == "b" or (dtype.kind != "m" and jnp.issubdtype(dtype, jnp.number))
    return numeric and dtype.type not in (np.longdouble, np.clongdouble)  # a long double differs between machines


def _storable(array: Any) -> Any:
    """Orbax knows few of the types of 8 bits or less, so each element of one that NumPy lacks is stored as a byte."""
    dtype = array.dtype
    if not dtype.isnative:
        return array.astype(dtype.newbyteorder("="))
    if dtype.itemsize > 1 or dtype in (np.bool_, np.int8, np.uint8):
        return array
    if is_on_host(array):
        return array.view(np.uint8)
    return jax.lax.bitcast_convert_type(array, _unsigned(dtype)).astype(jnp.uint8)


def _from_storable(array: Any, dtype: DType) -> Any:
    if is_on_host(array):
        return array.view(dtype) if dtype.isnative else array.astype(dtype)
    return jax.lax.bitcast_convert_type(array.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: DType) -> DType:
    info: Any = jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo
    return np.dtype(f"uint{info(dtype).bits}")
