"""A scale for advantages that outliers do not move."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay.base.node import Node, check_made_with, check_state
from jaxreplay.base.numerics import count_true, default_float, select
from jaxreplay.base.settings import Scalar, Settings, check_number, compiled, is_concrete
from jaxreplay.base.types import ArrayLike, AxisName
from jaxreplay.base.validation import as_array, validate_batch
from jaxreplay.transforms.averages import all_rows
from jaxreplay.transforms.moments import Sum, as_counts, split_usable


class PercentileScaleState(Node):
    """The state of a `PercentileScale`."""

    percentiles: jax.Array  # [2], the running averages of the low and the high percentile
    dropped: Sum  # []


@dataclasses.dataclass(frozen=True)
class PercentileScale(Settings, leaves=("low", "high", "rate", "floor")):
    """Keeps DreamerV3's scale of returns (Hafner et al., 2023), which is the range between two percentiles.

    Each percentile of a batch is interpolated as by `numpy.percentile`, and moves an average that starts at 0 and has
    no bias correction. The scale is the distance between the two averages, and at least `floor`. Divide advantages by
    `read(state)` after the update.

    Attributes:
        low: The lower percentile, from 0 to 100.
        high: The upper one, above `low`.
        rate: The weight of the newest batch, in `(0, 1]`.
        floor: The least scale, above 0, so that small returns are not blown up.

    Examples:
        >>> import numpy as np, jaxreplay as jxr
        >>> scale = jxr.PercentileScale(rate=0.5)
        >>> state = scale.update(scale.init(), np.arange(101))  # the percentiles are 5 and 95
        >>> round(float(scale.read(state)), 4)
        45.0
    """

    low: Scalar = 5.0
    high: Scalar = 95.0
    _: dataclasses.KW_ONLY
    rate: Scalar = 0.01
    floor: Scalar = 1.0

    def __post_init__(self) -> None:
        check_number("low", self.low, 0, 100)
        check_number("high", self.high, float(self.low) if is_concrete(self.low) else 0, 100, ends="(]")
        check_number("rate", self.rate, 0, 1, ends="(]")
        check_number("floor", self.floor, 0, ends="()")

    def init(self) -> PercentileScaleState:
        """Makes a state whose scale is `floor`."""
        return PercentileScaleState(jnp.zeros(2, default_float()), Sum.zeros((), default_float()))

    def update(
        self, state: PercentileScaleState, x: ArrayLike, *, mask: ArrayLike | None = None, axis_name: AxisName = None
    ) -> PercentileScaleState:
        """Takes in one batch of returns, and returns the new state.

        NaN and infinity are left out, and a batch with nothing left changes no average.

        Args:
            state: What `init` or an earlier update returned.
            x: The returns, as one array of any shape.
            mask: Bools shaped like `x`, false for the values to leave out.
            axis_name: The name of a mapped axis whose devices' values make one batch.
        """
        self._check(state)
        return self._update(state, *validate_batch(as_array("x", x), mask, state.dropped.high), axis_name=axis_name)

    def read(self, state: PercentileScaleState) -> jax.Array:
        """Returns the scale, as a float scalar."""
        self._check(state)
        low, high = jnp.unstack(state.percentiles)
        return jnp.maximum(high - low, jnp.asarray(self.floor, low.dtype))

    def dropped(self, state: PercentileScaleState) -> jax.Array:
        """Returns how many values were left out as not finite, as an int32 scalar."""
        self._check(state)
        count: jax.Array = as_counts(state.dropped)
        return count

    def _check(self, state: PercentileScaleState) -> None:
        check_state(state, PercentileScaleState)
        check_made_with("shape", state.dropped.high.shape, ())

    @compiled
    def _update(
        self, state: PercentileScaleState, x: jax.Array, mask: jax.Array | None, *, axis_name: AxisName
    ) -> PercentileScaleState:
        if not x.size:
            return state
        cast, (values, mask) = self._in_dtype(x.dtype), all_rows(x, x.shape, mask, axis_name)
        counted, spoiled = split_usable(values, mask)
        ordered, last = jax.lax.sort((~counted, jnp.where(counted, values, 0)), num_keys=2)[1], count_true(counted) - 1
        rank = jnp.stack([cast.low, cast.high]) * jnp.maximum(last, 0).astype(x.dtype) / 100
        below = jnp.clip(rank.astype(jnp.int32), 0, jnp.maximum(last, 0))
        share = rank - below.astype(x.dtype)
        batch = (1 - share) * ordered[below] + share * ordered[jnp.clip(below + 1, 0, jnp.maximum(last, 0))]
        moved = select(last >= 0, (1 - cast.rate) * state.percentiles + cast.rate * batch, state.percentiles)
        return PercentileScaleState(moved, state.dropped.add(count_true(spoiled).astype(x.dtype)))
