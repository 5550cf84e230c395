"""Averages of pytrees that favour the latest rows: exponential, and over a window."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.numerics import widen
from jaxreplay.base.settings import Scalar, Settings, check_number, check_size, compiled
from jaxreplay.base.types import ArrayLike, AxisName, PyTree, Shape
from jaxreplay.base.validation import float_spec, leading_shape, validate, validate_batch
from jaxreplay.transforms.moments import Sum, map_nodes


class ExpWeightedAverageState(Node):
    """The state of a `RunningExpWeightedAverage`."""

    means: PyTree  # the first value's structure, with a Sum [*S] for each leaf


class AveragedWindowState(Node):
    """The state of a `RunningAveragedWindow`."""

    rows: PyTree  # [window, *S], a ring that is 0 where unwritten
    cursor: jax.Array  # [], the next row to write
    size: jax.Array  # [], how many rows are written


@dataclasses.dataclass(frozen=True)
class RunningExpWeightedAverage(Settings, leaves=("rate",)):
    """An average that each row `x` changes to `(1 - rate) * mean + rate * x`, without bias correction.

    Attributes:
        rate: The weight of the newest row, in `(0, 1]`.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> average = jxr.RunningExpWeightedAverage(0.5)
        >>> round(float(average.mean(average.update(average.init(0.0), np.array([4.0, 8.0])))), 4)
        5.0
    """

    rate: Scalar

    def __post_init__(self) -> None:
        check_number("rate", self.rate, 0, 1, ends="(]")

    def init(self, first_value: PyTree) -> ExpWeightedAverageState:
        """A state whose mean is `first_value`: one item, without batch axes."""
        return ExpWeightedAverageState(jax.tree.map(Sum.of, _float_copy("first_value", first_value)))

    def update(
        self, state: ExpWeightedAverageState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> ExpWeightedAverageState:
        """As `RunningStandardization.update`. Rows count in row-major order, device after device."""
        check_state(state, ExpWeightedAverageState)
        like = map_nodes(lambda mean: mean.high, state.means)
        return self._update(state, *validate_batch(x, mask, like), axis_name=axis_name)

    def mean(self, state: ExpWeightedAverageState) -> PyTree:
        """The average, shaped like the first value."""
        check_state(state, ExpWeightedAverageState)
        return map_nodes(lambda mean: mean.value, state.means)

    @compiled
    def _update(
        self, state: ExpWeightedAverageState, x: PyTree, mask: jax.Array | None, *, axis_name: AxisName
    ) -> ExpWeightedAverageState:
        rows, mask, later = _in_order(x, leading_shape("x", x, self.mean(state)), mask, axis_name)

        def average(rows: jax.Array, mean: Sum) -> Sum:
            rate = jnp.asarray(self.rate, rows.dtype)
            # (1 - rate) ** later, without rounding a small rate away.
            kept = jnp.exp(jax.scipy.special.xlog1py(later.astype(rate.dtype), -rate))
            gaps = jnp.where(widen(mask, rows), mean.distance_to(rows), 0)
            return mean.add((widen(rate * kept, rows) * gaps).sum(0))

        return ExpWeightedAverageState(jax.tree.map(average, rows, state.means))


@dataclasses.dataclass(frozen=True)
class RunningAveragedWindow(Settings):
    """The mean of the latest `window` rows. The first value is one of them until it is pushed out.

    Attributes:
        window: The most rows that count.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> average = jxr.RunningAveragedWindow(2)
        >>> state = average.update(average.init(0.0), 4.0)
        >>> float(average.mean(state)), float(average.mean(average.update(state, np.array([1, 2, 3]))))
        (2.0, 2.5)
    """

    window: int

    def __post_init__(self) -> None:
        check_size("window", self.window)

    def init(self, first_value: PyTree) -> AveragedWindowState:
        """A state that holds one row, `first_value`: one item, without batch axes."""
        rows = jax.tree.map(
            lambda leaf: jnp.zeros((self.window, *leaf.shape), leaf.dtype).at[0].set(leaf),
            _float_copy("first_value", first_value),
        )
        return AveragedWindowState(rows, jnp.int32(1 % self.window), jnp.int32(1))

    def update(
        self, state: AveragedWindowState, x: PyTree, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> AveragedWindowState:
        """As `RunningStandardization.update`. Rows count in row-major order, device after device."""
        return self._update(state, *validate_batch(x, mask, self._row_spec(state)), axis_name=axis_name)

    def mean(self, state: AveragedWindowState) -> PyTree:
        """The average, shaped like the first value."""
        self._row_spec(state)
        return jax.tree.map(lambda rows: rows.sum(0) / state.size.astype(rows.dtype), state.rows)

    def _row_spec(self, state: AveragedWindowState) -> PyTree:
        check_state(state, AveragedWindowState)
        for rows in jax.tree.leaves(state.rows):
            stacked = rows.shape[: state.size.ndim + 1]
            check_made_with("window", stacked if state.size.ndim else stacked[0], self.window)
        return jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), state.rows)

    @compiled
    def _update(
        self, state: AveragedWindowState, x: PyTree, mask: jax.Array | None, *, axis_name: AxisName
    ) -> AveragedWindowState:
        window = int(self.window)
        rows, mask, later = _in_order(x, leading_shape("x", x, self._row_spec(state)), mask, axis_name)
        added = mask.sum(dtype=jnp.int32)
        cursor = (state.cursor + added) % window
        # Rows that this batch itself pushes out are not written, so no slot is written twice.
        slots = jnp.where(mask & (later < window), (cursor - 1 - later) % window, window)
        rows = jax.tree.map(lambda ring, new: ring.at[slots].set(new, mode="drop"), state.rows, rows)
        return AveragedWindowState(rows, cursor, jnp.minimum(state.size + added, window))


def _float_copy(name: str, value: PyTree) -> PyTree:
    """A copy, so that donating the state leaves the caller's array alone."""
    return jax.tree.map(jnp.array, validate(name, value, float_spec(name, value)))


def _in_order(
    x: PyTree, leading: Shape, mask: jax.Array | None, axis_name: AxisName
) -> tuple[PyTree, jax.Array, jax.Array]:
    """All devices' rows `[N, *S]`, their mask `[N]`, and how many unmasked rows follow each `[N]`."""

    def flatten(leaf: jax.Array) -> jax.Array:
        item = leaf.shape[len(leading) :]
        if axis_name is None:
            return leaf.reshape(math.prod(leading), *item)
        # Unlike all_gather, psum tells shard_map that the result is the same on every device.
        devices = jax.lax.axis_size(axis_name)
        spread = jnp.zeros((devices, *leaf.shape), leaf.dtype).at[jax.lax.axis_index(axis_name)].set(leaf)
        rows: jax.Array = jax.lax.psum(spread, axis_name)
        return rows.reshape(devices * math.prod(leading), *item)

    counted = flatten(jnp.ones(leading, jnp.int32) if mask is None else mask.astype(jnp.int32))
    return jax.tree.map(flatten, x), counted > 0, jax.lax.cumsum(counted, reverse=True) - counted
