"""The one validator of user data: structure, shapes and dtypes, checked while tracing."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import is_concrete
from jaxreplay.base.types import ArrayLike, DType, PyTree, Shape

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)  # each may be cast to a later one
_LEAF_TYPES = (jax.Array, np.ndarray, np.generic, bool, int, float, complex)
_RESHAPE = "Reshape it, or use jnp.broadcast_to if one value is meant for all."
CHECK_EXAMPLE = "Reshape it, or mend the example given to init: that is ONE item, without batch or environment axes."


def spec_of(name: str, example: PyTree) -> PyTree:
    """The shape of each leaf of an example, and the dtype that JAX holds it in."""

    def spec(path: tuple[object, ...], leaf: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            leaf = _as_leaf(name + jax.tree_util.keystr(path), leaf)
        return jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True))

    return jax.tree_util.tree_map_with_path(spec, example)


def entry_spec(example: PyTree) -> PyTree:
    """`spec_of` an example that has something to store."""
    spec = spec_of("example", example)
    if not jax.tree.leaves(spec):
        raise ValueError(f"example: expected a pytree with at least one array, got {spec!r}.")
    return spec


def float_spec(name: str, example: PyTree) -> PyTree:
    """The shape of each leaf of an example, and the dtype that its statistics are held in."""
    spec = spec_of(name, example)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float_dtype(leaf.dtype)), spec)


def validate(name: str, value: PyTree, like: PyTree, leading: Shape = (), remedy: str = CHECK_EXAMPLE) -> PyTree:
    """Returns `value` in the dtypes of `like`, or raises an error that names the leaf at fault.

    Args:
        name: What the caller calls `value`.
        value: A pytree of arrays or Python scalars. NumPy leaves are copied, and stay on the host.
        like: A pytree whose leaves have a `shape` and a `dtype`.
        leading: The axes that each leaf of `value` has in front of those of `like`.
        remedy: What the error advises for a wrong shape.
    """
    pairs = _pair(name, value, like)
    leaves = [_cast(path, leaf, (*leading, *spec.shape), spec.dtype, remedy) for path, leaf, spec in pairs]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def validate_part(name: str, value: PyTree, like: PyTree, leading: Shape, remedy: str) -> PyTree:
    """`validate` for a value in which any subtree may be None, and any dict may lack keys. Those come back as None."""
    value = _with_every_key(name, value, like)
    like = jax.tree.map(lambda part, spec: None if part is None else spec, value, like, is_leaf=lambda x: x is None)
    return validate(name, value, like, leading, remedy)


def _with_every_key(name: str, value: PyTree, like: PyTree) -> PyTree:
    """`value` in the structure of `like`, down to where it is None."""

    def children(node: PyTree) -> tuple[list[tuple[Any, Any]], Any]:
        return jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)

    if value is None or like is None:
        return value
    (wanted, structure), (given, found) = children(like), children(value)
    if isinstance(like, Mapping) and isinstance(value, Mapping):
        if unknown := [key for key in value if key not in like]:
            raise ValueError(
                f"{name}[{unknown[0]!r}] is unexpected. Expected some of the keys {list(like)}, as in the example "
                "given to init."
            )
        # Only the mapping's own class knows in which order it flattens its keys.
        keys = {position: key for key, position in jax.tree.unflatten(structure, range(len(wanted))).items()}
        given = [(None, value.get(keys.get(position))) for position in range(len(wanted))]
    elif structure != found:
        raise ValueError(
            f"{name}: expected the structure {jax.tree.structure(like)}, got {jax.tree.structure(value)}. Pass the "
            "structure of the example given to init, with None for each part that is to stay as it is."
        )
    parts = (
        _with_every_key(name + jax.tree_util.keystr(path), part, spec) if path else part
        for (path, spec), (_, part) in zip(wanted, given, strict=True)
    )
    return jax.tree.unflatten(structure, parts)


def leading_shape(name: str, value: PyTree, like: PyTree) -> Shape:
    """The axes that the first leaf of `value` has in front of those of `like`, for `validate`."""
    for path, leaf, spec in _pair(name, value, like):
        shape = _as_leaf(path, leaf).shape
        return tuple(shape[: max(len(shape) - len(spec.shape), 0)])
    return ()


def as_array(name: str, value: ArrayLike) -> Any:
    """One JAX or NumPy array from an array, a scalar or a nested list."""
    if isinstance(value, list | tuple):
        for part in jax.tree.leaves(value):
            refuse_masked(name, part)
        value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    return _as_leaf(name, value)


def validate_array(name: str, value: ArrayLike, shape: Shape, dtype: DTypeLike, remedy: str = _RESHAPE) -> Any:
    """`validate` for an argument that is one array, and so may be written as a list."""
    return _cast(name, as_array(name, value), shape, jnp.dtype(dtype), remedy)


def validate_floats(name: str, value: ArrayLike) -> jax.Array:
    """One array of any shape, in the dtype to do arithmetic on it in."""
    array = as_array(name, value)
    floats: jax.Array = _cast(name, array, array.shape, float_dtype(jax.dtypes.canonicalize_dtype(array.dtype)), "")
    return floats


def validate_flags(name: str, value: Any, shape: Shape) -> Any:
    """Returns a flag or mask as bool. It may come as int or float, but only 0 or 1."""
    value = as_array(name, value)
    _check_shape(name, value, shape, _RESHAPE)
    if value.dtype == bool:
        return _owned(value)
    if _kind(value.dtype) not in (1, 2):
        raise TypeError(f"{name}: expected bool, int or float flags, got dtype {value.dtype}.")
    if is_concrete(value):
        value = np.asarray(value)
        if (others := value[(value != 0) & (value != 1)]).size:
            raise ValueError(f"{name}: expected only 0 or 1, got {others[0]}. Pass a comparison, as in x > 0.")
    return value != 0


def validate_mask(mask: ArrayLike | None, shape: Shape) -> Any:
    """`validate_flags` for an argument `mask`, in which None selects everything."""
    return np.ones(shape, bool) if mask is None else validate_flags("mask", mask, shape)


def validate_batch(x: PyTree, mask: ArrayLike | None, like: PyTree) -> tuple[PyTree, Any]:
    """Checks items with any batch axes, and their mask."""
    leading = leading_shape("x", x, like)
    return validate("x", x, like, leading), None if mask is None else validate_flags("mask", mask, leading)


def check_key(key: object) -> None:
    """Requires one PRNG key, of either kind."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", ())
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if is_typed else dtype == np.uint32 and len(shape) == 1):
        got = type(key).__name__ if dtype is None else f"{dtype}{list(shape)}"
        raise TypeError(f"key: expected one PRNG key, got {got}. Make one with jax.random.key(seed).")


def _pair(name: str, value: PyTree, like: PyTree) -> list[tuple[str, Any, Any]]:
    given, structure = jax.tree_util.tree_flatten_with_path(value)
    wanted, expected = jax.tree_util.tree_flatten_with_path(like)
    paths = [name + jax.tree_util.keystr(path) for path, _ in given]
    if structure != expected:  # type: ignore[operator]
        known = [name + jax.tree_util.keystr(path) for path, _ in wanted]
        faults = [f"{path} is missing" for path in known if path not in paths]
        faults += [f"{path} is unexpected" for path in paths if path not in known]
        raise ValueError(
            f"{name}: {', '.join(faults[:6]) or 'the containers differ'}. Expected the structure {expected}, "
            f"got {structure}. Pass the structure of the example given to init, with arrays as leaves."
        )
    return [(path, leaf, spec) for path, (_, leaf), (_, spec) in zip(paths, given, wanted, strict=True)]


def _as_leaf(path: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    refuse_masked(path, leaf)
    if isinstance(leaf, _LEAF_TYPES) and _kind((array := np.asarray(leaf)).dtype) is not None:
        return array
    got = f"dtype {leaf.dtype}" if isinstance(leaf, np.ndarray) else type(leaf).__name__
    remedy = "It is required: pass zeros if there is none." if leaf is None else "Convert it to one or leave it out."
    raise TypeError(f"{path}: expected a numeric array or scalar, got {got}. {remedy}")


def refuse_masked(path: str, leaf: object) -> None:
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        raise TypeError(
            f"{path}: expected a plain array, got a NumPy masked array, whose hidden values would be used. "
            "Pass x.filled(value), and mask= for rows to leave out."
        )


def _owned(leaf: Any) -> Any:
    """JAX may read a NumPy array after the call has returned, by when an environment has reused it."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


@functools.cache
def _kind(dtype: DType) -> int | None:
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def _check_shape(path: str, leaf: Any, shape: Shape, remedy: str) -> None:
    if leaf.shape != shape:
        raise ValueError(f"{path}: expected shape {shape}, got shape {leaf.shape}. Nothing is broadcast. {remedy}")


def _cast(path: str, value: Any, shape: Shape, dtype: DType, remedy: str) -> Any:
    leaf = _as_leaf(path, value)
    _check_shape(path, leaf, shape, remedy)
    weak = getattr(leaf, "weak_type", type(value) is int)
    if leaf.dtype == dtype:
        return leaf.astype(dtype) if weak else _owned(leaf)
    source, target = _kind(leaf.dtype), _kind(dtype)
    refused = source is None or target is None or source > target
    if source == target == 1 and dtype.itemsize < min(leaf.dtype.itemsize, 4):
        # A Python int has no width of its own, and reaches a traced function as a weak scalar.
        limits = np.iinfo(dtype)
        refused = not weak or shape != () or (is_concrete(leaf) and not limits.min <= int(leaf) <= limits.max)
    if refused:
        raise TypeError(
            f"{path}: expected dtype {dtype}, got dtype {leaf.dtype}, and the cast could lose values. "
            f"Cast it yourself with .astype('{dtype}'), or give init an example whose leaf is {leaf.dtype}."
        )
    if source == 1:
        check_range(path, leaf, dtype)
    with np.errstate(over="ignore"):
        return leaf.astype(dtype)


def check_range(path: str, integers: Any, dtype: DType) -> None:
    """Requires concrete integers to fit `dtype`. It reads them only if their own dtype holds more."""
    (low, high), (least, most) = _range(dtype), _range(integers.dtype)
    if (least < low or most > high) and integers.size and is_concrete(integers):
        with jax.ensure_compile_time_eval():
            extremes = int(integers.min()), int(integers.max())
        if outside := [value for value in extremes if not low <= value <= high]:
            raise ValueError(
                f"{path}: expected values from {low} to {high}, which {dtype} holds, got {outside[0]}. "
                "Use a wider dtype, also in the example given to init; 64 bits need jax_enable_x64."
            )


@functools.cache
def _range(dtype: DType) -> tuple[float, float]:
    info: Any = jnp.iinfo if _kind(dtype) == 1 else jnp.finfo
    number = int if _kind(dtype) == 1 else float
    return number(info(dtype).min), number(info(dtype).max)
