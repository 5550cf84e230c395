"""Spaces of observations and actions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.numerics import float_dtype
from jaxreplay.base.settings import Settings, check_size, compiled, is_concrete
from jaxreplay.base.types import ArrayLike, DType, Shape
from jaxreplay.base.validation import as_array, check_key, validate_array
from jaxreplay.transforms.tables import as_shape


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Box(Settings, leaves=("low", "high")):
    """The space of arrays with `low <= x <= high` in every element. Boxes compare and hash by value.

    Attributes:
        low: The lower bounds `[*shape]`, which may be given as one scalar for all. `-inf` means no bound, and in an
            integer box it stands for the dtype's least value.
        high: The upper bounds `[*shape]`, given in the same way. They are inside the box.
        shape: The shape of one value, by default that of the bounds.
        dtype: A float or integer dtype, as JAX holds it.

    Examples:
        >>> import jax, jaxreplay as jxr
        >>> box = jxr.Box(-1.0, [1.0, float("inf")])
        >>> box.shape, bool(box.contains(box.sample(jax.random.key(0)))), bool(box.contains([2.0, 0.0]))
        ((2,), True, False)
    """

    low: Any
    high: Any
    shape: Shape
    dtype: DType

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: Shape | None = None, dtype: Any = jnp.float32) -> None:
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
            raise TypeError(f"dtype: expected a float or integer dtype, got {dtype}.")
        low, high = as_array("low", low), as_array("high", high)
        shape = as_shape((low.shape or high.shape) if shape is None else shape)
        low, high = _as_bound("low", low, shape, dtype), _as_bound("high", high, shape, dtype)
        if is_concrete(low, high) and (wrong := low > high).any():
            raise ValueError(f"low: expected at most high, got {low[wrong][0]} above {high[wrong][0]}.")
        vars(self).update(low=low, high=high, shape=shape, dtype=dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        # Adding 0 turns -0.0 into 0.0, so that equal bounds have equal bytes.
        bounds = (np.asarray(bound) + self.dtype.type(0) for bound in (self.low, self.high))
        return (self.shape, self.dtype, *(bound.tobytes() for bound in bounds))

    def sample(self, key: jax.Array) -> jax.Array:
        """Draws one random value `[*shape]` in the box's dtype, from one PRNG key.

        An element is uniform between two bounds, a unit exponential away from a single one, and standard normal with
        none.
        """
        check_key(key)
        return self._sample_floats(key) if jnp.issubdtype(self.dtype, jnp.floating) else self._sample_ints(key)

    def contains(self, x: ArrayLike) -> jax.Array:
        """Returns whether one value `[*shape]` is within the bounds, as a bool scalar. NaN never is.

        It raises an error for a wrong shape, or for a float in an integer box.
        """
        return _contains(self, x, self.low, self.high)

    def zeros(self) -> jax.Array:
        """Returns zeros `[*shape]` in the box's dtype, as an example for `init`. They need not be in the box."""
        return jnp.zeros(self.shape, self.dtype)

    @compiled
    def _sample_floats(self, key: jax.Array) -> jax.Array:
        dtype = float_dtype(self.dtype)
        low, high = self.low.astype(dtype), self.high.astype(dtype)
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        start, end = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
        uniform_key, normal_key = jax.random.split(key)
        uniform = jax.random.uniform(uniform_key, self.shape, dtype)
        # The usual low + u * (high - low) would overflow for bounds at the dtype's limits.
        between = (1 - uniform) * start + uniform * end
        exponential = -jnp.log1p(-uniform)
        below = jnp.where(has_high, end - exponential, jax.random.normal(normal_key, self.shape, dtype))
        x = jnp.where(has_low, jnp.where(has_high, between, start + exponential), below)
        return jnp.clip(x, low, high).astype(self.dtype)

    @compiled
    def _sample_ints(self, key: jax.Array) -> jax.Array:
        # In unsigned arithmetic the number of choices always fits, except that the full range wraps to 0.
        dtype = jnp.uint64 if self.dtype.itemsize == 8 else jnp.uint32
        low = self.low.astype(dtype)
        choices = self.high.astype(dtype) - low + 1
        some_key, all_key = jax.random.split(key)
        some = jax.random.randint(some_key, self.shape, dtype(0), choices, dtype)
        offset = jnp.where(choices == 0, jax.random.bits(all_key, self.shape, dtype), some)
        x: jax.Array = low + offset
        return x.astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Discrete(Settings):
    """The space of the integers from 0 to `n - 1`, as int32 scalars.

    Attributes:
        n: How many there are.

    Examples:
        >>> import jaxreplay as jxr
        >>> states, actions = jxr.Discrete(5), jxr.Discrete(2)
        >>> bool(actions.contains(2)), actions.shape, states.size + actions.size
        (False, (), (5, 2))
    """

    n: int

    def __post_init__(self) -> None:
        check_size("n", self.n)
        if self.n >= 2**31:
            raise ValueError(f"n: expected less than 2**31, got {self.n}.")
        object.__setattr__(self, "n", int(self.n))

    @property
    def shape(self) -> Shape:
        """The shape of one value, which is `()`."""
        return ()

    @property
    def dtype(self) -> DType:
        """The dtype of a value, which is int32."""
        return np.dtype(np.int32)

    @property
    def size(self) -> Shape:
        """The shape of a table with a cell for each value, which is `(n,)`."""
        return (self.n,)

    def sample(self, key: jax.Array) -> jax.Array:
        """Draws one of the integers uniformly, as an int32 scalar, from one PRNG key."""
        check_key(key)
        return jax.random.randint(key, (), 0, self.n, self.dtype)

    def contains(self, x: ArrayLike) -> jax.Array:
        """Returns whether one integer scalar is in the space, as a bool scalar. A float or another shape raises."""
        return _contains(self, x, 0, self.n - 1)

    def zeros(self) -> jax.Array:
        """Returns 0 as an int32 scalar, as an example for `init`."""
        return jnp.zeros((), self.dtype)


def _as_bound(name: str, bound: Any, shape: Shape, dtype: DType) -> Any:
    """A bound in the box's shape and dtype: a read-only NumPy array, unless it is traced."""
    given = shape if bound.shape else ()
    if not is_concrete(bound):
        return jnp.broadcast_to(validate_array(name, bound, given, dtype), shape)
    bound = np.array(bound)
    wide = validate_array(name, bound, given, np.float64)
    empty = np.inf if name == "low" else -np.inf
    if (wrong := np.isnan(wide) | (wide == empty)).any():
        raise ValueError(f"{name}: expected numbers, or {-empty} for no bound, got {wide[wrong][0]}.")
    if jnp.issubdtype(dtype, jnp.floating):
        return np.broadcast_to(validate_array(name, bound, given, dtype), shape)
    with np.errstate(invalid="ignore"):
        whole = bound.astype(dtype)
    if (wrong := np.isfinite(wide) & (whole != wide)).any():
        raise ValueError(f"{name}: expected integers that fit {dtype}, got {bound[wrong][0]}. Change dtype.")
    limit = np.iinfo(dtype).min if name == "low" else np.iinfo(dtype).max
    return np.broadcast_to(np.where(np.isfinite(wide), whole, dtype.type(limit)), shape)


def _contains(space: Box | Discrete, x: Any, low: Any, high: Any) -> jax.Array:
    x, fits = as_array("x", x), True
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.issubdtype(space.dtype, jnp.integer):
        # An integer that the dtype cannot hold is outside the space, even if the cast wraps it to a value inside.
        given, x = x, x.astype(space.dtype)
        fits = (x.astype(given.dtype) == given) & ((x < 0) == (given < 0))
    x = jnp.asarray(validate_array("x", x, space.shape, space.dtype))
    return jnp.all((x >= low) & (x <= high) & fits)
