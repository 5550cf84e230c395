"""Values as their bits: how a table holds keys and narrow floats, and how frames are compared."""

import re

import jax
import jax.numpy as jnp

from jaxreplay.base.types import DType, PyTree


def bits_spec(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `to_bits` gives."""
    if re.match(r"(u?int|float)[1-7](_|$)", str(leaf.dtype)):
        raise TypeError(f"example: XLA cannot update {leaf.dtype} in place. Store this leaf in 8 bits or more.")
    if is_key(leaf.dtype):
        return jax.ShapeDtypeStruct((*leaf.shape, leaf.dtype.itemsize // 4), jnp.uint32)
    # To scatter into a bfloat16 or float8 array on a CPU, jax 0.7.1 to 0.10.2 first convert all of it to a wider type.
    narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4 and leaf.dtype != jnp.float16
    return jax.ShapeDtypeStruct(leaf.shape, f"uint{8 * leaf.dtype.itemsize}") if narrow else leaf


def to_bits(value: jax.Array) -> jax.Array:
    if is_key(value.dtype):
        return jax.random.key_data(value)
    return _reinterpret(value, bits_spec(jax.ShapeDtypeStruct((), value.dtype)).dtype)


def from_bits(bits: jax.Array, dtype: DType) -> jax.Array:
    if is_key(dtype):
        keys: jax.Array = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(jnp.zeros((), dtype)))
        return keys
    return _reinterpret(bits, dtype)


def differ(a: PyTree, b: PyTree, like: jax.Array) -> jax.Array:
    """Whether any bit differs, for each entry of `like`. Unlike `!=`, 0.0 is not -0.0 and NaN is itself."""
    differs = jnp.zeros_like(like)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        unequal = _without_floats(x) != _without_floats(y)
        differs |= jnp.any(unequal, tuple(range(like.ndim, unequal.ndim)))
    return differs


def _without_floats(leaf: jax.Array) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
        leaf = jnp.stack([leaf.real, leaf.imag], -1)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return _reinterpret(leaf, jnp.dtype(f"uint{8 * leaf.dtype.itemsize}"))
    return leaf


def is_key(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _reinterpret(value: jax.Array, dtype: DType) -> jax.Array:
    return value if value.dtype == dtype else jax.lax.bitcast_convert_type(value, dtype)
