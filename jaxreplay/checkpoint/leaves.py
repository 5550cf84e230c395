"""One leaf of a saved pytree: its entry in the manifest, and the plain array that stands for it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.settings import is_concrete
from jaxreplay.checkpoint.arrays import Spans, is_on_host, placement
from jaxreplay.checkpoint.file_format import Json

_PLAIN = (bool, int, float, str)  # kept in the manifest


def entry_for(name: str, leaf: Any) -> tuple[Json, Any]:
    """The entry, and the array if there is one."""
    if type(leaf) in _PLAIN:
        return {"value": leaf}, None
    if not isinstance(leaf, Spans):
        check_savable(name, leaf)
    entry = {"type": type_of(leaf), "weak": getattr(leaf, "weak_type", False)}
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return entry | {"key_impl": str(jax.random.key_impl(leaf))}, jax.random.key_data(leaf)
    return entry, np.asarray(leaf) if is_on_host(leaf) else leaf


def check_savable(name: str, leaf: Any) -> None:
    numeric = isinstance(leaf, jax.Array) or (is_on_host(leaf) and leaf.dtype.kind not in "OSUMm")
    if not (numeric and is_concrete(leaf)):
        raise TypeError(
            f"tree{name}: expected a concrete numeric array or a Python scalar, got {type(leaf).__name__}. "
            "Call save outside jit, and keep other objects with save_object."
        )


def restore(entry: Json, array: Any, target: Any) -> Any:
    """The loaded leaf, of the kind that `target` is."""
    if "value" in entry:
        if type(target) in _PLAIN:
            return entry["value"]
        value = entry["value"]
        return np.array(value, target.dtype) if is_on_host(target) else jax.device_put(value, placement(target))
    if "key_impl" in entry:
        return jax.random.wrap_key_data(array, impl=entry["key_impl"])
    if entry["weak"] and not is_on_host(target):
        # A weak type decides how later arithmetic promotes, so an exact resume needs it back.
        return jax.lax.full_like(np.zeros((), array.dtype).item(), array, shape=array.shape)
    return array


def type_of(leaf: Any) -> str:
    """A Python scalar and a JAX scalar stand for each other, since `jit` turns one into the other."""
    if type(leaf) in (bool, int, float):
        return f"{jax.dtypes.canonicalize_dtype(type(leaf))}[]"
    return f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__
