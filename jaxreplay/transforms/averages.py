"""Averages of pytrees that favour the latest rows: exponential, and over a window."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.numerics import count_true, widen
from jaxreplay.base.scatters import or_dropped, scatter
from jaxreplay.base.settings import Scalar, Settings, check_number, check_size, compiled
from jaxreplay.base.sharding import gathered
from jaxreplay.base.types import ArrayLike, AxisName, PyTree, Shape
from jaxreplay.base.validation import float_spec, leading_shape, validate, validate_batch
from jaxreplay.transforms.moments import Sum, as_counts, map_nodes, map_parts, split_usable


class ExpWeightedAverageState(Node):
    """The state of a `RunningExpWeightedAverage`."""

    means: PyTree  # the first value's structure, with a Sum [*S] for each leaf
    dropped: PyTree  # the same structure, counting the values that were left out


class AveragedWindowState(Node):
    """The state of a `RunningAveragedWindow`."""

    rows: PyTree  # [*S, window], a ring of each element's latest values, with 0 where nothing is written yet
    cursor: PyTree  # [*S], the next place to write
    size: PyTree  # [*S], how many places are written
    dropped: PyTree  # a Sum [*S] for each leaf


@dataclasses.dataclass(frozen=True)
class RunningExpWeightedAverage(Settings, leaves=("rate",)):
    """Keeps an average that each row `x` changes to `(1 - rate) * mean + rate * x`, without bias correction.

    Attributes:
        rate: The weight of the newest row, in `(0, 1]`.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> average = jxr.RunningExpWeightedAverage(0.5)
        >>> round(float(average.mean(average.update(average.init(0.0), np.array([4.0, 8.0])))), 4)
        5.0
    """

    rate: Scalar

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0, 1, ends="(]")

    def init(self, first_value: PyTree) -> ExpWeightedAverageState:
        """Makes a state whose mean is `first_value`.

        Args:
            first_value: One value without batch axes, which is any pytree of arrays `[*S]`. An element that is not
                finite starts at 0.
        """
        first, dropped = _finite_copy(first_value)
        return ExpWeightedAverageState(jax.tree.map(Sum.of, first), dropped)

    def update(
        self, state: ExpWeightedAverageState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> ExpWeightedAverageState:
        """Takes one value or a batch of them into the average, and returns the new state.

        The rows count in row-major order, and with `axis_name` one device after another. A NaN or infinity is left out
        of its own element's average, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            x: A pytree like the one given to `init`, with leaves `[*B, *S]`. All leaves have the same batch axes
                `[*B]`, which may be none.
            mask: Bools `[*B]`, false for the rows to leave out, whatever they hold.
            axis_name: The name of a mapped axis whose devices all take in each other's rows.
        """
        check_state(state, ExpWeightedAverageState)
        like = map_nodes(lambda mean: mean.high, state.means)
        return self._update(state, *validate_batch(x, mask, like), axis_name=axis_name)

    def mean(self, state: ExpWeightedAverageState) -> PyTree:
        """Returns the average, as a pytree like the first value with leaves `[*S]`."""
        check_state(state, ExpWeightedAverageState)
        return map_nodes(lambda mean: mean.value, state.means)

    def dropped(self, state: ExpWeightedAverageState) -> PyTree:
        """Returns how many values of each element were left out as not finite, as a pytree of int32 `[*S]`."""
        check_state(state, ExpWeightedAverageState)
        return as_counts(state.dropped)

    @compiled
    def _update(
        self, state: ExpWeightedAverageState, x: PyTree, mask: jax.Array | None, *, axis_name: AxisName
    ) -> ExpWeightedAverageState:
        rows, mask = all_rows(x, leading_shape("x", x, self.mean(state)), mask, axis_name)

        def average(rows: jax.Array, mean: Sum, dropped: Sum) -> tuple[Sum, Sum]:
            def change(counted: jax.Array) -> jax.Array:
                later, gaps = _later(counted).astype(rate.dtype), mean.distance_to(jnp.where(counted, rows, 0))
                # This is (1 - rate) ** later, in a form that stays exact for a rate too small to subtract from 1.
                kept = jnp.exp(later * jnp.log1p(-jnp.where(later > 0, rate, 0)))
                return (jnp.where(counted, rate * kept, 0) * gaps).sum(0)

            rate, spoiled = jnp.asarray(self.rate, rows.dtype), count_true(split_usable(rows, mask)[1])
            # If no value is left out, all the elements of a row have the same weight, which is much faster to compute.
            by_element, by_row = (lambda: change(split_usable(rows, mask)[0])), (lambda: change(widen(mask, rows)))
            return mean.add(jax.lax.cond(spoiled.any(), by_element, by_row)), dropped.add(spoiled.astype(rate.dtype))

        return ExpWeightedAverageState(*map_parts(average, 2, rows, state.means, state.dropped))


@dataclasses.dataclass(frozen=True)
class RunningAveragedWindow(Settings):
    """Keeps the mean of the latest `window` rows. The first value is one of them until it is pushed out.

    Attributes:
        window: The most rows that count.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> average = jxr.RunningAveragedWindow(2)
        >>> state = average.update(average.init(0.0), 4.0)
        >>> float(average.mean(state)), float(average.mean(average.update(state, np.array([1, 2, 3]))))
        (2.0, 2.5)
    """

    window: int

    def __post_init__(self) -> None:
        check_size("window", self.window)

    def init(self, first_value: PyTree) -> AveragedWindowState:
        """Makes a state whose window holds one row, `first_value`.

        Args:
            first_value: One value without batch axes, which is any pytree of arrays `[*S]`. An element that is not
                finite is left out.
        """
        first, dropped = _finite_copy(first_value)

        def start(leaf: jax.Array, dropped: Sum) -> tuple[jax.Array, ...]:
            size = 1 - dropped.as_count()
            return jnp.pad(leaf[..., None], [(0, 0)] * leaf.ndim + [(0, self.window - 1)]), size % self.window, size

        rows, cursor, size = map_parts(start, 3, first, dropped)
        return AveragedWindowState(rows, cursor, size, dropped)

    def update(
        self, state: AveragedWindowState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> AveragedWindowState:
        """Takes one value or a batch of them into the average, and returns the new state.

        The rows count in row-major order, and with `axis_name` one device after another. A NaN or infinity is left out
        of its own element's average, and counted in `dropped`.

        Args:
            state: What `init` or an earlier update returned.
            x: A pytree like the one given to `init`, with leaves `[*B, *S]`. All leaves have the same batch axes
                `[*B]`, which may be none.
            mask: Bools `[*B]`, false for the rows to leave out, whatever they hold.
            axis_name: The name of a mapped axis whose devices all take in each other's rows.
        """
        return self._update(state, *validate_batch(x, mask, self._row_spec(state)), axis_name=axis_name)

    def mean(self, state: AveragedWindowState) -> PyTree:
        """Returns the average, as a pytree like the first value with leaves `[*S]`."""
        self._row_spec(state)
        return jax.tree.map(lambda rows, n: rows.sum(-1) / jnp.maximum(n, 1).astype(rows.dtype), state.rows, state.size)

    def dropped(self, state: AveragedWindowState) -> PyTree:
        """Returns how many values of each element were left out as not finite, as a pytree of int32 `[*S]`.

        Such a value pushes no other out of the window.
        """
        self._row_spec(state)
        return as_counts(state.dropped)

    def _row_spec(self, state: AveragedWindowState) -> PyTree:
        check_state(state, AveragedWindowState)
        for rows in jax.tree.leaves(state.rows):
            check_made_with("window", rows.shape[-1], self.window)
        return jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[:-1], rows.dtype), state.rows)

    @compiled
    def _update(
        self, state: AveragedWindowState, x: PyTree, mask: jax.Array | None, *, axis_name: AxisName
    ) -> AveragedWindowState:
        window = int(self.window)
        rows, mask = all_rows(x, leading_shape("x", x, self._row_spec(state)), mask, axis_name)

        def push(new: jax.Array, ring: jax.Array, cursor: jax.Array, size: jax.Array, dropped: Sum) -> PyTree:
            def placed(new: jax.Array, mask: jax.Array) -> tuple[jax.Array, ...]:
                counted = split_usable(new, mask)[0]
                added, later = jnp.minimum(count_true(counted), window), _later(counted)
                # Values that this batch itself pushes out are not written, so no place is written twice.
                places = or_dropped(((cursor + added)[None] - 1 - later) % window, counted & (later < window), window)
                filled = scatter(ring, (*jnp.indices(new.shape, jnp.uint32)[1:], places), new, unique=True)
                return filled, (cursor + added) % window, jnp.minimum(size + added, window)

            def from_latest_rows() -> tuple[jax.Array, ...]:
                latest = jnp.argsort(mask, stable=True)[-window:]
                return placed(new[latest], mask[latest])

            # If no value is left out, only the last `window` unmasked rows of a large batch can stay in the window.
            spoiled = count_true(split_usable(new, mask)[1])
            short = len(new) <= window
            parts = (
                placed(new, mask) if short else jax.lax.cond(spoiled.any(), lambda: placed(new, mask), from_latest_rows)
            )
            return *parts, dropped.add(spoiled.astype(new.dtype))

        return AveragedWindowState(*map_parts(push, 4, rows, state.rows, state.cursor, state.size, state.dropped))


def _finite_copy(first_value: PyTree) -> PyTree:
    """A copy of the value with 0 in place of whatever is not finite, and a count of those elements.

    The state holds a copy so that donating it does not delete the caller's array.
    """

    def split(leaf: jax.Array) -> tuple[jax.Array, Sum]:
        usable, spoiled = split_usable(jnp.asarray(leaf), None)
        return jnp.where(usable, leaf, 0), Sum.of(spoiled.astype(leaf.dtype))

    return map_parts(split, 2, validate("first_value", first_value, float_spec("first_value", first_value)))


def _later(counted: jax.Array) -> jax.Array:
    """For each value of `[N, *S]`, how many counted ones follow it."""
    ones = counted.astype(jnp.int32)
    return jax.lax.cumsum(ones, reverse=True) - ones


def all_rows(x: PyTree, leading: Shape, mask: jax.Array | None, axis_name: AxisName) -> tuple[PyTree, jax.Array]:
    """All devices' rows `[N, *S]`, and their mask `[N]`."""

    def flatten(leaf: jax.Array) -> jax.Array:
        item = leaf.shape[len(leading) :]
        if axis_name is None:
            return leaf.reshape(math.prod(leading), *item)
        # This gathers by summing rows that are zero but for one device's. Unlike all_gather, psum tells shard_map that
        # the result is the same on every device.
        devices = jax.lax.axis_size(axis_name)
        spread = scatter(jnp.zeros((devices, *leaf.shape), leaf.dtype), jax.lax.axis_index(axis_name), leaf)
        rows: jax.Array = jax.lax.psum(spread, axis_name)
        return rows.reshape(devices * math.prod(leading), *item)

    x, mask = gathered((x, mask))
    counted = flatten(jnp.ones(leading, jnp.int32) if mask is None else mask.astype(jnp.int32))
    return jax.tree.map(flatten, x), counted > 0
