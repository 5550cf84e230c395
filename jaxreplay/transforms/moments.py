"""Running sums and moments that keep moving however many samples they hold."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.base.node import Node
from jaxreplay.base.numerics import select, widen
from jaxreplay.base.settings import Scalar, compiled
from jaxreplay.base.types import AxisName, DType, PyTree, Shape


class Sum(Node):
    """A float and its rounding error, which together have twice the precision.

    A lone float32 stops counting at 2^24, and a mean near 1e4 ignores steps below 5e-4.
    A pair counts exactly up to 2^48, without 64-bit types.
    """

    high: jax.Array  # [*S], the nearest float
    low: jax.Array  # [*S], the exact value minus `high`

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

    def as_count(self) -> jax.Array:
        """A sum of whole numbers as int32, stopping at its largest value."""
        fits = self.high < 2.0**31
        high, low = (jnp.where(fits, part, 0).astype(jnp.int32) for part in (self.high, self.low))
        return jnp.where(fits, high + low, 2**31 - 1)

    def distance_to(self, x: jax.Array) -> jax.Array:
        """`x - self`, for `x` with any leading axes."""
        return (x - jnp.broadcast_to(self.high, x.shape)) - jnp.broadcast_to(self.low, x.shape)


class Moments(Node):
    """The count, mean and sum of squared deviations of some samples, elementwise."""

    count: Sum  # [*S]
    mean: Sum  # [*S]
    squares: Sum  # [*S]

    @classmethod
    def prior(cls, like: Any, count: Scalar) -> "Moments":
        """As after `count` samples of mean 0 and variance 1."""
        # Copies, as a state that shared the caller's `count` would take it along when donated.
        counts, squares = (jnp.array(jnp.full(like.shape, jnp.asarray(count, like.dtype))) for _ in range(2))
        return cls(Sum.of(counts), Sum.zeros(like.shape, like.dtype), Sum.of(squares))

    @classmethod
    def of(cls, x: jax.Array, axes: int, counted: jax.Array, axis_name: AxisName = None) -> "Moments":
        """The moments of the values of `x` that are `counted`, over its leading `axes` and over all devices."""

        def total(terms: jax.Array) -> jax.Array:
            return _total(jnp.where(counted, terms, 0), axes, axis_name)

        x, count = jnp.where(counted, x, 0), _total(counted, axes, axis_name).astype(x.dtype)
        divisor = jnp.maximum(count, 1)
        # The second pass takes out the first one's rounding, so a constant feature gets its exact mean.
        mean = Sum.of(total(x) / divisor)
        mean = mean.add(total(mean.distance_to(x)) / divisor)
        return cls(Sum.of(count), mean, Sum.of(total(mean.distance_to(x) ** 2)))

    def merge(self, batch: "Moments", min_rate: Scalar = 0.0) -> "Moments":
        """These samples and those of `batch` together; the mean moves by at least `min_rate` of the gap."""
        earlier, added = self.count.value, batch.count.value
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
        count = self.count.value
        return jnp.where(count > 0, self.squares.value / jnp.where(count > 0, count, 1), 1)


def split_usable(x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Two masks over the values in the rows that `mask` selects: those a statistic takes, and those it leaves out.

    It leaves out NaN and infinity. It also leaves out finite values whose squares would overflow, which a simulation
    that blows up gives before it gives NaN.
    """
    usable = jnp.abs(x) < 2.0 ** (np.finfo(x.dtype).maxexp // 2)
    return (usable, ~usable) if mask is None else (widen(mask, x) & usable, widen(mask, x) & ~usable)


def take_in(
    moments: Moments,
    dropped: Sum,
    x: jax.Array,
    mask: jax.Array | None,
    min_rate: Scalar = 0.0,
    axis_name: AxisName = None,
) -> tuple[Moments, Sum]:
    """Adds the usable values of `x` `[*B, *S]` to `moments`, and counts the others in `dropped`.

    If the usable values together would overflow an element's sum of squares, all of that element's are left out.
    """
    axes = x.ndim - dropped.high.ndim
    batch = Moments.of(x, axes, split_usable(x, mask)[0], axis_name)
    merged = moments.merge(batch, min_rate)
    fits = jnp.isfinite(merged.mean.value) & jnp.isfinite(merged.squares.value)
    rows = _total(jnp.ones(x.shape[:axes], bool) if mask is None else mask, axes, axis_name)
    left_out = rows.astype(x.dtype) - jnp.where(fits, batch.count.value, 0)
    return select(fits, merged, moments), dropped.add(left_out)


def zeros_for(like: PyTree) -> PyTree:
    """A `Sum` of 0 for each leaf."""
    return jax.tree.map(lambda leaf: Sum.zeros(leaf.shape, leaf.dtype), like)


@compiled
def as_counts(sums: PyTree) -> PyTree:
    return map_nodes(Sum.as_count, sums)


def map_parts(function: Callable[..., tuple[PyTree, ...]], parts: int, data: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` over the leaves of `data`, for a function with several results: a pytree of each."""
    structure = jax.tree.structure(data)
    results = list(map(function, *(structure.flatten_up_to(tree) for tree in (data, *rest))))  # type: ignore[attr-defined]
    return [jax.tree.unflatten(structure, [result[i] for result in results]) for i in range(parts)]


def map_nodes(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """`jax.tree.map` over the `Moments` or `Sum`s of a pytree."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Moments | Sum))


def _total(terms: jax.Array, axes: int, axis_name: AxisName) -> jax.Array:
    total = terms.sum(tuple(range(axes)))
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def _two_sum(a: jax.Array, b: Scalar) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error, by Knuth's algorithm."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)
