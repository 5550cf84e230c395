"""Running sums and moments that keep moving however many samples they hold."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import select, widen
from jaxreplay.base.settings import Scalar
from jaxreplay.base.types import AxisName, DType, PyTree, Shape


class Sum(Node):
    """A float and its rounding error, which together have twice the precision.

    A lone float32 stops counting at 2^24, and a mean near 1e4 ignores steps below 5e-4.
    A pair counts exactly up to 2^48, without 64-bit types.
    """

    high: jax.Array  # [*S], the nearest float
    low: jax.Array  # [*S], what is left

    @classmethod
    def of(cls, value: jax.Array) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    @classmethod
    def zeros(cls, shape: Shape, dtype: DType) -> "Sum":
        return cls.of(jnp.zeros(shape, dtype))

    @property
    def value(self) -> jax.Array:
        return self.high + self.low

    def add(self, term: Scalar) -> "Sum":
        high, error = _two_sum(self.high, term)
        return Sum(*_two_sum(high, error + self.low))

    def distance_to(self, x: jax.Array) -> jax.Array:
        """`x - self`, for `x` with any leading axes."""
        return (x - jnp.broadcast_to(self.high, x.shape)) - jnp.broadcast_to(self.low, x.shape)


class Moments(Node):
    """The count, mean and sum of squared deviations of some samples, elementwise."""

    count: Sum  # [], or the leading axes of S in states that vmap has stacked
    mean: Sum  # [*S]
    squares: Sum  # [*S]

    @classmethod
    def prior(cls, like: Any, count: Scalar) -> "Moments":
        """As after `count` samples of mean 0 and variance 1."""
        # Copies, as a state that shared the caller's `count` would take it along when donated.
        counts = jnp.array(count, like.dtype)
        squares = jnp.array(jnp.broadcast_to(counts, like.shape))
        return cls(Sum.of(counts), Sum.zeros(like.shape, like.dtype), Sum.of(squares))

    @classmethod
    def of(cls, x: jax.Array, leading: Shape, mask: jax.Array | None = None, axis_name: AxisName = None) -> "Moments":
        """The moments of `x` `[*leading, *S]` where `mask` `[*leading]` is true, over all devices."""

        def pool(value: jax.Array) -> jax.Array:
            return value if axis_name is None else jax.lax.psum(value, axis_name)

        def total(terms: jax.Array) -> jax.Array:
            kept = terms if mask is None else jnp.where(widen(mask, terms), terms, 0)
            return pool(kept.sum(tuple(range(len(leading)))))

        count = pool(jnp.asarray(float(math.prod(leading)) if mask is None else mask.sum(), x.dtype))
        divisor = jnp.maximum(count, 1)
        # The second pass takes out the first one's rounding, so a constant feature gets its exact mean.
        mean = Sum.of(total(x) / divisor)
        mean = mean.add(total(mean.distance_to(x)) / divisor)
        return cls(Sum.of(count), mean, Sum.of(total(mean.distance_to(x) ** 2)))

    def merge(self, batch: "Moments", min_rate: Scalar = 0.0) -> "Moments":
        """These samples and those of `batch` together; the mean moves by at least `min_rate` of the gap."""
        earlier, added = widen(self.count.value, self.mean.high), batch.count.value
        share = added / jnp.maximum(earlier + added, 1)
        rate = jnp.where(added > 0, jnp.maximum(share, jnp.asarray(min_rate, share.dtype)), 0)
        gap = self.mean.distance_to(batch.mean.high) + batch.mean.low
        # A first batch's mean is taken whole: going through `gap` would round it to one float.
        mean = select(earlier > 0, self.mean.add(rate * gap), batch.mean)
        squares = self.squares.add(batch.squares.value + gap * (gap * (earlier * share)))
        return Moments(self.count.add(added), mean, squares)

    @property
    def variance(self) -> jax.Array:
        """The population variance, and 1 without samples."""
        count = widen(self.count.value, self.squares.high)
        return jnp.where(count > 0, self.squares.value / jnp.where(count > 0, count, 1), 1)


def map_nodes(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """`jax.tree.map` over the `Moments` or `Sum`s of a pytree."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Moments | Sum))


def _two_sum(a: jax.Array, b: Scalar) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error, by Knuth's algorithm."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)
