"""Running statistics of pytrees: mean and standard deviation, exponential average and window average."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.loops import widen
from jaxreplay.node import Node
from jaxreplay.settings import Scalar, Settings, check_number, check_size
from jaxreplay.transforms.common import allow_large_count, check_made_with, check_state, compiled, float_dtype
from jaxreplay.transforms.moments import Moments, Sum
from jaxreplay.validation import PyTree, Shape, leading_shape, spec_of, validate, validate_flags


class StandardizationState(Node):
    """The state of a `RunningStandardization`, `StandardNormalizer` or `MinMaxNormalizer`."""

    moments: PyTree  # the example's structure, with Moments for each leaf


class ExpWeightedAverageState(Node):
    """The state of a `RunningExpWeightedAverage`."""

    means: PyTree  # the first value's structure, with a Sum [*S] for each leaf


class AveragedWindowState(Node):
    """The state of a `RunningAveragedWindow`."""

    rows: PyTree  # [window, *S], a ring that is 0 where unwritten
    cursor: jax.Array  # [], the next row to write
    size: jax.Array  # [], how many rows are written


class Standardizer(Settings, leaves=("min_rate", "prior_count")):
    """The running moments that `RunningStandardization` reports and the normalizers apply."""

    min_rate: Scalar
    prior_count: Scalar

    def __post_init__(self) -> None:
        check_number("min_rate", self.min_rate, 0, 1, ends="[)")
        check_number("prior_count", self.prior_count, 0, ends="[)")
        allow_large_count(self, "prior_count")

    def init(self, example: PyTree) -> StandardizationState:
        """A state with mean 0 and standard deviation 1. `example` is one item, without batch axes."""
        like = float_spec("example", example)
        return StandardizationState(jax.tree.map(lambda leaf: Moments.prior(leaf, self.prior_count), like))

    def update(
        self, state: StandardizationState, x: PyTree, *, mask: Any = None, axis_name: Any = None
    ) -> StandardizationState:
        """Takes in one item or a batch.

        Args:
            state: What `init` or an earlier update returned.
            x: Leaves `[*B, *S]`, with the same batch axes `B`, if any.
            mask: `[*B]`, false for rows to leave out, whatever they hold.
            axis_name: A mapped axis whose devices all take in each other's rows.
        """
        return self._update(state, *validate_batch(x, mask, means_of(state)), axis_name)

    @compiled
    def _update(self, state: StandardizationState, x: PyTree, mask: Any, axis_name: Any) -> StandardizationState:
        leading = leading_shape("x", x, means_of(state))

        def merge(leaf: jax.Array, moments: Moments) -> Moments:
            return moments.merge(Moments.of(leaf, leading, mask, axis_name), self.min_rate)

        return StandardizationState(jax.tree.map(merge, x, state.moments))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningStandardization(Standardizer):
    """The elementwise mean and population standard deviation of everything seen.

    A batch of `B` rows with mean `b` and squared deviations `M` changes the count `n`, the mean `m`
    and the squared deviations `S` to `n + B`, `m + max(B / (n + B), min_rate) * (b - m)` and
    `S + M + (b - m)^2 n B / (n + B)`. The standard deviation is `sqrt(S / n)`.

    Attributes:
        min_rate: The least that one update moves the mean, in `[0, 1)`. `S` and `n` never forget.
        prior_count: Starts as if after so many samples of mean 0 and variance 1. With 0 the moments
            are exact, and the standard deviation is 1 until data comes.

    Examples:
        >>> import jaxreplay as jxr, numpy as np
        >>> stats = jxr.RunningStandardization(prior_count=0)
        >>> state = stats.update(stats.init(np.zeros(2)), np.array([[7, 1], [7, 3]]))
        >>> stats.mean(state).tolist(), stats.std(state).tolist()
        ([7.0, 2.0], [0.0, 1.0])
    """

    min_rate: Scalar = 0.0
    prior_count: Scalar = 1.0

    def mean(self, state: StandardizationState) -> PyTree:
        """The mean, shaped like the example."""
        check_state(state, StandardizationState)
        return _map_nodes(lambda moments: moments.mean.value, state.moments)

    def std(self, state: StandardizationState) -> PyTree:
        """The standard deviation, shaped like the example. It is 0 for a constant feature."""
        check_state(state, StandardizationState)
        return _map_nodes(_std, state.moments)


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
        self, state: ExpWeightedAverageState, x: PyTree, *, mask: Any = None, axis_name: Any = None
    ) -> ExpWeightedAverageState:
        """As `RunningStandardization.update`. Rows count in row-major order, device after device."""
        check_state(state, ExpWeightedAverageState)
        like = _map_nodes(lambda mean: mean.high, state.means)
        return self._update(state, *validate_batch(x, mask, like), axis_name)

    def mean(self, state: ExpWeightedAverageState) -> PyTree:
        """The average, shaped like the first value."""
        check_state(state, ExpWeightedAverageState)
        return _map_nodes(lambda mean: mean.value, state.means)

    @compiled
    def _update(self, state: ExpWeightedAverageState, x: PyTree, mask: Any, axis_name: Any) -> ExpWeightedAverageState:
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
        self, state: AveragedWindowState, x: PyTree, *, mask: Any = None, axis_name: Any = None
    ) -> AveragedWindowState:
        """As `RunningStandardization.update`. Rows count in row-major order, device after device."""
        return self._update(state, *validate_batch(x, mask, self._row_spec(state)), axis_name)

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
    def _update(self, state: AveragedWindowState, x: PyTree, mask: Any, axis_name: Any) -> AveragedWindowState:
        window = int(self.window)
        rows, mask, later = _in_order(x, leading_shape("x", x, self._row_spec(state)), mask, axis_name)
        added = mask.sum(dtype=jnp.int32)
        cursor = (state.cursor + added) % window
        # Rows that this batch itself pushes out are not written, so no slot is written twice.
        slots = jnp.where(mask & (later < window), (cursor - 1 - later) % window, window)
        rows = jax.tree.map(lambda ring, new: ring.at[slots].set(new, mode="drop"), state.rows, rows)
        return AveragedWindowState(rows, cursor, jnp.minimum(state.size + added, window))


def float_spec(name: str, example: PyTree) -> PyTree:
    """The shape of each leaf of an example, and the dtype that its statistics are held in."""
    spec = spec_of(name, example)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float_dtype(leaf.dtype)), spec)


def means_of(state: StandardizationState) -> PyTree:
    """The state's own arrays of means, which have the shapes and dtypes that an item must have."""
    check_state(state, StandardizationState)
    return _map_nodes(lambda moments: moments.mean.high, state.moments)


def validate_batch(x: PyTree, mask: Any, like: PyTree) -> tuple[PyTree, Any]:
    """Checks items with any batch axes, and their mask."""
    leading = leading_shape("x", x, like)
    return validate("x", x, like, leading), None if mask is None else validate_flags("mask", mask, leading)


def _float_copy(name: str, value: PyTree) -> PyTree:
    """A copy, so that donating the state leaves the caller's array alone."""
    return jax.tree.map(jnp.array, validate(name, value, float_spec(name, value)))


def _map_nodes(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Moments | Sum))


@compiled
def _std(moments: Moments) -> jax.Array:
    return jnp.sqrt(moments.variance)


def _in_order(x: PyTree, leading: Shape, mask: Any, axis_name: Any) -> tuple[PyTree, jax.Array, jax.Array]:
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
